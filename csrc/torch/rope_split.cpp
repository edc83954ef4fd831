// A fused projection: q, k and v in one tensor of (batch, seq, heads, channels), or with the
// sequence first.

#include "rope.h"

namespace pe::ops {

void RopeCall::split() {
  q.in.require(q.in.dim == 4 && at->seq_dim && (*at->seq_dim == 0 || *at->seq_dim == 1),
               "have four dims, and a seq_dim of 0 or 1");
  if (k.in) k.in.refuse("be None with key_heads");
  if (inverse) refuse("inverse must be False with key_heads, got True");
  const int64_t heads = q.in.sizes[kHeadDim];
  q.in.require(key_heads > 0 && key_heads < divide_up(heads, 2),
               "have more heads than twice key_heads, which must be at least 0");
  q.in.require(!grouped || heads % key_heads == 0, "have whole groups of heads");
  q.in.require(q.in.width() <= kMaxNormChannels, "have at most 16384 channels in a head");
  qkv = std::move(q.in);
  Tensor dense = qkv.view(qkv.dim, qkv.sizes, qkv.strides);
  dense.make_channels_dense();
  q.in = view_of(kQueries, dense);
  k.in = view_of(kKeys, dense);
  v.in = view_of(kValues, dense);
  q.in.name = "q";
  k.in.name = "k";
}

int64_t RopeCall::group() const {
  const int64_t size = grouped ? qkv.sizes[kHeadDim] / key_heads - kHeadsAfterGroup : 0;
  return size > 1 && key_heads > 1 ? size : 0;
}

Tensor RopeCall::view_of(Part part, const Tensor& whole) const {
  const int64_t heads = whole.sizes[kHeadDim], query_heads = heads - 2 * key_heads;
  // The heads of each part that lie together, and then those that lie between two keys.
  const int64_t queries = grouped ? query_heads / key_heads : query_heads;
  const int64_t keys = grouped ? 1 : key_heads, apart = grouped ? heads / key_heads : 1;
  const int64_t first = part == kQueries ? 0 : part == kKeys ? queries : queries + keys;
  Dims sizes = whole.sizes, strides = whole.strides;
  sizes[kHeadDim] = part == kQueries ? query_heads : key_heads;
  if (part != kQueries || queries == 1) strides[kHeadDim] *= apart;
  return whole.view(whole.dim, sizes, strides, first * whole.strides[kHeadDim]);
}

}  // namespace pe::ops
