// The last passes over long rows: recompute each tile, and write the ancestors of the probes within it.
//
// Each tile has a block that fills its slots up to the next multiple of `kShare`, and each such multiple has
// a block that carries on with whichever tile it falls in. So no block has much to do, however the weight is
// spread. Independent draws store the CDF, and expand the integers into a guide table for their search.
#include "cuda/tiles.cuh"

namespace prl::gpu {
namespace {

constexpr Index kShare = 8 * Tile::kSize;
constexpr int kDrawThreads = 256;

// One expansion of a plane of masses into `target` [rows, length].
struct Pass {
  Plane plane;
  Index* target;
  Index length;
  double* cdf;    // if the positions are to be kept
  Index owners;   // the blocks of a row that have a tile of particles or slots
  Index per_row;  // those, and one for each further share
};

template <class T>
PRL_DEVICE Particles<T, Tile> centred_tile(const Job& job, const Place& place, Index tile) {
  Particles<T, Tile> particles(job, place.row, tile * Tile::kSize);
  const Index own = lesser(tile, place.tiling.tiles - 1);  // past the last tile there are only slots
  particles.centre(T(place[kBase][own]), T(place[kTop][own]));
  return particles;
}

// Writes a tile of all the results but the ancestors of a resampled row.
template <class T>
PRL_DEVICE void write_tile(const Job& job, const Place& place, Index tile) {
  const Summary summary = place.summary();
  if (job.normalized) {
    const Index own = lesser(tile, place.tiling.tiles - 1);
    const double level = ((place[kBase][own] - summary.base) + place[kTop][own]) - summary.top;
    centred_tile<T>(job, place, tile).write(T(level - summary.log_total), summary);
  }
  if (!job.ancestors) return;
  const Index first = tile * Tile::kSize, end = lesser(first + Tile::kSize, job.num_samples);
  if (!job.seeds) Uniforms(job, place.row).check<Tile>(first);
  if (summary.resampled) return;
  for (Index slot = first + Tile::rank(); slot < end; slot += Tile::kThreads) {
    job.ancestors[place.row * job.num_samples + slot] = identity_ancestor(slot, job.count);
  }
}

// Like `lay_out`, for the weights of a tile.
template <class T>
PRL_DEVICE double lay_out_tile(const Job& job, const Place& place, Index tile, double start, double end,
                               double (&positions)[Tile::kItems]) {
  T weights[Tile::kItems];
  centred_tile<T>(job, place, tile).exponentiate(weights);
  return lay_out<Tile>(weights, place[kSum][tile], start, end, positions);
}

template <class T>
PRL_DEVICE void split_tile(const Job& job, const Place& place, Index tile, double (&copies)[Tile::kItems],
                           double (&remainders)[Tile::kItems]) {
  const Boundaries boundaries(place, kMass, place.tiling.tiles, double(job.num_samples));
  double positions[Tile::kItems];
  const double lower = lay_out_tile<T>(job, place, tile, boundaries(tile), boundaries(tile + 1), positions);
  split(lower, positions, copies, remainders);
}

// Starts from the block's own tile if `slot` is 0, and otherwise from `slot`.
template <class T, bool Residual>
PRL_DEVICE void expand_strata(const Job& job, const Place& place, const Pass& pass, Index slot) {
  __shared__ Keys<int, Tile> ends;
  const Index tiles = place.tiling.tiles;
  const double span = pass.plane == kCopies ? place[kCopies][tiles] : double(pass.length);
  const Boundaries boundaries(place, pass.plane, tiles, span);
  const Uniforms uniforms(job, place.row);
  const Index tile = slot ? boundaries.tile_at(double(slot)) : place.block;
  const double start = boundaries(tile), end = boundaries(tile + 1);
  const Index first = Index(uniforms.offspring(start));
  if (slot && first >= slot) return;  // the tile's own block starts here
  const Index begin = slot ? slot : first;
  const int size = int(lesser(Index(uniforms.offspring(end)), (begin / kShare + 1) * kShare) - begin);
  const bool keeps_cdf = pass.cdf && !slot;
  if (size <= 0 && !keeps_cdf) return;

  double positions[Tile::kItems];
  if constexpr (Residual) {
    double parts[Tile::kItems], remainders[Tile::kItems];
    split_tile<T>(job, place, tile, parts, remainders);
#pragma unroll
    for (int i = 0; i < Tile::kItems; ++i) parts[i] = pass.plane == kCopies ? parts[i] : remainders[i];
    lay_out<Tile>(parts, place[pass.plane][tile], start, end, positions);
  } else {
    lay_out_tile<T>(job, place, tile, start, end, positions);
  }
  if (keeps_cdf) store(positions, pass.cdf, place.row, job.count, tile * Tile::kSize + Tile::first_item());
  ends.share([&, offset = double(begin)](int i) {
    return lesser(greater(uniforms.offspring(positions[i]) - offset, 0.0), double(kShare));
  });
  Index* const target = pass.target + (place.row * pass.length + begin);
#pragma unroll 4
  for (int j = Tile::rank(); j < size; j += Tile::kThreads) target[j] = tile * Tile::kSize + ends.search(j);
}

// Slots come in windows of a tile's size. `slot` is as in `expand_strata`.
template <class T>
PRL_DEVICE void expand_sorted(const Job& job, const Place& place, Index slot) {
  __shared__ Keys<double, Tile> keys;
  __shared__ std::int16_t found[Tile::kSize];
  const Uniforms uniforms(job, place.row);
  // A bound between the sorted uniforms of a window and those before it.
  const auto bound = [&](Index window) {
    return job.seeds ? Boundaries(place, kSpacings, place.tiling.windows, 1)(window)
                     : uniforms(window * Tile::kSize);
  };
  const Boundaries boundaries(place, kMass, place.tiling.tiles, 1);
  const Index windows = ceil_div(job.num_samples, Tile::kSize);
  Index window = slot / Tile::kSize;
  const Index tile = slot ? boundaries.tile_at(below_one(bound(window))) : place.block;
  const double start = boundaries(tile), end = boundaries(tile + 1);
  if (start == end) return;
  if (!slot) window = partition_point(1, windows, [&](Index w) { return below_one(bound(w)) < start; }) - 1;

  double values[Tile::kItems];
  lay_out_tile<T>(job, place, tile, start, end, values);
  keys.share([&](int i) { return values[i]; });
  constexpr Index kWindows = kShare / Tile::kSize;
  const Index stop = lesser((window / kWindows + 1) * kWindows, windows);
  for (; window < stop && below_one(bound(window)) < end; ++window) {
    const Index first = window * Tile::kSize;
    sorted_probes<Tile>(job, uniforms, first, bound(window), bound(window + 1), values);
#pragma unroll
    for (int i = 0; i < Tile::kItems; ++i) {
      const int index = keys.search(values[i]);
      found[Tile::first_item() + i] = values[i] >= start && values[i] < end ? index : -1;
    }
    Tile::sync();
    for (int j = Tile::rank(); j < Tile::kSize && first + j < job.num_samples; j += Tile::kThreads) {
      if (found[j] >= 0)
        job.ancestors[place.row * job.num_samples + first + j] = tile * Tile::kSize + found[j];
    }
    Tile::sync();
  }
}

// `Kind` stands for the methods that share its code: all but `kMultinomialSorted` and `kResidual` do.
template <class T, Method Kind>
__global__ void __launch_bounds__(Tile::kBlock)
    expand_tiles(const __grid_constant__ Job job, const __grid_constant__ Tiling tiling,
                 const __grid_constant__ Pass pass) {
  const Place place(job, tiling, pass.per_row);
  const bool is_owner = place.block < pass.owners;
  if (is_owner && pass.plane != kRemainders) write_tile<T>(job, place, place.block);
  if (!pass.target || !place.summary().resampled || (is_owner && place.block >= tiling.tiles)) return;
  const Index slot = is_owner ? 0 : (place.block - pass.owners + 1) * kShare;
  if constexpr (Kind == kMultinomialSorted) {
    expand_sorted<T>(job, place, slot);
  } else {
    expand_strata<T, Kind == kResidual>(job, place, pass, slot);
  }
}

template <class T>
__global__ void __launch_bounds__(Tile::kBlock)
    split_tiles(const __grid_constant__ Job job, const __grid_constant__ Tiling tiling) {
  const Place place(job, tiling, tiling.tiles);
  if (!place.summary().resampled) return;
  double copies[Tile::kItems], remainders[Tile::kItems];
  split_tile<T>(job, place, place.block, copies, remainders);
  const double whole = Tile::sum(copies), rest = Tile::sum(remainders);
  if (Tile::rank() == 0) place[kCopies][place.block] = whole, place[kRemainders][place.block] = rest;
}

template <class Team>
__global__ void __launch_bounds__(Team::kBlock)
    accumulate_parts(const __grid_constant__ Job job, const __grid_constant__ Tiling tiling) {
  const Place place(job, tiling, 2);
  if (place.summary().resampled) accumulate<Team>(place, place.block ? kRemainders : kCopies, tiling.tiles);
}

// Searches the CDF between the ancestors of the integers around each probe.
__global__ void __launch_bounds__(kDrawThreads)
    draw_independently(const __grid_constant__ Job job, const __grid_constant__ Tiling tiling,
                       const __grid_constant__ Pass guide) {
  const Place place(job, tiling, ceil_div(job.num_samples, kDrawThreads));
  const Index slot = place.block * kDrawThreads + threadIdx.x;
  if (!place.summary().resampled || slot >= job.num_samples) return;
  if (job.method == kResidual && slot < place[kCopies][tiling.tiles]) return;
  const double probe = Uniforms(job, place.row)(slot) * guide.length;
  const Index bucket = Index(probe), *const near = guide.target + (place.row * guide.length + bucket);
  const double* const cdf = guide.cdf + place.row * job.count;
  job.ancestors[place.row * job.num_samples + slot] = partition_point(
      near[0], bucket + 1 < guide.length ? near[1] : job.count - 1, [&](Index k) { return cdf[k] <= probe; });
}

bool draws_independently(Method method) { return method == kMultinomial || method == kResidual; }

// A power of two, so that a uniform times it is exact.
Index count_buckets(Index count, Index num_samples) {
  Index buckets = 1;
  while (buckets < lesser(count / 4, num_samples)) buckets *= 2;
  return buckets;
}

// Even, so that the CDF after the tables is aligned.
Index size_of_tables(Index rows, const Tiling& tiling) { return ceil_div(rows * tiling.table_size(), 2) * 2; }

template <class T, class Combiner>
void launch_passes(const Job& job, const Tiling& tiling, Stream stream) {
  const auto run = [&](auto kernel, Index per_row, int threads, const auto&... more) {
    launch(kernel, job.rows * per_row, 1, threads, stream, job, tiling, more...);
  };
  const auto expand = [&](Plane plane, Index* target, Index length, double* cdf) {
    const Index owners = ceil_div(greater(job.count, job.num_samples), Tile::kSize);
    const Pass pass{plane, target, length, cdf, owners, owners + (target ? (length - 1) / kShare : 0)};
    run(job.method == kMultinomialSorted ? expand_tiles<T, kMultinomialSorted>
        : job.method == kResidual        ? expand_tiles<T, kResidual>
                                         : expand_tiles<T, kSystematic>,
        pass.per_row, Tile::kBlock, pass);
    return pass;
  };

  const Index weighed = job.has_spacings() ? greater(tiling.tiles, tiling.windows) : tiling.tiles;
  const bool is_plain = !job.increments.data && !job.has_spacings();
  run(is_plain ? weigh_tiles<T, true> : weigh_tiles<T, false>, weighed, Tile::kBlock, weighed);
  run(combine_tiles<T, Combiner>, 1, Combiner::kBlock);
  if (job.num_samples == 0) return;
  if (job.method == kResidual) {
    run(split_tiles<T>, tiling.tiles, Tile::kBlock);
    run(accumulate_parts<Combiner>, 2, Combiner::kBlock);
    expand(kCopies, job.ancestors, job.num_samples, nullptr);
  }
  if (draws_independently(job.method)) {
    double* const cdf = job.workspace + size_of_tables(job.rows, tiling);
    Index* const table = reinterpret_cast<Index*>(cdf + job.rows * job.count);
    const Pass guide = expand(job.method == kResidual ? kRemainders : kMass, table,
                              count_buckets(job.count, job.num_samples), cdf);
    run(draw_independently, ceil_div(job.num_samples, kDrawThreads), kDrawThreads, guide);
  } else {
    expand(kMass, job.ancestors, job.num_samples, nullptr);
  }
}

template <class Combiner>
void launch_precision(const Job& job, const Tiling& tiling, Stream stream) {
  (job.is_wide() ? launch_passes<double, Combiner> : launch_passes<float, Combiner>)(job, tiling, stream);
}

}  // namespace

Index workspace_size(Index rows, Index count, Index num_samples, Method method) {
  const Index per_row = draws_independently(method) ? count + count_buckets(count, num_samples) : 0;
  return size_of_tables(rows, Tiling(count, num_samples)) + rows * per_row;
}

void step_tiles(const Job& job, Stream stream) {
  const Tiling tiling(job.count, job.num_samples);
  if (tiling.stride <= 512) {
    launch_precision<Team<128, 4>>(job, tiling, stream);
  } else {
    launch_precision<Team<512, 8>>(job, tiling, stream);
  }
}

}  // namespace prl::gpu
