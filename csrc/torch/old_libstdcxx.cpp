// From GCC 11 on, std::vector calls a function that the libstdc++ of manylinux_2_28 lacks.

#include <new>

#ifdef __GLIBCXX__
namespace std {
[[noreturn]] void __throw_bad_array_new_length() { throw bad_array_new_length(); }
}  // namespace std
#endif
