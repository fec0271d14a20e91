// The last passes over long rows: recompute each tile, and write the ancestors of the probes within it.
//
// A tile's own block stops at the second multiple of `kShare` slots that it reaches, and each multiple has a
// block that carries on from there. So no block has much to do, however the weight is spread.
//
// The methods without strata expand the integers into a guide table, which names the particle at each, and
// keep the fractional part of each particle's position. A probe searches those between its two integers.
#include "cuda/index.h"
#include "cuda/runs.cuh"
#include "cuda/tiles.cuh"

namespace prl::gpu {
namespace {

constexpr Index kShare = 4 * Tile::kSize;

// A little more than a tile, so that one window usually holds its offspring. An odd number of slots for
// each thread keeps them in different banks.
using SlotWindow = Window<Tile, Tile::kItems + 3>;
using BucketWindow = Window<Tile, Tile::kItems / 4 + 1>;

// The rest of the workspace.
struct Guide {
  Slot* particles;  // [rows, buckets]
  Slot* fractions;  // [rows, K]
};

template <class T, bool Ordered>
PRL_DEVICE auto centred_tile(const Job& job, const Place& place, Index tile) {
  Particles<T, Tile, Ordered> particles(job, place.row, tile * Tile::kSize);
  const Index own = lesser(tile, place.tiling.tiles - 1);  // past the last tile there are only slots
  particles.centre(T(place[kBase][own]), T(place[kTop][own]));
  return particles;
}

// Writes a tile of all the results but the ancestors of a resampled row.
template <class T>
PRL_DEVICE void write_tile(const Job& job, const Place& place, Index tile) {
  const Summary<double>& summary = place.summary();
  if (job.normalized) {
    const Index own = lesser(tile, place.tiling.tiles - 1);
    const double level = ((place[kBase][own] - summary.base) + place[kTop][own]) - summary.top;
    centred_tile<T, false>(job, place, tile)
        .write(T(level - summary.log_total), summary.resampled, T(summary.fill));
  }
  if (!job.ancestors) return;
  const Index first = tile * Tile::kSize, end = lesser(first + Tile::kSize, job.num_samples);
  if (!job.seeds) Uniforms(job, place.row).check<Tile>(first);
  if (summary.resampled) return;
  for (Index slot = first + Tile::rank(); slot < end; slot += Tile::kThreads) {
    job.ancestors[place.row * job.num_samples + slot] = identity_ancestor(slot, job.count);
  }
}

template <class T>
PRL_DEVICE auto lay_out_tile(const Job& job, const Place& place, Index tile) {
  T weights[Tile::kItems];
  centred_tile<T, true>(job, place, tile).exponentiate(weights);
  const Position* const start = place.starts(kMass) + tile;
  return lay_out<Tile>(weights, float(place[kSum][tile]), start[0], start[1]);
}

// Names in the slots [begin, stop) of `target` the particles of a tile, which have these runs.
template <class Window, class Target>
PRL_DEVICE void fill_runs(Target* target, const Intervals<Slot, Tile::kItems>& runs, Index begin, Index stop,
                          Index tile) {
  __shared__ Window window;
  const Slot first_particle = Slot(tile * Tile::kSize);
  for (Index first = begin; first < stop; first += Window::kSize) {
    window.fill(runs, Slot(first));
    const int size = int(stop - first) - Tile::rank();
    Target* const own = target + first + Tile::rank();
#pragma unroll
    for (int j = 0; j < Window::kSize; j += Tile::kThreads) {
      if (j < size) own[j] = first_particle + Slot(window.particles[j + Tile::rank()]);
    }
    Tile::sync();
  }
}

// The first `owners` of a row's blocks each have a tile, and the others have the shares from the third on.
// `kMultinomial` stands for its sorted form too.
template <class T, Method Kind>
__global__ void __launch_bounds__(Tile::kBlock)
    expand_tiles(const __grid_constant__ Job job, const __grid_constant__ Tiling tiling, Guide guide,
                 Index owners, Index per_row) {
  const Place place(job, tiling, per_row);
  const bool is_owner = place.block < owners;
  if (is_owner) write_tile<T>(job, place, place.block);
  if (!job.ancestors || !place.summary().resampled || (is_owner && place.block >= tiling.tiles)) return;

  const Uniforms uniforms(job, place.row);
  const auto offspring = [&](Position position) { return uniforms.offspring<Kind == kStratified>(position); };
  const Position* const starts = place.starts(Kind == kResidual ? kCopies : kMass);
  const Index share = place.block - owners + 2;
  const auto passed = [&](Index tile) { return starts[tile] <= to_position(share * kShare); };
  const Index tile = is_owner ? place.block : partition_point<Index>(1, tiling.tiles, passed) - 1;
  const Slot first = offspring(starts[tile]), last = offspring(starts[tile + 1]);
  const Index own_shares = first / kShare + 2, begin = is_owner ? first : share * kShare;
  const Index stop = lesser<Index>((is_owner ? own_shares : share + 1) * kShare, last);
  const bool keeps_fractions = is_owner && Kind >= kMultinomial;
  if (!keeps_fractions && (begin >= stop || (!is_owner && share < own_shares))) return;

  auto positions = lay_out_tile<T>(job, place, tile);
  Index* const ancestors = job.ancestors + place.row * job.num_samples;
  Slot* const guides = guide.particles + place.row * tiling.buckets;
  if constexpr (Kind == kResidual) {
    Slot copies;
    fill_runs<SlotWindow>(ancestors, take_copies<Tile>(positions, first, copies), begin, stop, tile);
    if (!is_owner) return;
    const Position* const ends =
        place.starts(kMass) + tile;  // remainders are under a slot, and need no sharing
    fill_runs<SlotWindow>(guides, positions.map(offspring), offspring(ends[0] - to_position(first)),
                          offspring(ends[1] - to_position(last)), tile);
  } else if constexpr (Kind == kMultinomial) {
    fill_runs<BucketWindow>(guides, positions.map(offspring), begin, stop, tile);
  } else {
    fill_runs<SlotWindow>(ancestors, positions.map(offspring), begin, stop, tile);
  }
  if (!keeps_fractions) return;
  // A particle between two guides lies in (b, b + 1], so the low half of its position less one is enough.
  store(positions.map([](Position position) { return Slot(position) - 1; }).upper, guide.fractions, place.row,
        job.count, tile * Tile::kSize + Tile::first_item());
}

// Adds up the whole parts of the lengths of each tile's intervals.
template <class T>
__global__ void __launch_bounds__(Tile::kBlock)
    count_copies(const __grid_constant__ Job job, const __grid_constant__ Tiling tiling) {
  const Place place(job, tiling, tiling.tiles);
  if (!place.summary().resampled) return;
  auto positions = lay_out_tile<T>(job, place, place.block);
  Slot copies;
  take_copies<Tile>(positions, 0, copies);
  if (Tile::rank() == 0) place[kCopies][place.block] = copies;
}

template <class Team>
__global__ void __launch_bounds__(Team::kBlock)
    accumulate_copies(const __grid_constant__ Job job, const __grid_constant__ Tiling tiling) {
  const Place place(job, tiling, 1);
  if (!place.summary().resampled) return;
  const auto units = [](double copies) { return to_position(Slot(copies)); };
  accumulate<Team>(place, kCopies, tiling.tiles, units, [](Position position) { return position; });
}

using Draws = Team<256, Tile::kSize / 256>;

// Fills a window of slots. Residual resampling uses a bucket for each slot that its copies leave.
template <bool Spacings>
__global__ void __launch_bounds__(Draws::kBlock)
    draw_guided(const __grid_constant__ Job job, const __grid_constant__ Tiling tiling, Guide guide) {
  const Place place(job, tiling, ceil_div(job.num_samples, Draws::kSize));
  if (!place.summary().resampled) return;
  const Slot certain = job.method == kResidual ? whole_slots(place.starts(kCopies)[tiling.tiles]) : 0;
  const Slot buckets = Slot(tiling.span) - certain;
  const Slot* const guides = guide.particles + place.row * tiling.buckets;
  const Slot* const fractions = guide.fractions + place.row * job.count;
  const auto search = [&](Position probe) {
    const Slot bucket = whole_slots(probe), *const near = guides + bucket;
    return partition_point<Slot>(near[0], bucket + 1 < buckets ? near[1] : Slot(job.count - 1),
                                 [&](Slot particle) { return fractions[particle] < Slot(probe); });
  };

  const Uniforms uniforms(job, place.row);
  const Index first = place.block * Draws::kSize;
  if constexpr (Spacings) {
    float gaps[Draws::kItems];
    uniforms.spacings<Draws>(first, gaps);
    const Position* const start = place.starts(kSpacings) + place.block;
    const auto probes = lay_out<Draws>(gaps, float(place[kSpacings][place.block]), start[0], start[1]);
    Index found[Draws::kItems];
#pragma unroll
    for (int i = 0; i < Draws::kItems; ++i)
      found[i] = search(lesser(probes.upper[i], to_position(buckets) - 1));
    store(found, job.ancestors, place.row, job.num_samples, first + Draws::first_item());
  } else {
    const int begin = int(greater<Index>(lesser<Index>(certain - first, Draws::kSize), 0));
    const int end = int(lesser<Index>(job.num_samples - first, Draws::kSize));
    Index* const ancestors = job.ancestors + place.row * job.num_samples + first;
    for (int j = begin + Draws::rank(); j < end; j += Draws::kThreads)
      ancestors[j] = search(__umul64hi(uniforms(first + j), to_position(buckets)));
  }
}

// In 4-byte words, and a multiple of 4, so that the fractions after the tables are aligned.
Index size_of_tables(Index rows, const Tiling& tiling) { return ceil_div(rows * tiling.table_size(), 2) * 4; }

template <class T, class Combiner>
void launch_passes(const Job& job, const Tiling& tiling, Stream stream) {
  const auto run = [&](auto kernel, Index per_row, int threads, const auto&... more) {
    launch(kernel, job.rows * per_row, 1, threads, stream, job, tiling, more...);
  };
  const Index weighed = job.has_spacings() ? greater(tiling.tiles, tiling.windows) : tiling.tiles;
  const bool is_plain = !job.increments.data && !job.has_spacings();
  run(is_plain ? weigh_tiles<T, true> : weigh_tiles<T, false>, weighed, Tile::kBlock, weighed);
  run(combine_tiles<T, Combiner>, 1, Combiner::kBlock);
  if (job.num_samples == 0) return;
  if (job.method == kResidual) {
    run(count_copies<T>, tiling.tiles, Tile::kBlock);
    run(accumulate_copies<Combiner>, 1, Combiner::kBlock);
  }
  Guide guide{};
  if (tiling.buckets) {
    guide.fractions = reinterpret_cast<Slot*>(job.workspace) + size_of_tables(job.rows, tiling);
    guide.particles = guide.fractions + job.rows * job.count;
  }
  const Index owners = ceil_div(greater(job.count, job.num_samples), Tile::kSize);
  const Index per_row = owners + (job.ancestors ? greater<Index>(ceil_div(tiling.span, kShare) - 2, 0) : 0);
  run(job.method == kSystematic   ? expand_tiles<T, kSystematic>
      : job.method == kStratified ? expand_tiles<T, kStratified>
      : job.method == kResidual   ? expand_tiles<T, kResidual>
                                  : expand_tiles<T, kMultinomial>,
      per_row, Tile::kBlock, guide, owners, per_row);
  if (!tiling.buckets) return;
  run(job.has_spacings() ? draw_guided<true> : draw_guided<false>, ceil_div(job.num_samples, Draws::kSize),
      Draws::kBlock, guide);
}

template <class Combiner>
void launch_precision(const Job& job, const Tiling& tiling, Stream stream) {
  (job.is_wide() ? launch_passes<double, Combiner> : launch_passes<float, Combiner>)(job, tiling, stream);
}

}  // namespace

Index workspace_size(Index rows, Index count, Index num_samples, Method method) {
  const Tiling tiling(count, num_samples, method);
  return size_of_tables(rows, tiling) + (tiling.buckets ? rows * (count + tiling.buckets) : 0);
}

void step_tiles(const Job& job, Stream stream) {
  const Tiling tiling(job.count, job.num_samples, job.method);
  if (tiling.stride <= 512) {
    launch_precision<Team<128, 4>>(job, tiling, stream);
  } else {
    launch_precision<Team<512, 8>>(job, tiling, stream);
  }
}

}  // namespace prl::gpu
