// From weights to positions, and from cumulative offspring to ancestors, one tile at a time.
#pragma once

#include "cpu/cdf.h"
#include "cpu/row.h"
#include "cpu/runs.h"

namespace prl::PRL_ISA {

// Lays the tiles' masses end to end over [0, span].
PRL_INLINE void stretch_tiles(Tiling& tiling, double span) {
  tiling.tile[0].start = 0;
  tiling.tile[tiling.tiles].start = span;
  if (tiling.tiles == 1) return;
  const Stretch stretch(tiling.total(), 0, span);
  for (Index t = 1; t < tiling.tiles; ++t) tiling.tile[t].start = stretch(tiling.tile[t].cumulative);
}

// Calls emit(offset, running sums of value(offset)) along a tile, and returns their total.
template <class Value, class Emit>
PRL_INLINE double for_sums(int size, Value value, Emit emit) {
  RunningSums running;
  Doubles sums{};
  for (int i = 0; i < size; i += kDoubles) emit(i, sums = running(value(i)));
  return sums[kDoubles - 1];
}

// Calls emit(offset, positions) along tile t, whose zero-padded weights are given. A particle's position is
// the upper end of its interval.
template <class T, class Emit>
PRL_INLINE void for_positions(const Tiling& tiling, Index t, const T* weights, Emit emit) {
  alignas(64) double cumulative[kTile];
  const int size = tiling.size(t);
  const double scale = fixed_point_scale(tiling.tile[t].sum);
  const double total = for_sums(
      size, [&](int i) PRL_BODY { return quantize(load_as<double>(weights + i), scale); },
      [&](int i, Doubles sums) PRL_BODY { store(cumulative + i, sums); });
  const Stretch stretch(total, tiling.tile[t].start, tiling.tile[t + 1].start);
  for (int i = 0; i < size; i += kDoubles) emit(i, stretch(load(cumulative + i)));
}

template <class T, class Emit>
PRL_INLINE void for_positions(const Row<T>& row, Index t, Emit emit) {
  alignas(64) T buffer[kTile];
  for_positions(row, t, row.weights(t, buffer), emit);
}

// Writes the ancestors of a row whose tiles have their `first` set. offspring(t, emit) calls
// emit(offset, cumulative offspring) along tile t. Threads get equal shares of tiles plus slots, so a
// dominant particle costs no more than equal weights.
template <class Offspring>
PRL_INLINE void expand(const Tiling& tiling, Offspring offspring, Index* ancestors, int threads) {
  const Tile* tile = tiling.tile;
  const auto write = [&](Index begin, Index end) {
    for (Index t = 0; begin < end;) {
      while (tile[t + 1].first <= begin) ++t;
      const int slots = int(std::min<Index>(std::min(tile[t + 1].first, end) - begin, 1 << 30));
      alignas(64) std::int32_t ends[kTile + kSearched];
      const double low = begin;
      if (slots == tile[t + 1].first - tile[t].first) {
        offspring(t, [&](int i, Doubles cumulative) PRL_BODY { store_as(ends + i, cumulative - low); });
      } else {
        offspring(t, [&, high = splat(double(slots))](int i, Doubles cumulative)
                         PRL_BODY { store_as(ends + i, min(max(cumulative - low, Doubles{}), high)); });
      }
      write_runs(ends, tiling.size(t), t * kTile, slots, ancestors + begin);
      begin += slots;
    }
  };
  const Index slots = tile[tiling.tiles].first;
  if (threads == 1) return write(0, slots);

  const auto work = [&](Index t) {
    const Index own = tile[t + 1].first - tile[t].first;
    return own ? own + kTile : 0;
  };
  Index total = 0;
  for (Index t = 0; t < tiling.tiles; ++t) total += work(t);
  const int parts = threads_for(total, threads);
  const auto boundary = [&](int part) {
    Index t = 0, remaining = total * part / parts;
    for (; t < tiling.tiles && remaining >= work(t); ++t) remaining -= work(t);
    return tile[t].first + std::max<Index>(remaining - kTile, 0);
  };
  for_parts(parts, [&](int part) { write(boundary(part), boundary(part + 1)); });
}

}  // namespace prl::PRL_ISA
