// From cumulative offspring to ancestors: particle k of a tile has the slots below ends[k] that no earlier
// one has.
#pragma once

#include "cpu/row.h"

namespace prl::PRL_ISA {

constexpr int kWindow = 2 * kTile;                    // slots that are worked out before they are written
constexpr int kSearched = 2 * kLanes<std::uint16_t>;  // particles whose ends two vectors hold

template <class Rank>
PRL_INLINE void write_ranks(const Rank* ranks, int slots, Index first, Index* ancestors) {
  for_vectors<Index>(slots, [=](Index j, auto lanes)
                                PRL_BODY { store(ancestors + j, load_as<Index>(ranks + j) + first, lanes); });
}

// Each particle marks where the next one's run starts, and a running maximum fills in the runs.
inline void mark_runs(const std::int32_t* ends, int size, Index first, int slots, Index* ancestors) {
  constexpr int kInts = kLanes<std::int32_t>;
  alignas(64) std::int32_t marks[kWindow + kInts];
  for (int begin = 0, low = 0; begin < slots; begin += kWindow) {
    const int length = std::min(kWindow, slots - begin);
    const int high =
        begin + length == slots ? size - 1 : std::lower_bound(ends + low, ends + size, begin + length) - ends;
    Int32s carry = splat(low);
    for (int j = 0; j < length; j += kInts) store(marks + j, carry);

#pragma GCC unroll 8
    for (Index k = low; k < high; ++k) marks[scalar(ends[k]) - begin] = k + 1;
    for (int j = 0; j < length; j += kInts) {
      const Int32s runs = scan(load(marks + j), kMax);
      store(marks + j, max(runs, carry));
      carry = max(splat_last(runs), carry);
    }
    write_ranks(marks, length, first, ancestors + begin);
    low = high;
  }
}

// A vector of slots at a time makes a binary search of `kSearched` ends, which stay in two registers. What a
// vector gets past the last of those ends is overwritten. At most `kWindow` slots.
PRL_INLINE void search_runs(const std::int32_t* ends, int size, Index first, int slots, Index* ancestors) {
  using Short = std::uint16_t;
  using Shorts = Vector<Short>;
  constexpr Short kShorts = kLanes<Short>;
  alignas(64) Short ranks[kWindow + kSearched];
  const auto narrowed = [=](int k) PRL_BODY {
    return permute((Shorts)load(ends + k), (Shorts)load(ends + k + kShorts / 2), iota<Short>() * 2);
  };
  for (int k = 0, j = 0; k < size; j = ends[k + kSearched - 1], k += kSearched) {
    const Shorts low = narrowed(k), high = narrowed(k + kShorts), middle = splat_last(low);
    const auto search = [&]() PRL_BODY {
      const Shorts slot = iota<Short>() + Short(j);
      Shorts i = middle <= slot ? splat<Short>(3 * kShorts / 2 - 1) : splat<Short>(kShorts / 2 - 1);
#pragma GCC unroll 4
      for (Short step = kShorts / 4; step; step /= 2) i = permute(low, high, i) <= slot ? i + step : i - step;
      const Shorts rank = i + Short(k);
      store(ranks + j, permute(low, high, i) <= slot ? rank + 1 : rank);
      j += kShorts;
    };
    search(), search();  // as many slots as particles, before any branch that depends on the weights
#pragma GCC unroll 1
    while (j < ends[k + kSearched - 1]) search();
  }
  write_ranks(ranks, slots, first, ancestors);
}

// Writes `slots` ancestors, of which particle k's are `first + k`. `ends` has room for `kSearched` more.
PRL_INLINE void write_runs(std::int32_t* ends, int size, Index first, int slots, Index* ancestors) {
  if constexpr (kPermutesShorts) {
    if (slots <= kWindow) {
      if (size % kSearched) fill(ends + size, kSearched, slots);
      return search_runs(ends, size, first, slots, ancestors);
    }
  }
  mark_runs(ends, size, first, slots, ancestors);
}

}  // namespace prl::PRL_ISA
