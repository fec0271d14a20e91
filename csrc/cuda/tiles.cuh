// The first two passes over long rows: weigh each tile, then combine the tiles of each row.
#pragma once

#include "cuda/normalize.cuh"
#include "cuda/probes.cuh"

namespace prl::gpu {

using Tile = Team<128, 16>;

// A row's table has an entry for each tile in each plane.
enum Plane : int {
  // What `Particles::weigh` finds.
  kBase,
  kTop,
  kSum,
  kSquares,
  kOldTop,
  kOldSum,
  // Each tile's share of the weights, of the spacings, and of residual resampling's copies. The plane after
  // each holds the positions at which the tiles start, and at which the last ends.
  kMass,
  kSpacings = kMass + 2,
  kCopies = kSpacings + 2,
  kPlanes = kCopies + 2
};

// How rows are cut. The workspace starts with each row's summary and planes.
struct Tiling {
  static constexpr Index kSummary = sizeof(Summary<double>) / sizeof(double);
  Index tiles;    // of particles
  Index windows;  // of the M + 1 spacings
  Index stride;   // between planes
  Index buckets;  // of a row's guide table, if it has one
  Index span;     // the slots or buckets over which the weights are laid

  Tiling(Index count, Index num_samples, Method method)
      : tiles(ceil_div(count, Tile::kSize)),
        windows(num_samples / Tile::kSize + 1),
        stride(greater(tiles, windows) + 1),
        buckets(method <= kStratified ? 0
                : method == kResidual ? lesser(count, num_samples)
                                      : greater<Index>(count / 4, Tile::kSize / 2)),
        span(buckets && method != kResidual ? buckets : num_samples) {}

  PRL_INLINE Index table_size() const { return kSummary + kPlanes * stride; }
};

// This block's row, its number among the row's `per_row` blocks, and the row's table.
struct Place {
  const Tiling& tiling;
  const Index row, block;
  double* const table;

  PRL_DEVICE Place(const Job& job, const Tiling& tiling, Index per_row)
      : tiling(tiling),
        row(blockIdx.x / unsigned(per_row)),
        block(blockIdx.x % unsigned(per_row)),
        table(job.workspace + row * tiling.table_size()) {}

  PRL_DEVICE Summary<double>& summary() const { return *reinterpret_cast<Summary<double>*>(table); }
  PRL_DEVICE double* operator[](int plane) const { return table + Tiling::kSummary + plane * tiling.stride; }
  PRL_DEVICE Position* starts(Plane plane) const { return reinterpret_cast<Position*>((*this)[plane + 1]); }
};

// Calls body(tile) for the tiles of this thread.
template <class Team, class Body>
PRL_DEVICE void for_tiles(Index size, Body body) {
#pragma unroll 4
  for (Index tile = Team::rank(); tile < size; tile += Team::kThreads) body(tile);
}

// Fills the positions that go with a plane: position(sum) for each sum of the tiles' units(mass).
template <class Team, class Units, class ToPosition>
PRL_DEVICE void accumulate(const Place& place, Plane plane, Index size, Units units, ToPosition position) {
  if (Team::rank() == 0) place.starts(plane)[0] = 0;
  std::uint64_t carry = 0, chunk_total;
  for (Index chunk = 0; chunk < size; chunk += Team::kSize, carry += chunk_total) {
    const Index first = chunk + Team::first_item();
    const auto sums = scan<Team>(
        carry, chunk_total, [&](int i) { return units(first + i < size ? place[plane][first + i] : 0); });
#pragma unroll
    for (int i = 0; i < Team::kItems; ++i) {
      if (first + i < size) place.starts(plane)[first + i + 1] = position(sums.upper[i]);
    }
  }
}

// Lays a plane's masses end to end over the row's span.
template <class Team>
PRL_DEVICE void lay_out_plane(const Place& place, Plane plane, Index size) {
  const auto sum = [&](auto value) {
    decltype(value(0.0)) own = 0;
    for_tiles<Team>(size, [&](Index tile) { own += value(place[plane][tile]); });
    return Team::reduce(own, Add{});
  };
  const double scale = quantum_scale(float(sum([](double mass) { return mass; })));
  const auto units = [&](double mass) { return std::uint64_t(mass * scale); };
  accumulate<Team>(place, plane, size, units, FixedStretch(sum(units), to_position(place.tiling.span)));
}

// The `Plain` case has fewer registers, which lets more loads be in flight.
template <class T, bool Plain>
__global__ void __launch_bounds__(Tile::kBlock)
    weigh_tiles(const __grid_constant__ Job job, const __grid_constant__ Tiling tiling, Index per_row) {
  const Place place(job, tiling, per_row);
  const Index tile = place.block;
  T weights[Tile::kItems];
  const Sums<T> sums =
      Particles<T, Tile, false>(job, place.row, tile * Tile::kSize).template weigh<Plain>(weights);
  if (Tile::rank() == 0) {
    place[kBase][tile] = sums.base, place[kTop][tile] = sums.top;
    place[kSum][tile] = sums.total, place[kSquares][tile] = sums.squares;
    place[kOldTop][tile] = sums.old_top, place[kOldSum][tile] = sums.old_total;
  }
  if (Plain || !job.has_spacings()) return;
  float gaps[Tile::kItems];
  Uniforms(job, place.row).spacings<Tile>(tile * Tile::kSize, gaps);
  const float sum = Tile::sum(gaps);
  if (Tile::rank() == 0) place[kSpacings][tile] = sum;
}

template <class T, class Team>
__global__ void __launch_bounds__(Team::kBlock, 1)
    combine_tiles(const __grid_constant__ Job job, const __grid_constant__ Tiling tiling) {
  const Place place(job, tiling, 1);
  const double* __restrict__ base = place[kBase], * __restrict__ top = place[kTop];
  const double* __restrict__ sum = place[kSum], * __restrict__ squares = place[kSquares];
  const double* __restrict__ old_top = place[kOldTop], * __restrict__ old_sum = place[kOldSum];
  double* const mass = place[kMass];
  const auto highest = [&](const double* masses, auto level) {
    double result = -INFINITY;
    for_tiles<Team>(tiling.tiles, [&](Index t) {
      const double value = level(t);
      result = masses[t] > 0 ? fmax(result, value) : result;
    });
    return zero_if_dead(Team::reduce(result, Max{}));
  };
  const auto factor = [](double tile_sum, double level) { return exp(tile_sum > 0 ? level : 0); };

  Sums<double> row{};
  row.base = highest(sum, [&](Index t) { return base[t]; });
  if (job.increments.data) {
    row.top = highest(sum, [&](Index t) { return (base[t] - row.base) + top[t]; });
    row.old_top = highest(old_sum, [&](Index t) { return old_top[t]; });
    for_tiles<Team>(tiling.tiles, [&](Index t) {
      row.old_total += old_sum[t] * factor(old_sum[t], old_top[t] - row.old_top);
    });
    row.old_total = Team::reduce(row.old_total, Add{});
  }
  Moments<double> moments{0, 0};
  for_tiles<Team>(tiling.tiles, [&](Index t) {
    const double scale = factor(sum[t], ((base[t] - row.base) + top[t]) - row.top);
    moments = moments + Moments<double>{mass[t] = sum[t] * scale, squares[t] * scale * scale};
  });
  moments = Team::reduce(moments, Add{});  // its barrier also shows the masses to all threads
  row.total = moments.sum, row.squares = moments.squares;
  if (Team::rank() == 0) {
    place.summary().resampled = false;  // if an assert ends this kernel, the next reads no positions
    place.summary() = summarize<T>(job, place.row, row, true);
  }
  if (job.ancestors) lay_out_plane<Team>(place, kMass, tiling.tiles);
  if (job.has_spacings()) lay_out_plane<Team>(place, kSpacings, tiling.windows);
}

}  // namespace prl::gpu
