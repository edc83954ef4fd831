// embed and add. They share a kernel, which reads its rows through ids or from a strided tensor.

#include "huge_pages.h"
#include "ops.h"
#include "row_arguments.h"
#include "spec_cache.h"

namespace pe::ops {
namespace {

struct Call {
  Tensor ids, rows, table;
  RowArguments arguments;
  int64_t unencoded_id = -1;
};

// For a call whose ids and rows have been checked, but for their width.
Tensor encode(Call& call, CachedSpec& spec, const TokenDims& dims, GpuKernels kernels) {
  auto& [ids, rows, table, arguments, unencoded_id] = call;
  const Tensor& source = ids ? ids : rows;
  const Dims order = ids ? kRowMajor : rows.memory_order();
  rows.require(is_kernel_float(rows.type), "be float32, bfloat16 or float16");
  spec.check_width(rows);
  check_table(table, spec, rows);
  arguments.prepare(spec, source, dims, order);

  const Device device(rows, kernels);
  Dims sizes = source.sizes;
  sizes[dims.count] = rows.width();
  Tensor out = rows.new_empty(dims.count + 1, sizes, order, rows.dtype);
  if (out.numel() == 0) return out;
  rows.make_channels_dense();
  table.make_channels_dense();

  Geometry g{};
  Buffers io{{rows.data()}, {out.mutable_data()}, ids.data()};
  io.freqs = spec.freqs_on(device, rows);
  spec.describe(&g, rows.type, rows.width(), spec.first_channel(rows.width()));
  arguments.describe(&g, &io);
  const KernelDims kernel_dims = describe_positions(&g, &io, spec, arguments.at, source, dims);
  g.tensors[0] = describe_tensor(source, out, kernel_dims);
  if (ids) {
    g.id_type = ids.type;
    g.rows = rows.sizes[0];
    g.row_stride = rows.strides[0];
    g.unencoded_id = unencoded_id;
  }
  describe_table(&g, &io, table);

  const HugePages huge_pages(out);
  const int status = device.backend.encode(g, io, device.stream);
  if (status == kBadId) check_id_values(ids, g.rows);
  if (status == kBadPosition) refuse_learned_positions(g, io);
  device.check(status);
  return out;
}

}  // namespace

void embed(StableIValue* values, GpuKernels kernels) {
  Stack stack(values);
  Call call{stack.tensor("ids"), stack.tensor("weight"), stack.optional_tensor("the learned table"),
            RowArguments(&stack)};
  const std::optional<int64_t> padding_idx = stack.optional_integer();
  const bool encode_padding = stack.flag();

  const Tensor &ids = call.ids, &weight = call.rows;
  weight.check(weight);
  weight.require(weight.dim == 2, "have shape (rows, channels)");
  check_ids(ids, weight, weight.sizes[0]);
  const int64_t padding_id = padding_row(padding_idx, weight.sizes[0]);
  if (!encode_padding) call.unencoded_id = padding_id;
  const auto spec = find_spec(call.arguments.at.spec.view());
  values[0] =
      encode(call, *spec, TokenDims(ids, ids.dim, call.arguments.at.seq_dim), kernels).release();
}

void add(StableIValue* values, GpuKernels kernels) {
  Stack stack(values);
  Call call{
      {}, stack.tensor("x"), stack.optional_tensor("the learned table"), RowArguments(&stack)};

  const Tensor& x = call.rows;
  x.check(x);
  const auto spec = find_spec(call.arguments.at.spec.view());
  if (spec->kind == kRotary) refuse("spec must be an encoding that is added, got a rotary one");
  values[0] =
      encode(call, *spec, TokenDims::of_rows(x, call.arguments.at.seq_dim), kernels).release();
}

}  // namespace pe::ops
