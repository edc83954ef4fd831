// embed_sum and its backward, which share their arguments and their kernel's struct.

#include <algorithm>
#include <stdexcept>

#include "../terms.h"
#include "huge_pages.h"
#include "ops.h"
#include "row_arguments.h"
#include "spec_cache.h"

namespace pe::ops {
namespace {

struct Call {
  Call(Stack* stack, bool has_grad)
      : table(stack->optional_tensor("the learned table")),
        weight(stack->optional_tensor("the norm's weight")),
        bias(stack->optional_tensor("the norm's bias")),
        grad(has_grad ? stack->tensor("grad") : Tensor()),
        arguments(stack),
        terms(stack->tensors<kMaxTerms>("a term")),
        given_ids(stack->tensors<kMaxTerms>("a term's ids")),
        is_lookup(stack->integers_as_flags<kMaxTerms>()),
        has_norm(stack->flag()),
        center(stack->flag()),
        eps(stack->real()),
        type(type_of(stack->integer())) {}

  Tensor table, weight, bias, grad;
  RowArguments arguments;
  List<Tensor, kMaxTerms> terms, given_ids;
  List<bool, kMaxTerms> is_lookup;
  bool has_norm, center;
  double eps;
  Type type;

  const Tensor* ids[kMaxTerms] = {};  // of each term that is a lookup
  int rank = 0;                       // of the tokens
  Dims sizes{1, 1, 1, 1};             // of the output
};

// Those of a term's tokens, which are the last ones of the call's.
int token_rank(const Call& call, size_t n) {
  return call.ids[n] ? call.ids[n]->dim : call.terms.entries[n].dim - 1;
}

const Tensor& tokens_of(const Call& call, size_t n) {
  return call.ids[n] ? *call.ids[n] : call.terms.entries[n];
}

void check_terms(Call* call) {
  const size_t count = call->terms.size;
  const bool* const is_lookup = call->is_lookup.entries;
  const size_t wanted = std::count(is_lookup, is_lookup + kMaxTerms, true);
  const size_t given = call->given_ids.size;  // with no lookup, one unread entry may stand there
  if (count < 1 || count > kMaxTerms || call->is_lookup.size != count ||
      (given != wanted && !(wanted == 0 && given == 1))) {
    refuse("terms must be 1 to 32, each with a flag, and each lookup with its ids");
  }
  const Tensor& first = call->terms.entries[0];
  for (size_t n = 0, lookups = 0; n < count; ++n) {
    const Tensor& term = call->terms.entries[n];
    term.check(first);
    term.require(is_kernel_float(term.type), "be float32, bfloat16 or float16");
    term.require(is_lookup[n] ? term.dim == 2 : term.dim > 0, "be a table, or rows");
    term.require(term.width() == first.width(), "have the channels of the first");
    if (is_lookup[n]) {
      call->ids[n] = &call->given_ids.entries[lookups++];
      check_ids(*call->ids[n], first, term.sizes[0]);
    }
    call->rank = max(call->rank, token_rank(*call, n));
  }
  if (call->rank < 1 || call->rank > 3) refuse("the tokens must have 1 to 3 dims");
  for (size_t n = 0; n < count; ++n) {
    const Tensor& x = tokens_of(*call, n);
    for (int own = token_rank(*call, n), d = 0; d < own; ++d) {
      int64_t& size = call->sizes[call->rank - own + d];
      if (size == 1) size = x.sizes[d];
      x.require(x.sizes[d] == size || x.sizes[d] == 1, "broadcast with the other terms");
    }
  }
  call->sizes[call->rank] = first.width();
}

void check_norm(const Call& call) {
  const Tensor& first = call.terms.entries[0];
  for (const Tensor* each : {&call.weight, &call.bias}) {
    if (!*each) continue;
    each->check(first);
    each->require(call.has_norm && is_kernel_float(each->type) && each->has_shape({first.width()}),
                  "go with a norm, and hold a number for each channel");
  }
  first.require(!call.has_norm || first.width() <= kMaxNormedSum, "have at most 8192 channels");
}

// For the kernel's three dims, of which the call's are the last.
void describe_strides(const Tensor& x, int rank, int64_t* strides) {
  std::copy_n(x.strides.begin(), rank, strides + 3 - rank);
}

void describe_terms(Call* call, EmbedSum* a) {
  a->count = call->terms.size;
  for (int n = 0; n < a->count; ++n) {
    Tensor& given = call->terms.entries[n];
    Term& term = a->terms[n];
    given.make_channels_dense();
    term.type = given.type;
    term.data = given.data();
    describe_strides(tokens_of(*call, n), token_rank(*call, n), term.strides);
    if (!call->ids[n]) continue;
    term.ids = call->ids[n]->data();
    term.id_type = call->ids[n]->type;
    term.rows = given.sizes[0];
    term.row_stride = given.strides[0];
  }
}

// Allocates the output, and fills it and `partials`.
Tensor run(Call& call, const Tensor& partials, GpuKernels kernels) {
  const Tensor& first = call.terms.entries[0];
  const auto spec = find_spec(call.arguments.at.spec.view());
  if (spec->kind == kRotary) refuse("spec must be an encoding that is added, got a rotary one");
  if (!is_kernel_float(call.type)) refuse("dtype must be float32, bfloat16 or float16");
  spec->check_width(first);
  check_table(call.table, *spec, first);
  check_norm(call);

  const Device device(first, kernels);
  const Type type = call.grad ? kFloat32 : call.type;
  Tensor out = first.new_empty(call.rank + 1, call.sizes, kRowMajor, dtype_of(type));
  std::optional<int64_t> seq_dim = call.arguments.at.seq_dim;
  if (seq_dim && *seq_dim < 0) seq_dim = *seq_dim < -call.rank ? call.rank : *seq_dim + call.rank;
  const TokenDims dims(out, call.rank, seq_dim);
  call.arguments.prepare(*spec, out, dims, kRowMajor);
  if (call.grad) {
    call.grad.check(first);
    call.grad.require(is_kernel_float(call.grad.type) && call.grad.has_shape_of(out),
                      "have the result's shape, in float32, bfloat16 or float16");
  }
  if (out.numel() == 0) {
    if (partials) partials.zero();
    return out;
  }
  for (Tensor* each : {&call.table, &call.weight, &call.bias, &call.grad}) {
    each->make_channels_dense();
  }

  EmbedSum a{};
  describe_terms(&call, &a);
  spec->describe(&a.g, type, out.width(), 0);
  call.arguments.describe(&a.g, &a.io);
  describe_table(&a.g, &a.io, call.table);
  const KernelDims own = describe_positions(&a.g, &a.io, *spec, call.arguments.at, out, dims);
  std::fill_n(a.sizes, 3, 1);
  std::copy_n(call.sizes.begin(), call.rank, a.sizes + 3 - call.rank);
  a.seq_dim = own.seq + 3 - call.rank;
  a.batch_dim = own.batch == kNoDim ? -1 : own.batch + 3 - call.rank;
  a.g.tensors[0].batch = size_at(out, own.batch);
  a.io.freqs = spec->freqs_on(device, first);
  a.io.out[0] = out.mutable_data();
  a.has_norm = call.has_norm;
  a.center = call.center;
  a.eps = call.eps;
  a.weight_type = call.weight.type;
  a.weight = call.weight.data();
  a.bias_type = call.bias.type;
  a.bias = call.bias.data();
  if (call.grad) {
    describe_strides(call.grad, call.rank, a.grad_strides);
    a.grad_type = call.grad.type;
    a.grad = call.grad.data();
    a.chunks = partials.sizes[0];
    a.partials = static_cast<float*>(partials.mutable_data());
  }

  const HugePages huge_pages(out);
  const int status = device.backend.embed_sum(a, device.stream);
  for (int n = 0; n < a.count && status == kBadId; ++n) {
    if (!call.ids[n]) continue;
    check_id_values(*call.ids[n], a.terms[n].rows, "the ids of terms[" + std::to_string(n) + "]");
  }
  if (status == kBadPosition) refuse_learned_positions(a.g, a.io);
  device.check(status);
  return out;
}

}  // namespace

void embed_sum(StableIValue* values, GpuKernels kernels) {
  Stack stack(values);
  Call call(&stack, false);
  check_terms(&call);
  values[0] = run(call, {}, kernels).release();
}

void embed_sum_backward(StableIValue* values, GpuKernels kernels) {
  Stack stack(values);
  Call call(&stack, true);
  const int64_t chunks = stack.integer();
  check_terms(&call);
  if (!call.has_norm) refuse("norm must be True in backward, got False");
  if (chunks < 1 || chunks > 65536) {
    refuse("chunks must be in [1, 65536], got " + std::to_string(chunks));
  }
  const Tensor& first = call.terms.entries[0];
  Tensor partials = first.new_empty({chunks, 2, first.width()}, kFloat32);
  values[0] = run(call, partials, kernels).release();
  values[1] = partials.release();
}

}  // namespace pe::ops
