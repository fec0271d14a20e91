// One row of log-weights, weighed in tiles that fit the first-level cache. Tiles have a fixed size and are
// combined in order, so no result depends on the number of threads.
#pragma once

#include <cmath>

#include "common/normalize.h"
#include "cpu/math.h"
#include "cpu/memory.h"
#include "cpu/threads.h"

namespace prl::PRL_ISA {

constexpr int kTile = 2048;

struct Tile {
  double base;        // what was already subtracted from the tile's values
  double top;         // the largest value, or 0 if all are -inf
  double sum;         // of exp(value - top); 0 if the tile has no mass, NaN if it is bad
  double squares;     // of the same
  double offset;      // base + top, less the largest such in the row
  double cumulative;  // the mass of the earlier tiles
  double start;       // where resampling has stretched `cumulative` to
  Index first;        // the number of offspring of the earlier tiles
};

// `count` elements in tiles. One more tile, with no elements, holds the totals.
class Tiling {
 public:
  explicit Tiling(Index count) : count(count), tiles(ceil_div(count, kTile)) {
    tile = tiles > 1 ? scratch_.reserve(tiles + 1) : single_;
  }
  Tiling(const Tiling&) = delete;

  int size(Index t) const { return int(std::min<Index>(kTile, count - t * kTile)); }

  // Calls body(t) for each tile; an element takes about `cycles`.
  template <class Body>
  PRL_INLINE void for_tiles(double cycles, int threads, const Body& body) const {
    for_ranges(tiles, Index(cycles * kTile), threads, [&](Index begin, Index end) {
      for (Index t = begin; t < end; ++t) body(t);
    });
  }

  // Sets `cumulative` from mass(tile).
  template <class Mass>
  PRL_INLINE void accumulate(Mass mass) {
    tile[0].cumulative = 0;
    for (Index t = 0; t < tiles; ++t) tile[t + 1].cumulative = tile[t].cumulative + mass(tile[t]);
  }

  double total() const { return tile[tiles].cumulative; }

  const Index count, tiles;
  Tile* tile;

 private:
  Tile single_[2];
  Scratch<Tile> scratch_;
};

// The largest of value(offset, lanes) over an array, ignoring NaN; 0 if all are -inf.
template <class T, class Value>
PRL_INLINE Vector<T> find_top(int size, Value value) {
  Vector<T> even = splat(-kInfinity<T>), odd = even;
  for_vectors<T>(
      size, [&](Index i, auto lanes) PRL_BODY { even = std::exchange(odd, max(value(i, lanes), even)); });
  const Vector<T> top = reduce(max(even, odd), kMax);
  return top == -kInfinity<T> ? Vector<T>{} : top;
}

template <class T>
class Row : public Tiling {
 public:
  using Tiling::Tiling;

  void weigh(const T* log_weights, int threads) {
    values_ = log_weights;
    for_tiles(0.5, threads, [&](Index t) { weigh_tile(t, 0); });
    combine();
  }

  // Weighs `old`'s log-weights plus their increments. The sums, less their tile's base, stay in `sums`.
  void reweigh(Row& old, const T* log_weights, const T* increments, T* sums, int threads) {
    old.values_ = log_weights;
    values_ = sums;
    for_tiles(1.5, threads, [&](Index t) {
      old.weigh_tile(t, 0);
      const T *a = log_weights + t * kTile, *b = increments + t * kTile;
      T* out = sums + t * kTile;
      const Vector<T> base = find_top<T>(size(t), [&](Index i, auto lanes) PRL_BODY {
        return add_increment(load(a + i, lanes, -kInfinity<T>), load(b + i, lanes));
      });
      for_vectors<T>(size(t), [&](Index i, auto lanes) PRL_BODY {
        store(out + i, add_increment_centred(load(a + i, lanes), load(b + i, lanes), base), lanes);
      });
      weigh_tile(t, base[0]);
    });
    old.combine();
    combine();
  }

  // Adds increments to tile t of the log-weights that were last weighed, in place and less a constant. With
  // `equal`, those count as 0. Both arrays have room for whole vectors. Call `finish` after the last tile.
  PRL_INLINE void add_to_tile(Index t, T* log_weights, const T* increments, bool equal) {
    T* const out = log_weights + t * kTile;
    const int n = size(t);
    const Vector<T> shift = splat(equal ? T(0) : T(tile[t].offset - tile[t].top));
    const auto old = [=](Index i) PRL_BODY { return equal ? Vector<T>{} : load(out + i) + shift; };
    const auto masked = [](Vector<T> values, auto lanes) PRL_BODY {
      return iota<T>() < T(lane_count<T>(lanes)) ? values : splat(-kInfinity<T>);
    };
    const Vector<T> base = find_top<T>(n, [=](Index i, auto lanes) PRL_BODY {
      return masked(add_increment(old(i), load(increments + i)), lanes);
    });
    const auto centred = [=](Index i, auto lanes) PRL_BODY {
      const Vector<T> values = masked(add_increment_centred(old(i), load(increments + i), base), lanes);
      store(out + i, values);
      return values;
    };
    // The largest of them is the rounding error of `base`, so that it is seldom worth a pass to find it.
    if (std::abs(base[0]) < 1024) return sum_tile(t, base[0], Vector<T>{}, centred);
    sum_tile(t, base[0], find_top<T>(n, centred), [=](Index i, auto) PRL_BODY { return load(out + i); });
  }

  PRL_INLINE void finish(const T* log_weights) {
    values_ = log_weights;
    combine();
  }

  bool is_good() const { return total() > 0; }
  double ess() const { return effective_sample_size(total(), squares_, count); }
  double log_total() const { return sizeof(T) == 4 ? std::log(float(total())) : std::log(total()); }

  // The log-sum is base + top + log_total().
  double base = 0, top = 0;

  // exp(value - the tile's top), padded with zeros to a whole vector; in `buffer` unless it is at hand.
  PRL_INLINE const T* weights(Index t, T* buffer) const {
    if (tiles == 1) return weights_;
    const T* values = values_ + t * kTile;
    const T tile_top = tile[t].top;
    for_vectors<T>(size(t), [&](Index i, auto lanes) PRL_BODY {
      store(buffer + i, exp(load(values + i, lanes, -kInfinity<T>) - tile_top, kNegligible<T>));
    });
    return buffer;
  }

  // Calls emit(index in the row, lanes, normalised log-weights) along the row.
  template <class Emit>
  PRL_INLINE void for_normalized(double log_total, int threads, Emit emit) const {
    for_tiles(0.25, threads, [&](Index t) {
      const Index begin = t * kTile;
      const T* values = values_ + begin;
      const Vector<T> tile_top = splat(T(tile[t].top)), shift = splat(T(tile[t].offset - log_total));
      for_vectors<T>(size(t), [&](Index i, auto lanes) PRL_BODY {
        emit(begin + i, lanes, normalized_log_weight(load(values + i, lanes), tile_top, shift));
      });
    });
  }

 private:
  PRL_INLINE void weigh_tile(Index t, double tile_base) {
    const T* values = values_ + t * kTile;
    const auto value = [=](Index i, auto lanes) PRL_BODY { return load(values + i, lanes, -kInfinity<T>); };
    sum_tile(t, tile_base, find_top<T>(size(t), value), [=](Index i, auto lanes) PRL_BODY {
      __builtin_prefetch(values + i + kTile);  // memory would otherwise idle during this pass
      return value(i, lanes);
    });
  }

  template <class Value>
  PRL_INLINE void sum_tile(Index t, double tile_base, Vector<T> tile_top, Value value) {
    constexpr int kBlock =
        16 * kLanes<T>;  // sums on two levels stay well within the 2^-18 of the count bound
    const int n = size(t);
    const bool keep = tiles == 1;
    Vector<T> sum{}, squares{};
    for (int begin = 0; begin < n; begin += kBlock) {
      Vector<T> block_sum{}, block_squares{};
      for_vectors<T>(std::min(kBlock, n - begin), [&](Index i, auto lanes) PRL_BODY {
        const Vector<T> weight = exp(value(begin + i, lanes) - tile_top, kNegligible<T>);
        if (keep) store(weights_ + begin + i, weight);
        block_sum += weight;
        block_squares += weight * weight;
      });
      sum += block_sum;
      squares += block_squares;
    }
    tile[t].base = tile_base;
    tile[t].top = tile_top[0];
    tile[t].sum = sum_lanes(sum);
    tile[t].squares = sum_lanes(squares);
  }

  PRL_INLINE void combine() {
    if (tiles > 1) return combine_many();
    base = tile[0].base, top = tile[0].top, squares_ = tile[0].squares;
    tile[0].offset = tile[0].cumulative = 0;
    tile[1].cumulative = tile[0].sum;
  }

  void combine_many() {
    const auto largest = [&](auto value) {
      double result = -INFINITY;
      for (Index t = 0; t < tiles; ++t) result = tile[t].sum > 0 ? std::max(result, value(tile[t])) : result;
      return result == -INFINITY ? 0 : result;
    };
    base = largest([](const Tile& each) { return each.base; });
    top = largest([&](const Tile& each) { return (each.base - base) + each.top; });
    squares_ = 0;
    accumulate([&](Tile& each) {
      each.offset = each.sum > 0 ? ((each.base - base) + each.top) - top : 0;
      const double factor = std::exp(each.offset);
      squares_ += each.squares * factor * factor;
      return each.sum * factor;
    });
  }

  const T* values_ = nullptr;
  double squares_ = 0;
  alignas(64) T weights_[kTile];
};

// Calls use(row, r) on each of the rows [begin, end), weighed. Small ones are weighed a few at a time, so
// that the processor overlaps their chains of reductions.
template <class T, class Use>
PRL_INLINE void for_weighed(const T* log_weights, Index count, Index begin, Index end, int threads, Use use) {
  Row<T> rows[] = {Row<T>(count), Row<T>(count), Row<T>(count), Row<T>(count)};
  for (const Index batch = count <= kTile / 4 ? std::size(rows) : 1; begin < end; begin += batch) {
    const Index size = std::min(batch, end - begin);
#pragma GCC unroll 1
    for (Index i = 0; i < size; ++i) rows[i].weigh(log_weights + (begin + i) * count, threads);
#pragma GCC unroll 1
    for (Index i = 0; i < size; ++i) use(rows[i], begin + i);
  }
}

}  // namespace prl::PRL_ISA
