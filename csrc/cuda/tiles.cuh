// The first two passes over long rows: weigh each tile, then combine the tiles of each row.
#pragma once

#include "cuda/normalize.cuh"
#include "cuda/resample.cuh"

namespace prl::gpu {

using Tile = Team<256, 8>;

// A row's table has an entry for each tile in each plane.
enum Plane : int {
  // What `Particles::weigh` finds.
  kBase,
  kTop,
  kSum,
  kSquares,
  kOldTop,
  kOldSum,
  // Masses, and after them their total. The next plane holds the fixed-point mass before each, and in all.
  kMass,
  kCopies = kMass + 2,
  kRemainders = kCopies + 2,
  kSpacings = kRemainders + 2,
  kPlanes = kSpacings + 2
};

// How rows are cut. The workspace starts with each row's summary and planes.
struct Tiling {
  static constexpr Index kSummary = sizeof(Summary) / sizeof(double);
  Index tiles;    // of particles
  Index windows;  // of the M + 1 spacings
  Index stride;   // between planes

  Tiling(Index count, Index num_samples)
      : tiles(ceil_div(count, Tile::kSize)),
        windows(num_samples / Tile::kSize + 1),
        stride(greater(tiles, windows) + 1) {}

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

  PRL_DEVICE Summary& summary() const { return *reinterpret_cast<Summary*>(table); }
  PRL_DEVICE double* operator[](int plane) const { return table + Tiling::kSummary + plane * tiling.stride; }
};

// The accumulated masses of a plane, laid end to end over [0, span].
class Boundaries {
 public:
  PRL_DEVICE Boundaries(const Place& place, int plane, Index size, double span)
      : before_(place[plane + 1]), size_(size), stretch_(before_[size], 0, span) {}

  PRL_DEVICE double operator()(Index tile) const { return stretch_(before_[tile]); }

  // The last tile that starts at or below `position`.
  PRL_DEVICE Index tile_at(double position) const {
    return partition_point(1, size_, [&](Index tile) { return (*this)(tile) <= position; }) - 1;
  }

 private:
  const double* const before_;
  const Index size_;
  const Stretch stretch_;
};

// Calls body(tile) for the tiles of this thread.
template <class Team, class Body>
PRL_DEVICE void for_tiles(Index size, Body body) {
#pragma unroll 4
  for (Index tile = Team::rank(); tile < size; tile += Team::kThreads) body(tile);
}

// Adds up a plane of masses, and fills the next plane.
template <class Team>
PRL_DEVICE void accumulate(const Place& place, int plane, Index size) {
  double *const masses = place[plane], *const before = place[plane + 1];
  double total = 0;
  for_tiles<Team>(size, [&](Index tile) { total += masses[tile]; });
  total = Team::reduce(total, Add{});
  if (Team::rank() == 0) masses[size] = total, before[0] = 0;
  const double scale = fixed_point_scale(total);
  double carry = 0;
  for (Index chunk = 0; chunk < size; chunk += Team::kSize) {
    const Index first = chunk + Team::first_item();
    double sums[Team::kItems], own = 0, chunk_total;
#pragma unroll
    for (int i = 0; i < Team::kItems; ++i)
      sums[i] = own += first + i < size ? quantize(masses[first + i], scale) : 0;
    const double offset = carry + Team::sum_before(own, chunk_total);
#pragma unroll
    for (int i = 0; i < Team::kItems; ++i) {
      if (first + i < size) before[first + i + 1] = offset + sums[i];
    }
    carry += chunk_total;
  }
}

// The `Plain` case has fewer registers, which lets more loads be in flight.
template <class T, bool Plain>
__global__ void __launch_bounds__(Tile::kBlock)
    weigh_tiles(const __grid_constant__ Job job, const __grid_constant__ Tiling tiling, Index per_row) {
  const Place place(job, tiling, per_row);
  const Index tile = place.block;
  T weights[Tile::kItems];
  const Sums sums = Particles<T, Tile>(job, place.row, tile * Tile::kSize).template weigh<Plain>(weights);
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

  Sums row{};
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
  if (Team::rank() == 0) place.summary() = summarize<T>(job, place.row, row, true);
  if (job.ancestors) accumulate<Team>(place, kMass, tiling.tiles);
  if (job.has_spacings()) accumulate<Team>(place, kSpacings, tiling.windows);
}

}  // namespace prl::gpu
