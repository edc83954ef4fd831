// Sorts up to 65536 tokens by id in two launches, and finds where each row's tokens start.
//
// A key is an id and then a token's number, so no two are equal. The first kernel sorts each tile
// of keys in shared memory. A key's place among all is then the sum of its places in the tiles,
// which the second kernel finds by bisection. It does the same for the minimum key that each row
// could have.
//
// With more tokens than that, torch sorts the ids, between narrow_ids and find_starts.

#include "slices.cuh"

namespace pe {

constexpr int kTokenBits = 16;
static_assert(kMaxTile * kMaxTiles <= 1 << kTokenBits);

struct TileKeys {
  int64_t of[kMaxTile];
};

// A bad id stays bad.
PE_INLINE int64_t clamped_id(const SortIds& a, int64_t token) {
  const int64_t id = read_integer(a.ids, a.id_type, token);
  return id < 0 ? -1 : id < a.num_rows ? id : a.num_rows;
}

// A bitonic network.
PE_KERNEL sort_tiles(PE_ARGUMENT SortIds a) {
  int64_t* const keys = shared<TileKeys>().of;
  const int size = a.tile, first = blockIdx.x * size;
  for (int i = threadIdx.x; i < size; i += kThreads) {
    keys[i] = INT64_MAX;
    if (first + i >= a.tokens) continue;
    keys[i] = (clamped_id(a, first + i) + 1) << kTokenBits | (first + i);
  }
  for (int run = 2; run <= size; run *= 2) {
    for (int gap = run / 2; gap > 0; gap /= 2) {
      sync_block();
      for (int pair = threadIdx.x; pair < size / 2; pair += kThreads) {
        const int low = 2 * pair - (pair & (gap - 1));
        const int64_t x = keys[low], y = keys[low + gap];
        const bool swaps = (x > y) == ((low & run) == 0);
        keys[low] = swaps ? y : x;
        keys[low + gap] = swaps ? x : y;
      }
    }
  }
  sync_block();
  for (int i = threadIdx.x; i < size; i += kThreads) a.keys[first + i] = keys[i];
}

// A thread for each token, and then one for each row and for the end of the last.
PE_KERNEL merge_tiles(PE_ARGUMENT SortIds a) {
  const int64_t n = int64_t{blockIdx.x} * kThreads + threadIdx.x, row = n - a.tokens;
  if (row > a.num_rows) return;
  const int64_t key = row < 0 ? a.keys[n] : (row + 1) << kTokenBits;
  const int size = a.tile, tiles = a.tiles;
  int below[kMaxTiles] = {};  // all the tiles are searched at once, so that their loads overlap
  const auto advance = [&](int step) {
    int64_t seen[kMaxTiles];
    PE_UNROLL for (int t = 0; t < kMaxTiles; ++t) {
      seen[t] = t < tiles ? a.keys[t * size + below[t] + step - 1] : INT64_MAX;
    }
    PE_UNROLL for (int t = 0; t < kMaxTiles; ++t) below[t] += seen[t] < key ? step : 0;
  };
  PE_ROLLED for (int step = size / 2; step > 0; step /= 2) advance(step);
  advance(1);
  int place = 0;
  PE_UNROLL for (int t = 0; t < kMaxTiles; ++t) place += below[t];
  if (row >= 0) {
    a.starts[row] = place;
  } else {
    a.sorted_ids[place] = (key >> kTokenBits) - 1;
    a.order[place] = key & ((1 << kTokenBits) - 1);
  }
}

PE_KERNEL narrow_ids(PE_ARGUMENT SortIds a) {
  const int64_t n = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  if (n < a.tokens) a.narrowed[n] = clamped_id(a, n);
}

// Threads are assigned as in merge_tiles. The ids are already sorted.
PE_KERNEL find_starts(PE_ARGUMENT SortIds a) {
  const int64_t n = int64_t{blockIdx.x} * kThreads + threadIdx.x, row = n - a.tokens;
  if (row > a.num_rows) return;
  if (row < 0) {
    a.sorted_ids[n] = clamped_id(a, n);
    return;
  }
  int64_t first = 0;
  for (int64_t past = a.tokens; first < past;) {
    const int64_t middle = (first + past) / 2;
    if (read_integer(a.ids, a.id_type, middle) < row) {
      first = middle + 1;
    } else {
      past = middle;
    }
  }
  a.starts[row] = first;
}

static Grid grid_of(int64_t threads) { return {divide_up(threads, kThreads), 1, kThreads, 1}; }

int launch_sort_ids(const SortIds& a, void* stream) {
  const Grid tiles = grid_of(a.tiles * kThreads);
  if (const int status = launch_grid(sort_tiles, tiles, stream, a)) return status;
  return launch_grid(merge_tiles, grid_of(a.tokens + a.num_rows + 1), stream, a);
}

int launch_narrow_ids(const SortIds& a, void* stream) {
  return launch_grid(narrow_ids, grid_of(a.tokens), stream, a);
}

int launch_find_starts(const SortIds& a, void* stream) {
  return launch_grid(find_starts, grid_of(a.tokens + a.num_rows + 1), stream, a);
}

}  // namespace pe
