// The gradient of a lookup.

#include <utility>

#include "huge_pages.h"
#include "ops.h"
#include "row_arguments.h"
#include "spec_cache.h"

namespace pe::ops {
namespace {

constexpr int64_t kMinTile = 256;
constexpr int64_t kMaxChunks = 1024;  // bounds a GPU's scratch for partial sums
constexpr int64_t kMinChunkShift = 4;

int64_t bit_length(uint64_t value) { return value ? 64 - __builtin_clzll(value) : 0; }

int64_t* integers(const Tensor& x) { return static_cast<int64_t*>(x.mutable_data()); }

// The tokens sorted by id, on a GPU and without waiting for it.
struct SortedIds {
  SortedIds(const Device& device, const Tensor& ids, int64_t num_rows)
      : sorted_ids(ids.new_empty({ids.numel()}, kInt64)),
        starts(ids.new_empty({num_rows + 1}, kInt64)) {
    SortIds a{ids.type, num_rows, ids.numel()};
    a.ids = ids.data();
    a.sorted_ids = integers(sorted_ids);
    a.starts = integers(starts);
    if (a.tokens > kMaxTile * kMaxTiles || num_rows >= INT32_MAX) {
      sort_by_torch(device, ids, a);
      return;
    }
    a.tile = max(kMinTile, int64_t{1} << bit_length((a.tokens - 1) / kMaxTiles));
    a.tiles = divide_up(a.tokens, a.tile);
    order = ids.new_empty({a.tokens}, kInt64);
    const Tensor keys = ids.new_empty({a.tile * a.tiles}, kInt64);
    a.order = integers(order);
    a.keys = integers(keys);
    device.check(device.backend.gpu->sort_ids(a, device.stream));
  }

  void sort_by_torch(const Device& device, const Tensor& ids, SortIds a) {
    const GpuFunctions& gpu = *device.backend.gpu;
    Tensor flat;
    if (a.id_type == kInt64 && a.num_rows <= INT32_MAX) {  // 32 bits take half the radix passes
      flat = ids.new_empty({a.tokens}, kInt32);
      a.narrowed = static_cast<int32_t*>(flat.mutable_data());
      device.check(gpu.narrow_ids(a, device.stream));
    } else {
      flat = ids.view(1, {a.tokens}, {1});
    }
    // sort.stable(Tensor self, *, bool? stable, int dim, bool descending) -> (Tensor, Tensor)
    StableIValue values[] = {flat.release(), reinterpret_cast<StableIValue>(new StableIValue(true)),
                             0, false};
    if (torch_call_dispatcher("aten::sort", "stable", values, kTargetVersion)) {
      ids.out_of_memory("sort " + std::to_string(a.tokens) + " ids");
    }
    Stack results(values);
    const Tensor in_order = results.tensor("ids");
    order = results.tensor("order");
    a.ids = in_order.data();
    a.id_type = in_order.type;
    device.check(gpu.find_starts(a, device.stream));
  }

  Tensor sorted_ids, starts, order;
};

// In as few dims as step through the same rows.
void describe_gradient(EmbedBackward* a, const Tensor& grad) {
  int64_t sizes[3] = {1, 1, 1}, strides[3] = {};  // innermost first
  for (int64_t d = grad.dim - 2, count = 0; d >= 0; --d) {
    if (grad.sizes[d] == 1) continue;
    if (count == 0 || grad.strides[d] != sizes[count - 1] * strides[count - 1]) {
      strides[count++] = grad.strides[d];
    }
    sizes[count - 1] *= grad.sizes[d];
  }
  a->tokens = sizes[0] * sizes[1] * sizes[2];
  a->inner = sizes[0];
  a->middle = sizes[1];
  a->inner_stride = strides[0];
  a->middle_stride = strides[1];
  a->outer_stride = strides[2];
}

int launch_on_gpu(const Device& device, EmbedBackward a, const Tensor& ids) {
  const SortedIds sorted(device, ids, a.num_rows);
  a.shift = max(kMinChunkShift, bit_length((a.tokens - 1) / kMaxChunks));
  a.chunks = ((a.tokens - 1) >> a.shift) + 1;
  const Tensor partials = ids.new_empty({a.chunks, 2, a.g.width}, kFloat32);
  a.sorted_ids = integers(sorted.sorted_ids);
  a.order = integers(sorted.order);
  a.starts = integers(sorted.starts);
  a.partials = static_cast<float*>(partials.mutable_data());
  return device.backend.embed_backward(a, device.stream);
}

}  // namespace

void embed_backward(StableIValue* values, GpuKernels kernels) {
  Stack stack(values);
  Tensor ids = stack.tensor("ids"), grad = stack.tensor("grad");
  RowArguments arguments(&stack);
  const std::optional<int64_t> padding_idx = stack.optional_integer();
  const int64_t num_rows = stack.integer();
  const Type out_type = type_of(stack.integer());

  if (num_rows < 0) refuse("num_rows must be at least 0, got " + std::to_string(num_rows));
  if (!is_kernel_float(out_type)) refuse("dtype must be float32, bfloat16 or float16");
  grad.check(grad);
  grad.require(is_kernel_float(grad.type), "be float32, bfloat16 or float16");
  check_ids(ids, grad, num_rows);
  const TokenDims dims(ids, ids.dim, arguments.at.seq_dim);
  Dims sizes = ids.sizes;
  sizes[ids.dim] = grad.sizes[ids.dim];
  grad.require(grad.dim == ids.dim + 1 && grad.sizes == sizes,
               "have the shape of ids, and a dim of channels");
  const auto spec = find_spec(arguments.at.spec.view());
  if (spec->kind != kNone && spec->kind != kRotary) refuse("spec must be a rotation or none");
  spec->check_width(grad);
  arguments.prepare(*spec, ids, dims, kRowMajor);
  const int64_t skipped_id = padding_row(padding_idx, num_rows);

  const Device device(grad, kernels);
  Tensor out = grad.new_empty({num_rows, grad.width()}, out_type);
  if (grad.numel() == 0) {
    out.zero();
    values[0] = out.release();
    return;
  }
  ids.make_contiguous();
  grad.make_channels_dense();

  EmbedBackward a{};
  describe_gradient(&a, grad);
  spec->describe(&a.g, grad.type, grad.width(), spec->first_channel(grad.width()));
  arguments.describe(&a.g, &a.io);
  a.scale = std::exchange(a.g.scale, 1);  // the sums are scaled, and not the rows
  a.scales = std::exchange(a.io.scales, nullptr);
  const KernelDims kernel_dims = describe_positions(&a.g, &a.io, *spec, arguments.at, ids, dims);
  a.batch = size_at(ids, kernel_dims.batch);
  a.batch_step = max(stride_at(ids, kernel_dims.batch), 1);
  a.seq_step = max(ids.strides[kernel_dims.seq], 1);
  a.g.inverse = true;
  a.g.id_type = ids.type;
  a.io.ids = ids.data();
  a.io.freqs = spec->freqs_on(device, grad);
  a.out_type = out_type;
  a.num_rows = num_rows;
  a.skipped_id = skipped_id;
  a.grad = grad.data();
  a.out = out.mutable_data();

  const HugePages huge_pages(out);
  const int status = device.backend.gpu ? launch_on_gpu(device, a, ids)
                                        : device.backend.embed_backward(a, device.stream);
  if (status == kBadId) check_id_values(ids, num_rows);
  device.check(status);
  values[0] = out.release();
}

}  // namespace pe::ops
