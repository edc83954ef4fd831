// The library must load where there is no Python, so it finds the few functions of Python's stable
// ABI that it needs when they are first used. A callback of ctypes would swallow exceptions.

#include "python.h"

#include <dlfcn.h>

#include <atomic>
#include <cstdint>
#include <memory>
#include <stdexcept>
#include <string>
#include <thread>

namespace pe {
namespace {

struct Object;

// Converts to a pointer of any type.
struct Symbol {
  explicit Symbol(const char* name) : address(dlsym(RTLD_DEFAULT, name)) {
    if (address) return;
    throw std::runtime_error(
        "pe_kernels needs Python to launch Triton's kernels: compile for the cuda backend instead");
  }
  template <class T>
  operator T*() const {
    return reinterpret_cast<T*>(address);
  }
  void* address;
};

struct Api {
  int (*acquire_gil)() = Symbol("PyGILState_Ensure");
  void (*release_gil)(int) = Symbol("PyGILState_Release");
  Object* (*import)(const char*) = Symbol("PyImport_ImportModule");
  Object* (*bytes)(const char*, intptr_t) = Symbol("PyBytes_FromStringAndSize");
  Object* (*call_method)(Object*, const char*, const char*, ...) = Symbol("PyObject_CallMethod");
  int (*is_true)(Object*) = Symbol("PyObject_IsTrue");
  Object* (*str)(Object*) = Symbol("PyObject_Str");
  const char* (*utf8)(Object*, intptr_t*) = Symbol("PyUnicode_AsUTF8AndSize");
  void (*decref)(Object*) = Symbol("Py_DecRef");
  void (*fetch_error)(Object**, Object**, Object**) = Symbol("PyErr_Fetch");
  void (*normalize_error)(Object**, Object**, Object**) = Symbol("PyErr_NormalizeException");
  void (*restore_error)(Object*, Object*, Object*) = Symbol("PyErr_Restore");
  int (*error_is)(Object*) = Symbol("PyErr_ExceptionMatches");
  int (*add_pending_call)(int (*)(void*), void*) = Symbol("Py_AddPendingCall");
  Object** exception = Symbol("PyExc_Exception");
};

const Api& api() {
  static const Api found;
  return found;
}

struct Gil {
  const int state = api().acquire_gil();
  ~Gil() { api().release_gil(state); }
};

// Takes over the thread's current exception.
struct Error {
  Error() {
    api().fetch_error(&type, &value, &traceback);
    api().normalize_error(&type, &value, &traceback);
  }
  void drop() const {
    for (Object* each : {type, value, traceback}) api().decref(each);
  }

  Object *type, *value, *traceback;
  std::thread::id thread = std::this_thread::get_id();
};

std::string text_of(Object* object) {
  Object* const text = api().str(object);
  const char* const letters = text ? api().utf8(text, nullptr) : nullptr;
  const std::string copy = letters ? letters : "";
  if (!letters) api().restore_error(nullptr, nullptr, nullptr);
  api().decref(text);
  return copy;
}

// Python calls it on the main thread, which another thread's exception must not end.
int raise_again(void* pending) {
  const std::unique_ptr<Error> error(static_cast<Error*>(pending));
  if (error->thread != std::this_thread::get_id()) {
    error->drop();
    return 0;
  }
  api().restore_error(error->type, error->value, error->traceback);
  return -1;
}

[[noreturn]] void throw_error() {
  const bool is_interrupt = !api().error_is(*api().exception);
  const Error error;
  const std::string message = text_of(error.type) + ": " + text_of(error.value);
  if (is_interrupt) {
    // KeyboardInterrupt or SystemExit, from a signal's handler. Torch makes a RuntimeError of what
    // we throw, so have Python raise this one as soon as it runs again.
    api().add_pending_call(raise_again, new Error(error));
  } else {
    error.drop();
  }
  throw std::runtime_error("a pe_kernels Triton call failed: " + message);
}

}  // namespace

bool call_python(const char* function, std::string_view bytes, void* stream) {
  const Gil gil;
  // No static initializer, whose lock an import that lets go of the GIL would deadlock on.
  static std::atomic<Object*> module{nullptr};
  if (!module && !(module = api().import("pe_kernels.ops.triton_backend"))) throw_error();
  const auto handle = static_cast<unsigned long long>(reinterpret_cast<uintptr_t>(stream));
  Object* const result =
      api().call_method(module, function, "NK", api().bytes(bytes.data(), bytes.size()), handle);
  if (!result) throw_error();
  const bool is_true = api().is_true(result);
  api().decref(result);
  return is_true;
}

}  // namespace pe
