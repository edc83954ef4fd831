// A lane of pairs that loads, turns and stores its part of a whole row.
#pragma once

#include "pairs.cuh"

namespace pe {

// The first two move whole, aligned packets. kRagged moves elements, and takes anything.
enum Form { kHalves, kNeighbours, kRagged };

// A lane's elements of one row, as they lie in memory. Those that it does not have are zero.
template <class T, int V>
struct Held {
  Packet<T, V> packets[2];

  PE_METHOD void unpack(float* values) const {
    PE_UNROLL for (int j = 0; j < 2 * V; ++j) values[j] = packets[j / V][j % V];
  }
};

template <class T, Form kForm>
struct RowLane : PairLane {
  static constexpr int V = kWide<T>, N = 2 * V;
  bool active;

  PE_METHOD RowLane(const Geometry& g, int lane, int lanes)
      : PairLane(find_lane<V>(g, lane < lanes ? lane : 0)), active(lane < lanes) {}

  PE_METHOD int channel(int j) const { return (j < V ? first : second) + j % V; }
  PE_METHOD bool has(int j) const { return kForm != kRagged || j % V < counts[j / V]; }

  template <bool kReadOnly = true, class Element>
  PE_METHOD Held<Element, V> load(const Element* row, bool wanted = true) const {
    Held<Element, V> held{};
    if (!wanted) return held;
    if constexpr (kForm != kRagged) {
      held.packets[0].template load<kReadOnly>(row + first);
      held.packets[1].template load<kReadOnly>(row + second);
    } else {
      constexpr int kPerWord = 4 / sizeof(Element);
      PE_UNROLL for (int j = 0; j < N; ++j) {
        uint32_t bits = 0;
        if (has(j)) read<sizeof(Element), kReadOnly>(row + channel(j), &bits);
        held.packets[j / V].words[j % V / kPerWord] |= bits << 16 * (j % kPerWord);
      }
    }
    return held;
  }

  template <class Element>
  PE_METHOD void store(Element* row, const float* values) const {
    constexpr int kPiece = kForm == kRagged ? 1 : V;
    PE_UNROLL for (int j = 0; j < N; j += kPiece) {
      if (has(j)) Packet<Element, kPiece>::store(row + channel(j), values + j);
    }
  }

  PE_METHOD void generate(const Geometry& g, const Buffers& io, int64_t b, int64_t s, float* cos,
                          float* sin) const {
    constexpr Positions kPositions = kForm == kRagged ? kDoubles : kFloats;
    pe::generate<V, kPositions, kForm == kRagged>(g, io, b, s, *this, cos, sin);
  }

  PE_METHOD void turn(float* values, const float* cos, const float* sin) const {
    if (!turns) return;
    if (kForm == kRagged ? adjacent : kForm == kNeighbours) {
      pe::turn<V, true>(values, cos, sin);
    } else {
      pe::turn<V, false>(values, cos, sin);
    }
  }
};

}  // namespace pe
