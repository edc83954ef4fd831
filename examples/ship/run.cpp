// Runs the package that package.py writes on five tokens, with no Python, and prints its output.
//
//     run model.pt2 LIBRARY...

#include <ATen/ops/arange.h>
#include <dlfcn.h>
#include <torch/csrc/inductor/aoti_package/model_package_loader.h>

#include <cstdio>

int main(int count, char** arguments) {
  if (count < 3) {
    std::fprintf(stderr, "usage: %s PACKAGE LIBRARY...\n", arguments[0]);
    return 2;
  }
  for (int n = 2; n < count; ++n) {  // loading them registers the ops
    if (dlopen(arguments[n], RTLD_NOW)) continue;
    std::fprintf(stderr, "%s\n", dlerror());
    return 1;
  }
  torch::inductor::AOTIModelPackageLoader model(arguments[1]);
  const at::Tensor y = model.run({at::arange(5, at::kLong).unsqueeze(0)})[0].contiguous();
  for (int64_t i = 0; i < y.numel(); ++i) std::printf("%.9g\n", y.const_data_ptr<float>()[i]);
}
