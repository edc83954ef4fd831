// Runs the CPU kernels on a processor that Python is not on.
//
// With PE_PROXY, it is a backend for the ops. That writes a call and all the memory that it points
// to into a file, runs PE_REPLAY_PROGRAM on the file under qemu, and copies the outputs back.
// Without it, it is that program.

#include <spawn.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <string>
#include <vector>

#include "common.h"

using namespace pe;

enum Kernel : int64_t { kEncode, kEmbedBackward, kNormRotate, kNormRotateBackward, kConvert, kSum };

// The start of the file. In the file, a pointer is an offset from there.
struct Call {
  Kernel kernel;
  int64_t bytes, status;
  Geometry g;
  Buffers io;
  EmbedBackward backward;
  Norm norm;
  Frequencies frequencies;
  EmbedSum sum;
};

struct Axis {
  int64_t size, stride;
};

// From the first element of a strided tensor to just past its last.
int64_t extent(int64_t type, std::initializer_list<Axis> axes) {
  int64_t last = 0;
  for (const Axis& axis : axes) last += (axis.size - 1) * axis.stride;
  return (last + 1) * (type == kInt64 || type == kFloat64 ? 8
                       : type == kInt32                   ? 4
                                                          : element_size(type));
}

// A pointer in a call, and the memory behind it.
struct Buffer {
  void* field;
  int64_t bytes;
  bool is_written = false;

  char* get() const {
    char* pointer;
    std::memcpy(&pointer, field, sizeof pointer);
    return pointer;
  }
  void set(char* pointer) const { std::memcpy(field, &pointer, sizeof pointer); }
};

void add_positions(std::vector<Buffer>* all, Geometry& g, Buffers& io, int64_t batch,
                   int64_t tokens) {
  const Axis axes{g.axes, g.position_axis};
  const Angles& angles = g.angles;
  const auto table = [&](const TableDesc& x) {
    const Axis entries{angles.pairs * (1 + angles.per_channel), x.entry};
    return extent(x.type, {{batch, x.batch}, {g.length, x.seq}, {angles.heads, x.head}, entries});
  };
  const int64_t tables = angles.source == kFromFrequencies ? angles.heads * g.axes : 1;
  all->insert(
      all->end(),
      {{&io.positions,
        extent(g.position_type, {{batch, g.position_batch}, {g.length, g.position_seq}, axes})},
       {&io.offsets, extent(g.offset_type, {{batch, g.offset_batch}, {g.length, g.offset_seq}})},
       {&io.freqs, 4 * tables * kNumFields * g.num_freqs},
       {&io.cos, table(angles.cos)},
       {&io.sin, table(angles.sin)},
       {&io.seed, 8},
       {&io.token_numbers, 8 * tokens},
       {&io.scales, 4}});
}

void add_encode(std::vector<Buffer>* all, Geometry& g, Buffers& io) {
  const Axis channels{g.width, 1};
  add_positions(all, g, io, g.tensors[0].batch, g.tensors[0].batch * g.tensors[0].heads * g.length);
  all->push_back({&io.table, extent(g.table_type, {{g.table_rows, g.table_stride}, channels})});
  for (int n = 0; n < 2; ++n) {
    const TensorDesc& x = g.tensors[n];
    const Axis batch{x.batch, x.in_batch}, seq{g.length, x.in_seq}, head{x.heads, x.in_head};
    if (n == 0 && io.ids) {
      all->push_back({&io.ids, extent(g.id_type, {batch, seq, head})});
      all->push_back({&io.in[0], extent(g.type, {{g.rows, g.row_stride}, channels})});
    } else {
      all->push_back({&io.in[n], extent(g.type, {batch, seq, head, channels})});
    }
    const int64_t out = extent(
        g.type, {{x.batch, x.out_batch}, {g.length, x.out_seq}, {x.heads, x.out_head}, channels});
    all->push_back({&io.out[n], out, true});
  }
}

void add_embed_backward(std::vector<Buffer>* all, EmbedBackward& a) {
  const Axis outer{a.tokens / a.middle / a.inner, a.outer_stride}, channels{a.g.width, 1};
  add_positions(all, a.g, a.io, a.batch, a.tokens);
  all->insert(
      all->end(),
      {{&a.io.ids, extent(a.g.id_type, {{a.tokens, 1}})},
       {&a.grad, extent(a.g.type,
                        {outer, {a.middle, a.middle_stride}, {a.inner, a.inner_stride}, channels})},
       {&a.out, extent(a.out_type, {{a.num_rows * a.g.width, 1}}), true},
       {&a.scales, 4}});
}

void add_norm(std::vector<Buffer>* all, Norm& a) {
  add_positions(all, a.g, a.io, a.tensors[0].batch, 0);
  const int64_t freq_row = 4 * a.g.axes * a.g.angles.pairs;
  all->push_back({&a.freq_grad, a.g.angles.heads * freq_row, true});
  for (NormTensor& x : a.tensors) {
    const auto rows = [&](int64_t batch, int64_t seq, int64_t head, int64_t group) {
      const Axis heads{stored_head(x.heads - 1, group) + 1, head};
      return extent(a.g.type, {{x.batch, batch}, {x.length, seq}, heads, {a.g.width, 1}});
    };
    all->insert(all->end(),
                {{&x.in, rows(x.in_batch, x.in_seq, x.in_head, x.group)},
                 {&x.grad, rows(x.grad_batch, x.grad_seq, x.grad_head, 0)},
                 {&x.out, rows(x.out_batch, x.out_seq, x.out_head, x.grad ? x.group : 0), true},
                 {&x.freq_partials, x.partial_rows * freq_row}});
    for (NormParameter* each : {&x.weight, &x.bias}) {
      all->insert(all->end(),
                  {{&each->data, extent(each->type, {{each->rows, each->stride}, {a.g.width, 1}})},
                   {&each->grad, extent(each->type, {{each->rows * a.g.width, 1}}), true},
                   {&each->partials, 4 * x.partial_rows * a.g.width}});
    }
  }
  for (HeadCopy& x : a.copies) {
    const auto rows = [&](int64_t batch, int64_t seq, int64_t head, int64_t group) {
      const Axis heads{stored_head(x.heads - 1, group) + 1, head};
      return extent(a.g.type, {{x.batch, batch}, {x.length, seq}, heads, {a.g.width, 1}});
    };
    all->insert(all->end(), {{&x.in, rows(x.in_batch, x.in_seq, x.in_head, 0)},
                             {&x.out, rows(x.out_batch, x.out_seq, x.out_head, x.group), true}});
  }
}

void add_frequencies(std::vector<Buffer>* all, Frequencies& a) {
  const Axis axes{a.axes, a.axis_stride}, heads{a.heads, a.head_stride};
  all->push_back({&a.in, extent(kFloat32, {axes, heads, {a.pairs, a.pair_stride}})});
  all->push_back({&a.out, 4 * a.heads * a.axes * kNumFields * a.num_freqs, true});
}

void add_embed_sum(std::vector<Buffer>* all, EmbedSum& a) {
  const int64_t tokens = a.sizes[0] * a.sizes[1] * a.sizes[2];
  const Axis channels{a.g.width, 1};
  const auto over_tokens = [&](int64_t type, const int64_t* strides, Axis last) {
    return extent(
        type, {{a.sizes[0], strides[0]}, {a.sizes[1], strides[1]}, {a.sizes[2], strides[2]}, last});
  };
  add_positions(all, a.g, a.io, a.g.tensors[0].batch, tokens);
  for (Term& x : a.terms) {
    all->push_back({&x.ids, over_tokens(x.id_type, x.strides, {1, 1})});
    all->push_back({&x.data, x.ids ? extent(x.type, {{x.rows, x.row_stride}, channels})
                                   : over_tokens(x.type, x.strides, channels)});
  }
  all->insert(all->end(), {{&a.io.table,
                            extent(a.g.table_type, {{a.g.table_rows, a.g.table_stride}, channels})},
                           {&a.weight, extent(a.weight_type, {channels})},
                           {&a.bias, extent(a.bias_type, {channels})},
                           {&a.grad, over_tokens(a.grad_type, a.grad_strides, channels)},
                           {&a.io.out[0], extent(a.g.type, {{tokens * a.g.width, 1}}), true},
                           {&a.partials, 8 * a.chunks * a.g.width, true}});
}

// Those that are not null, by address.
std::vector<Buffer> buffers_of(Call& call) {
  std::vector<Buffer> all;
  if (call.kernel == kEncode) {
    add_encode(&all, call.g, call.io);
  } else if (call.kernel == kEmbedBackward) {
    add_embed_backward(&all, call.backward);
  } else if (call.kernel == kSum) {
    add_embed_sum(&all, call.sum);
  } else if (call.kernel == kConvert) {
    add_frequencies(&all, call.frequencies);
  } else {
    add_norm(&all, call.norm);
  }
  all.erase(std::remove_if(all.begin(), all.end(), [](Buffer each) { return !each.get(); }),
            all.end());
  std::sort(all.begin(), all.end(), [](Buffer a, Buffer b) { return a.get() < b.get(); });
  return all;
}

char* map(int file, int64_t bytes) {
  return static_cast<char*>(mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0));
}

#ifdef PE_PROXY

int replay(Call call) {
  // Buffers that overlap do so in the file too, and each keeps its alignment.
  const std::vector<Buffer> buffers = buffers_of(call);
  std::vector<char*> originals;
  char* end = nullptr;
  call.bytes = sizeof call;
  for (const Buffer& each : buffers) {
    char* const begin = originals.emplace_back(each.get());
    if (begin >= end) {
      call.bytes = divide_up(call.bytes, 64) * 64 + reinterpret_cast<uintptr_t>(begin) % 64;
      end = begin;
    }
    each.set(reinterpret_cast<char*>(call.bytes - (end - begin)));
    call.bytes += max(0, begin + each.bytes - end);
    end = std::max(end, begin + each.bytes);
  }
  const int file = memfd_create("replay", 0);
  if (ftruncate(file, call.bytes)) std::abort();
  char* const memory = map(file, call.bytes);
  const auto in_file = [&](size_t n) {
    return memory + reinterpret_cast<intptr_t>(buffers[n].get());
  };
  std::memcpy(memory, &call, sizeof call);
  for (size_t n = 0; n < buffers.size(); ++n)
    std::memcpy(in_file(n), originals[n], buffers[n].bytes);

  std::string qemu = "qemu-aarch64", number = std::to_string(file);
  char* const command[] = {qemu.data(), std::getenv("PE_REPLAY_PROGRAM"), number.data(), nullptr};
  pid_t child;
  int ending;
  if (posix_spawnp(&child, command[0], nullptr, nullptr, command, environ)) std::abort();
  if (waitpid(child, &ending, 0) != child || ending != 0) std::abort();

  for (size_t n = 0; n < buffers.size(); ++n) {
    if (buffers[n].is_written) std::memcpy(originals[n], in_file(n), buffers[n].bytes);
  }
  const int status = reinterpret_cast<Call*>(memory)->status;
  munmap(memory, call.bytes);
  close(file);
  return status;
}

PE_EXPORT const Backend* pe_arm_backend() {
  static const Backend backend{
      "arm",
      [](const Geometry& g, const Buffers& io, void*) { return replay({kEncode, 0, 0, g, io}); },
      [](const EmbedBackward& a, void*) { return replay({kEmbedBackward, 0, 0, {}, {}, a}); },
      [](const Norm& a, void*) { return replay({kNormRotate, 0, 0, {}, {}, {}, a}); },
      [](const Norm& a, void*) { return replay({kNormRotateBackward, 0, 0, {}, {}, {}, a}); },
      [](const Frequencies& a, void*) { return replay({kConvert, 0, 0, {}, {}, {}, {}, a}); },
      [](const EmbedSum& a, void*) { return replay({kSum, 0, 0, {}, {}, {}, {}, {}, a}); }};
  return &backend;
}

#else

int main(int, char** arguments) {
  const int file = std::atoi(arguments[1]);
  char* const memory = map(file, lseek(file, 0, SEEK_END));
  Call& call = *reinterpret_cast<Call*>(memory);
  for (const Buffer& each : buffers_of(call))
    each.set(memory + reinterpret_cast<intptr_t>(each.get()));
  const Backend& backend = *pe_cpu_backend("baseline");
  if (call.kernel == kEncode) call.status = backend.encode(call.g, call.io, nullptr);
  if (call.kernel == kEmbedBackward) call.status = backend.embed_backward(call.backward, nullptr);
  if (call.kernel == kNormRotate) call.status = backend.norm_rotate(call.norm, nullptr);
  if (call.kernel == kConvert) call.status = backend.convert_frequencies(call.frequencies, nullptr);
  if (call.kernel == kSum) call.status = backend.embed_sum(call.sum, nullptr);
  if (call.kernel == kNormRotateBackward)
    call.status = backend.norm_rotate_backward(call.norm, nullptr);
}

#endif
