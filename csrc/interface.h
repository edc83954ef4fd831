// What the ops in torch/ hand to the kernels of a backend. It holds nothing of torch.
//
// Sizes and strides count elements. The ops have checked all that does not depend on a tensor's
// values. Kernels check ids, and the rows of a learned table.
//
// pe_kernels/ops/common/triton/interface.py declares the kernels' structs again, for Triton.
#pragma once

#include <cstdint>

#define PE_EXPORT extern "C" __attribute__((visibility("default")))

namespace pe {

constexpr int kMaxSegments = 16, kMaxAxes = 16;

enum Type : int { kAbsent, kFloat32, kBfloat16, kFloat16, kFloat64, kInt32, kInt64 };
enum Kind : int { kNone, kSinusoidal, kRotary, kLearned, kNormalized };
enum Pairing : int { kCopy, kHalf, kInterleaved };
enum Source : int { kFromSpec, kFromTable, kFromFrequencies };  // of a rotation's angles

// What a kernel returns. Positive values are CUDA's errors.
enum Status : int { kOk = 0, kBadId = -1, kBadPosition = -2, kNoMemory = -3 };

// The rows of the frequency table. Each has num_freqs 32-bit entries, padded with zeros: one for
// each pair of a rotation, or for each channel of a sinusoid.
enum Field : int {
  kIncrementLow,  // of the phase from one position to the next, in 2^-64 turns
  kIncrementHigh,
  kPhase,  // at position 0, in 2^-32 turns
  kGain,
  kRate,  // in turns, for the fraction of a position
  kAxis,
  kNumFields
};

// Adjacent channels that a rotation pairs in one way, or copies.
struct Segment {
  int64_t pairing, channel, width;
  int64_t first_freq;  // the index of its first pair in the frequency table
};

// An input and its output, as (batch, seq, head, channels). All heads share a position. With ids,
// the `in_` strides step through the ids. A batch of 0 stands for no tensor.
struct TensorDesc {
  int64_t batch, heads;
  int64_t in_batch, in_seq, in_head;
  int64_t out_batch, out_seq, out_head;
};

// The caller's cosines or sines: their type, and their strides.
struct TableDesc {
  int64_t type, batch, seq, head, entry;
};

// Where a rotation's angles come from. Unless that is the spec, one segment rotates.
struct Angles {
  int64_t source;
  int64_t heads;  // that have angles of their own; each serves adjacent heads of a tensor
  int64_t pairs, pairing;
  int64_t per_channel;  // a table has an entry for each channel, and not for each pair
  TableDesc cos, sin;
};

// Every number of a call but its offset.
struct Geometry {
  int64_t kind, type, width;
  int64_t position_type, offset_type, axes;
  int64_t num_freqs;
  int64_t unit_gain;  // every gain is 1
  int64_t inverse;    // rotate by the negated angle
  int64_t num_segments;
  Segment segments[kMaxSegments];
  int64_t given_out;  // the outputs are not newly allocated

  int64_t length;
  int64_t counting;                                     // the index along seq is the position
  int64_t position_batch, position_seq, position_axis;  // strides
  int64_t offset_batch, offset_seq;

  int64_t rows, row_stride;  // of the weight
  int64_t unencoded_id;      // whose tokens get no position, or -1
  int64_t table_rows, table_stride;

  TensorDesc tensors[2];
  int64_t id_type, table_type;
  float scale;
  float ramp_length;   // of a normalized encoding
  int32_t drop_below;  // with a seed, an element whose 16 random bits are below this is dropped
  float kept_factor;
  Angles angles;
};

// A tensor that the call does not have is null.
struct Buffers {
  const void* in[2];  // with ids, in[0] is the weight
  void* out[2];
  const void *ids, *table, *positions, *offsets;
  const uint32_t* freqs;  // learned frequencies have a table for each head and axis, in that order
  const uint64_t* seed;
  // In the output's memory order. Without them, a token's number is its place in that order.
  const uint64_t* token_numbers;
  const float* scales;  // if not null, stands for the scale
  int64_t offset;
  const void *cos, *sin;
};

// Learned frequencies, and room for their frequency tables. A pair's angle is a sum over the axes.
struct Frequencies {
  int64_t axes, heads, pairs, num_freqs;
  int64_t axis_stride, head_stride, pair_stride;
  float gain;
  const float* in;
  uint32_t* out;
};

// The weight or the bias of a norm. If there is none, its type is kAbsent.
struct NormParameter {
  int64_t type;
  int64_t rows, stride;  // one row, or one for each head
  const void* data;
  void* grad;  // contiguous, or null if it is not wanted
  float* partials;
  int64_t by_head;  // it was given for each head, though there may be only one
};

// In a grouped projection, a key head and a value head follow each group of query heads.
constexpr int64_t kHeadsAfterGroup = 2;

// q or k of a norm. Without a rotation their lengths may differ. In backward, `out` is the gradient
// of `in`, and may be null. So may `in`, if neither a norm nor trained frequencies read it.
struct NormTensor {
  int64_t batch, length, heads;
  int64_t in_batch, in_seq, in_head;
  int64_t out_batch, out_seq, out_head;
  int64_t grad_batch, grad_seq, grad_head;  // in forward, those of `in` again
  int64_t group;  // if not 0, the heads of `in` and of its gradient lie in groups of this size
  // Of scratch for the gradients of the weight, the bias and the frequencies. A chunk of tokens
  // takes one row, or one for each head if any of those, or a mean, goes by head.
  int64_t partial_rows, rows_per_chunk;
  const void *in, *grad;
  void* out;
  NormParameter weight, bias;
  float* freq_partials;  // a row is (axes, pairs)
};

// Heads that go into or out of a fused projection unchanged: v, or its gradient. With a null `in`
// they are zeros, for an output that has no gradient. A batch of 0 stands for none.
struct HeadCopy {
  int64_t batch, length, heads;
  int64_t in_batch, in_seq, in_head;
  int64_t out_batch, out_seq, out_head;
  int64_t group;  // if not 0, the heads of `out` lie in groups of this size
  const void* in;
  void* out;
};

struct Norm {
  Geometry g;  // with io, describes the positions and the rotation
  Buffers io;
  NormTensor tensors[2];
  HeadCopy copies[3];
  float eps, weight_offset;
  bool across_heads;
  bool has_norm;  // false only for a fused projection, or for the gradient of learned frequencies
  bool center;    // subtract the mean first, as LayerNorm does
  bool is_fused;  // q, k and v share one projection's memory
  bool adds_to_freq_grad;
  float* freq_grad;  // (axes, heads, pairs), or null
};

// The gradient of a lookup. Its ids and token numbers are contiguous.
struct EmbedBackward {
  // Token t's gradient is the row at (t / inner / middle, t / inner % middle, t % inner).
  int64_t tokens, middle, inner;
  int64_t outer_stride, middle_stride, inner_stride;
  // Its position is at (t / batch_step % batch, t / seq_step % length).
  int64_t batch, batch_step, seq_step;
  int64_t shift, chunks;  // a GPU sums the tokens, sorted by id, in chunks of 2^shift
  Geometry g;             // with io, describes the rows, their dropout and their rotation
  Buffers io;
  int64_t out_type, num_rows;
  int64_t skipped_id;  // whose row stays zero, or -1
  const void* grad;
  void* out;
  float scale;
  const float* scales;  // if not null, stands for it

  // For a GPU, which reads the ids only as sort_ids leaves them.
  const int64_t *sorted_ids, *order, *starts;
  float* partials;  // two rows a chunk: for the id that it continues, and the one it leaves open
};

constexpr int kMaxTerms = 32, kMaxNormedSum = 8192;  // the last counts channels

// A lookup in a table or, with null ids, a tensor of rows.
struct Term {
  int64_t type, id_type;
  int64_t strides[3];        // along the tokens' dims, through the ids or the rows; 0 broadcasts
  int64_t rows, row_stride;  // of a table
  const void *data, *ids;
};

// A sum of terms, of which the first is scaled, and of a position row. Then a norm, and dropout.
// Backward is for a norm: `out` gets the float32 gradient of the sum.
struct EmbedSum {
  Geometry g;  // with io, describes the encoding, the scale, the dropout and the contiguous output
  Buffers io;
  int64_t sizes[3];            // of the tokens
  int64_t seq_dim, batch_dim;  // among those; the second is -1 if positions do not vary along it
  int64_t count;
  Term terms[kMaxTerms];
  bool has_norm, center;
  float eps;
  int64_t weight_type, bias_type;
  const void *weight, *bias;

  int64_t grad_type, grad_strides[3];
  int64_t chunks;  // each takes an equal run of tokens, or what is left
  const void* grad;
  float* partials;  // (chunks, 2, width): the gradients of the weight and the bias
};

constexpr int kMaxTile = 4096, kMaxTiles = 16;  // a GPU sorts this many ids by its own kernels

// Sorts tokens by id, stably. A bad id stays bad.
struct SortIds {
  int64_t id_type, num_rows, tokens;
  int64_t tile, tiles;  // a tile is a power of two
  const void* ids;
  int64_t* sorted_ids;
  int64_t* order;   // the token at each place
  int64_t* starts;  // row r has the places from starts[r] up to starts[r + 1]
  int64_t* keys;    // scratch: each tile sorted, and filled up with keys above all others
  int32_t* narrowed;
};

// What a GPU backend has beside its kernels. All of it works on the thread's current device.
struct GpuFunctions {
  int (*sort_ids)(const SortIds&, void* stream);
  // For more ids than that takes, torch sorts them between these two. The first fills `narrowed`,
  // and the second takes them in order and fills sorted_ids and starts.
  int (*narrow_ids)(const SortIds&, void* stream);
  int (*find_starts)(const SortIds&, void* stream);

  bool (*is_capturing)(void* stream);
  int (*fault)();  // the status of an earlier kernel that has left the device unusable, or kOk
  const char* (*describe_error)(int status);
};

// Each kernel returns a Status.
struct Backend {
  const char* name;
  int (*encode)(const Geometry&, const Buffers&, void* stream);  // lookup, then add or rotate
  int (*embed_backward)(const EmbedBackward&, void* stream);
  int (*norm_rotate)(const Norm&, void* stream);
  int (*norm_rotate_backward)(const Norm&, void* stream);
  int (*convert_frequencies)(const Frequencies&, void* stream);
  int (*embed_sum)(const EmbedSum&, void* stream);  // backward too, given a gradient
  const GpuFunctions* gpu;                          // null for a CPU
  bool chunks_q_and_k_apart;                        // so their rows_per_chunk may differ
};

// The best that the processor has, up to the instruction set of that name. Null for no such name.
PE_EXPORT const Backend* pe_cpu_backend(const char* instruction_set);

// torch_get_num_threads and torch_parallel_for, for the CPU kernels. Both return 0 for success.
using CountThreads = int32_t (*)(uint32_t*);
using ParallelFor = int32_t (*)(int64_t begin, int64_t end, int64_t grain,
                                void (*work)(int64_t begin, int64_t end, void*), void* context);
PE_EXPORT void pe_use_threads(CountThreads, ParallelFor);

PE_EXPORT const Backend* pe_cuda_backend();
PE_EXPORT const Backend* pe_triton_backend();

// The checksum of this file that a library was built with.
PE_EXPORT int64_t pe_interface_checksum();

// Sends the ops' calls on CPU or on CUDA tensors to a backend. Null restores the default.
PE_EXPORT void pe_set_cpu_backend(const Backend*);
PE_EXPORT void pe_set_cuda_backend(const Backend*, int64_t interface_checksum);

}  // namespace pe
