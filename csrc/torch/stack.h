// The arguments and results of an op, as the stable ABI passes them.
#pragma once

#include <cstring>
#include <optional>
#include <string_view>

#include "tensor.h"

namespace pe {

class String {
 public:
  explicit String(StringOpaque* owned) : handle_(owned) {}
  String(const String&) = delete;
  ~String() { torch_delete_string(handle_); }

  std::string_view view() const {
    const char* data;
    size_t length;
    check_status(torch_string_c_str(handle_, &data) || torch_string_length(handle_, &length),
                 "read a string");
    return {data, length};
  }

 private:
  StringOpaque* handle_;
};

// The first kCount entries of a list, and its whole length.
template <class T, size_t kCount>
struct List {
  T entries[kCount]{};
  size_t size = 0;
};

// Takes the arguments in order, and owns nothing that it has handed out. No method throws, so an op
// that takes all its arguments first frees them however it ends.
class Stack {
 public:
  explicit Stack(StableIValue* values) : next_(values) {}

  int64_t integer() { return *next_++; }
  bool flag() { return *next_++ & 0xff; }
  double real() {
    double value;
    std::memcpy(&value, next_++, sizeof value);
    return value;
  }
  String string() { return String(reinterpret_cast<StringOpaque*>(*next_++)); }
  Tensor tensor(const char* name) { return as_tensor(*next_++, name); }

  std::optional<int64_t> optional_integer() { return optional(); }
  Tensor optional_tensor(const char* name) {
    const auto value = optional();
    return value ? as_tensor(*value, name) : Tensor();
  }

  template <size_t kCount>
  List<bool, kCount> flags() {
    return list<bool, kCount>([](StableIValue value) -> bool { return value & 0xff; });
  }
  template <size_t kCount>
  List<bool, kCount> integers_as_flags() {
    return list<bool, kCount>([](StableIValue value) { return value != 0; });
  }
  template <size_t kCount>
  List<Tensor, kCount> tensors(const char* name) {
    return list<Tensor, kCount>([=](StableIValue value) { return as_tensor(value, name); });
  }

 private:
  static Tensor as_tensor(StableIValue value, const char* name) {
    return {reinterpret_cast<AtenTensorOpaque*>(value), name};
  }

  std::optional<StableIValue> optional() {
    const std::unique_ptr<StableIValue> box(reinterpret_cast<StableIValue*>(*next_++));
    return box ? std::optional(*box) : std::nullopt;
  }

  template <class T, size_t kCount, class Convert>
  List<T, kCount> list(Convert convert) {
    auto* const handle = reinterpret_cast<StableListOpaque*>(*next_++);
    List<T, kCount> taken;
    torch_list_size(handle, &taken.size);
    for (size_t n = 0; n < taken.size; ++n) {
      StableIValue value = 0;
      torch_list_get_item(handle, n, &value);
      T entry = convert(value);
      if (n < kCount) taken.entries[n] = std::move(entry);
    }
    torch_delete_list(handle);
    return taken;
  }

  StableIValue* next_;
};

// For a result of the type `Tensor?`.
static inline StableIValue release_optional(Tensor& x) {
  return x ? reinterpret_cast<StableIValue>(new StableIValue(x.release())) : 0;
}

}  // namespace pe
