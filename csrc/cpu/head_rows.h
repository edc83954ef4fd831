// Where the rows of q, k and v lie, and the copy of those that pass through unchanged.
#pragma once

#include "rows.h"

namespace pe {
namespace {

// Evenly spaced rows of one tensor.
template <class Element>
struct Strided {
  Element* first;
  int64_t step;
  Element* operator[](int64_t row) const { return first + row * step; }
};

template <class Element>
Strided<Element> along(const RowRange& range, Element* data, int64_t batch, int64_t seq,
                       int64_t head) {
  return {data + range.b * batch + range.s * seq + range.h * head, range.along_heads ? head : seq};
}

// Rows of a tensor whose heads may lie in groups. Within one group they are evenly spaced.
template <class Element>
struct Grouped : Strided<Element> {
  int64_t group, member;  // the first row's place in its group

  Grouped() = default;
  Grouped(RowRange range, Element* data, int64_t batch, int64_t seq, int64_t head, int64_t size)
      : group(range.along_heads ? size : 0), member(size ? range.h % size : 0) {
    range.h = stored_head(range.h, size);
    static_cast<Strided<Element>&>(*this) = along(range, data, batch, seq, head);
  }

  Element* operator[](int64_t row) const {
    return this->first + (stored_head(member + row, group) - member) * this->step;
  }
};

// One thread's share of the tokens.
void copy_heads(const HeadCopy& x, int64_t width, int64_t itemsize, int part, int parts) {
  const bool are_adjacent = x.out_head == width && (!x.in || x.in_head == width);
  const int64_t heads_at_once = !are_adjacent ? 1 : x.group ? x.group : x.heads;
  const int64_t tokens = x.batch * x.length, bytes = heads_at_once * width * itemsize;
  for (int64_t t = tokens * part / parts; t < tokens * (part + 1) / parts; ++t) {
    const int64_t b = t / x.length, s = t % x.length;
    for (int64_t h = 0; h < x.heads; h += heads_at_once) {
      const int64_t from = b * x.in_batch + s * x.in_seq + h * x.in_head;
      const int64_t to = b * x.out_batch + s * x.out_seq + stored_head(h, x.group) * x.out_head;
      char* const out = static_cast<char*>(x.out) + to * itemsize;
      if (x.in) {
        std::memcpy(out, static_cast<const char*>(x.in) + from * itemsize, bytes);
      } else {
        std::memset(out, 0, bytes);
      }
    }
  }
}

}  // namespace
}  // namespace pe
