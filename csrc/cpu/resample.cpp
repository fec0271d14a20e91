#include "cpu/resample.h"

#include <mutex>

#include "common/random.h"
#include "cpu/short_rows.h"

namespace prl::PRL_ISA {

// One row's uniforms, given or generated, in any order.
class Uniforms {
 public:
  Uniforms(const Draw& draw, Index row, Index per_row, Index num_samples) : last_(per_row - 1) {
    const auto [address, wide, rows_per_seed] = draw;
    if (rows_per_seed) {
      state = row_state(at<Index>(address), rows_per_seed, row, num_samples);
    } else if (wide) {
      doubles_ = at<double>(address, row * per_row);
    } else {
      floats_ = at<float>(address, row * per_row);
    }
  }

  bool given() const { return floats_ || doubles_; }

  PRL_INLINE double first() const {
    return given() ? read(0) : random_uniform<double>(state, std::uint64_t{0});
  }

  // Slots are whole numbers. Those past the end get some valid uniform.
  PRL_INLINE Doubles operator()(Doubles slots) const {
    const Words counters = (Words)(slots + kTwoTo52) ^ bit_cast<std::uint64_t>(kTwoTo52);
    if (!given()) return random_uniform<Doubles>(state, counters);
    return generate<double>([&](int i) PRL_BODY { return read(std::min<Index>(counters[i], last_)); });
  }

  std::uint64_t state = 0;

 private:
  PRL_INLINE double read(Index slot) const { return floats_ ? floats_[slot] : doubles_[slot]; }

  const float* floats_ = nullptr;
  const double* doubles_ = nullptr;
  const Index last_;
};

namespace {

constexpr int kBlock = 2 * kDoubles;  // particles that a merge looks at in one go
constexpr int kNear = 8;              // particles that a draw looks at before it searches

// For each probe, how many of the next `size` positions are at most that probe.
PRL_INLINE Indices rank_among(const double* positions, int size, Doubles probes) {
  Indices ranks{};
  for (int k = 0; k < size; ++k) ranks = positions[k] <= probes ? ranks + 1 : ranks;
  return ranks;
}

// Expands positions, in units of one slot, at the probes j + uniform(j).
template <class Positions, class Uniform>
PRL_INLINE void expand_strata(Tiling& tiling, Positions positions, Uniform uniform, Index slots,
                              Index* ancestors, int threads) {
  const auto offspring = [uniform](Doubles position) PRL_BODY {
    return ceil_difference(position, uniform(floor(position)));  // how many probes lie strictly below it
  };
  tiling.tile[0].first = 0;
  tiling.tile[tiling.tiles].first = slots;
  for (Index t = 1; t < tiling.tiles; ++t) tiling.tile[t].first = offspring(splat(tiling.tile[t].start))[0];
  const auto cumulative = [&](Index t, auto emit) PRL_BODY {
    positions(t, [=](int i, Doubles position) PRL_BODY { emit(i, offspring(position)); });
  };
  expand(tiling, cumulative, ancestors, threads);
}

template <class T>
PRL_INLINE auto positions_of(const Row<T>& row) {
  return [&row](Index t, auto emit) PRL_BODY { for_positions(row, t, emit); };
}

// Writes tile t's standard exponentials, padded with zeros, and returns their sum.
PRL_INLINE double draw_spacings(std::uint64_t state, Index t, int size, float* spacings) {
  Floats sum{};
  for (int i = 0; i < size; i += kLanes<float>) {
    const Words bits = random_bits(state, iota<std::uint64_t>() + std::uint64_t(t * kTile + i) / 2);
    const Floats uniforms = __builtin_convertvector((Int32s)bits & 0x7FFFFFFF, Floats) * 0x1p-31f + 0x1p-32f;
    const Floats values = iota<std::int32_t>() < size - i ? -log_normal(uniforms) : Floats{};
    store(spacings + i, values);
    sum += values;
  }
  return sum_lanes(sum);
}

// Writes the ancestors of sorted probes that lie in one tile, searching from its particle k.
PRL_INLINE void merge(const double* positions, Index first, int k, const double* probes, int size,
                      Index* ancestors) {
  for_vectors<double>(size, [&](Index j, auto lanes) PRL_BODY {
    const Doubles block = load(probes + j, lanes);
    const double last = probes[std::min<Index>(j + kDoubles, size) - 1];
    Indices ranks = splat(first + k);
    for (;; k += kBlock) {
      ranks += rank_among(positions + k, kBlock, block);
      if (positions[k + kBlock - 1] > last) break;
    }
    k += count_at_most(load(positions + k), last) + count_at_most(load(positions + k + kDoubles), last);
    store(ancestors + j, ranks, lanes);
  });
}

}  // namespace

template <class T>
template <class Uniform>
PRL_INLINE void Resampler<T>::strata(Row<T>& row, Uniform uniform, Index* ancestors) {
  stretch_tiles(row, num_samples_);
  expand_strata(row, positions_of(row), uniform, num_samples_, ancestors, threads_);
}

// The normalised sums of M + 1 exponentials are M sorted uniforms. They are merged with the CDF tile by
// tile, and neither is stored whole.
template <class T>
void Resampler<T>::sorted(Row<T>& row, const Uniforms& uniforms, Index* ancestors) {
  Tiling& spacings = second_;
  if (!uniforms.given()) {
    if (spacings.tiles > 1) {
      spacings.for_tiles(1, threads_, [&](Index t) {
        alignas(64) float values[kTile];
        spacings.tile[t].sum = draw_spacings(uniforms.state, t, spacings.size(t), values);
      });
      spacings.accumulate([](const Tile& tile) { return tile.sum; });
    }
    stretch_tiles(spacings, 1);
  }
  stretch_tiles(row, 1);

  const Index probe_tiles = ceil_div(num_samples_, kTile);
  for_ranges(
      probe_tiles, (4 * num_samples_ + 2 * row.count) / probe_tiles, threads_, [&](Index begin, Index end) {
        alignas(64) double probes[kTile], positions[kTile + kBlock];
        Index t = 0, loaded = -1;
        int k = 0;
        for (Index p = begin; p < end; ++p) {
          const int size = int(std::min<Index>(kTile, num_samples_ - p * kTile));
          if (uniforms.given()) {
            for (int j = 0; j < size; j += kDoubles)
              store(probes + j, uniforms(iota<double>() + double(p * kTile + j)));
          } else {
            alignas(64) float values[kTile];
            spacings.tile[p].sum = draw_spacings(uniforms.state, p, spacings.size(p), values);
            for_positions(spacings, p, values, [&](int j, Doubles probe) PRL_BODY {
              store(probes + j, min(probe, splat(kBelowOne)));
            });
          }
          Index* out = ancestors + p * kTile;
          for (int j = 0; j < size;) {
            while (row.tile[t + 1].start <= probes[j]) ++t;
            if (loaded != t) {
              for_positions(row, t,
                            [&](int i, Doubles position) PRL_BODY { store(positions + i, position); });
              fill(positions + row.size(t), kBlock, 1);
              loaded = t, k = 0;
            }
            const double limit = row.tile[t + 1].start;
            const int stop =
                probes[size - 1] < limit ? size : std::lower_bound(probes + j, probes + size, limit) - probes;
            merge(positions, t * kTile, k, probes + j, stop - j, out + j);
            k = out[stop - 1] - t * kTile;
            j = stop;
          }
        }
      });
}

// Fills the slots from `first_slot` on with independent draws. A guide table holds the ancestor of each of
// a power of two of evenly spaced probes, which leaves one short comparison for most draws.
template <class T>
template <class Positions>
void Resampler<T>::independent(Tiling& tiling, Positions positions, const Uniforms& shared, Index first_slot,
                               Index* ancestors) {
  const Index count = tiling.count, draws = num_samples_ - first_slot;
  const Index buckets = Index{1} << (63 - __builtin_clzll(std::min(count, 2 * draws)));
  double* const cdf = cdf_.reserve(count + kNear);
  stretch_tiles(tiling, buckets);
  tiling.for_tiles(2, threads_, [&](Index t) {
    positions(t, [out = cdf + t * kTile](int i, Doubles position) PRL_BODY { store(out + i, position); });
  });
  const auto probes_at = [uniforms = shared, first_slot, buckets](Index j) PRL_BODY {
    return uniforms(iota<double>() + double(first_slot + j)) * double(buckets);
  };
  ancestors += first_slot;

  if (count <= 2 * kBlock) {
    return for_ranges(draws, 3, threads_, [=](Index begin, Index end) {
      for_vectors<double>(end - begin, [&](Index j, auto lanes) PRL_BODY {
        store(ancestors + begin + j, rank_among(cdf, count - 1, probes_at(begin + j)), lanes);
      });
    });
  }

  fill(cdf + count, kNear, buckets);
  Index* const guide = guide_.reserve(buckets + 1);
  const auto stored = [&](Index t, auto emit) PRL_BODY {
    for (int i = 0, size = tiling.size(t); i < size; i += kDoubles) emit(i, load(cdf + t * kTile + i));
  };
  expand_strata(tiling, stored, [](Doubles) PRL_BODY { return Doubles{}; }, buckets, guide, threads_);
  guide[buckets] = count;

  for_ranges(draws, 6, threads_, [=](Index begin, Index end) {
    constexpr int kBatch = 256;  // a batch's cache misses overlap
    alignas(64) double probes[kBatch];
    for (; begin < end; begin += kBatch) {
      const int size = int(std::min<Index>(kBatch, end - begin));
      Index* out = ancestors + begin;
      for (int j = 0; j < size; j += kDoubles) store(probes + j, probes_at(begin + j));
      for (int j = 0; j < size; ++j) out[j] = guide[Index(probes[j])];
      if (count > 32 * kTile) {
        for (int j = 0; j < size; ++j)
          __builtin_prefetch(cdf + out[j]), __builtin_prefetch(cdf + out[j] + kNear - 1);
      }
      for (int j = 0; j < size; ++j) {
        const double probe = probes[j], *near = cdf + out[j];
        int passed = 0;
        for (int i = 0; i < kNear; i += kDoubles) passed += count_at_most(load(near + i), probe);
        out[j] = passed < kNear
                     ? out[j] + passed
                     : std::upper_bound(near + kNear,
                                        std::max<const double*>(near + kNear, cdf + guide[Index(probe) + 1]),
                                        probe) -
                           cdf;
      }
    }
  });
}

// M W_k is the length of particle k's interval, which is exact for equal weights.
template <class T>
void Resampler<T>::residual(Row<T>& row, const Uniforms& uniforms, Index* ancestors) {
  Tiling& rest = second_;
  stretch_tiles(row, num_samples_);
  // Remainders are multiples of 2^-40, so that a tile has mass only if one of them survives quantizing.
  const auto split = [&row](Index t, double* copies, double* remainders) {
    Doubles previous = splat(row.tile[t].start), copies_sum{}, remainders_sum{};
    for_positions(row, t, [&](int i, Doubles position) PRL_BODY {
      const Doubles length = position - shift_in<1>(previous, position);
      const Doubles whole = floor(length), remainder = quantize(length - whole, 0x1p40) * 0x1p-40;
      store(copies + i, whole), copies_sum += whole;
      store(remainders + i, remainder), remainders_sum += remainder;
      previous = position;
    });
    return std::pair(Index(sum_lanes(copies_sum)), sum_lanes(remainders_sum));
  };
  alignas(64) double only_tile[2][kTile];
  const auto with_parts = [&](Index t, auto use) {
    if (row.tiles == 1) return use(only_tile[0], only_tile[1]);
    alignas(64) double copies[kTile], remainders[kTile];
    split(t, copies, remainders);
    use(copies, remainders);
  };

  row.for_tiles(2, threads_, [&](Index t) {
    alignas(64) double unused[2][kTile];
    auto& parts = row.tiles == 1 ? only_tile : unused;
    std::tie(row.tile[t + 1].first, rest.tile[t].sum) = split(t, parts[0], parts[1]);
  });
  row.tile[0].first = 0;
  for (Index t = 0; t < row.tiles; ++t) row.tile[t + 1].first += row.tile[t].first;
  const auto certain = [&](Index t, auto emit) {
    with_parts(t, [&, before = double(row.tile[t].first)](const double* copies, const double*) {
      for_sums(
          row.size(t), [&](int i) PRL_BODY { return load(copies + i); },
          [&](int i, Doubles sums) PRL_BODY { emit(i, sums + before); });
    });
  };
  expand(row, certain, ancestors, threads_);

  const Index filled = row.tile[row.tiles].first;
  if (filled == num_samples_) return;
  rest.accumulate([](const Tile& tile) { return tile.sum; });
  const auto positions = [&](Index t, auto emit) {
    with_parts(t, [&](const double*, const double* remainders) { for_positions(rest, t, remainders, emit); });
  };
  independent(rest, positions, uniforms, filled, ancestors);
}

template <class T>
void Resampler<T>::operator()(Row<T>& row, Index row_index, Index* ancestors) {
  if (num_samples_ == 0) return;
  const Uniforms uniforms(draw_, row_index, method_ == kSystematic ? 1 : num_samples_, num_samples_);
  switch (method_) {
    case kSystematic:
      return strata(row, [u = uniforms.first()](Doubles) PRL_BODY { return splat(u); }, ancestors);
    case kStratified:
      return strata(row, uniforms, ancestors);
    case kMultinomialSorted:
      return sorted(row, uniforms, ancestors);
    case kMultinomial:
      return independent(row, positions_of(row), uniforms, 0, ancestors);
    case kResidual:
      return residual(row, uniforms, ancestors);
  }
}

template class Resampler<float>;
template class Resampler<double>;

Index resample(bool wide, Index rows, Index count, Index num_samples, int method, const Draw& draw,
               Address log_weights, Address ancestors, int threads) {
  Index first_bad = rows;
  std::mutex mutex;
  const auto report = [&](Index bad_row) {
    const std::lock_guard lock(mutex);
    first_bad = std::min(first_bad, bad_row);
  };
  with_precision(wide, [&](auto zero) {
    using T = decltype(zero);
    if (std::max(count, num_samples) <= kShort) {
      return for_groups(rows, count, 8, threads, [&](Group group) {
        const ShortRows weighed(group, at<T>(log_weights), count);
        const Indices good = weighed.total > 0;
        weighed.resample(group, good, num_samples, Method(method), draw, at<Index>(ancestors));
        if (sum_lanes(good) == -kDoubles) return;
        group.for_lanes([&](int i) {
          if (!good[i]) report(group.first + i);
        });
      });
    }
    const Index cycles = Resampler<T>::cycles(count, num_samples);
    for_rows(rows, cycles, threads, [&](Index begin, Index end, int row_threads) {
      Resampler<T> resampler(count, num_samples, method, draw, row_threads);
      for_weighed(at<T>(log_weights), count, begin, end, row_threads, [&](Row<T>& row, Index r) PRL_BODY {
        Index* out = at<Index>(ancestors, r * num_samples);
        if (row.is_good()) {
          resampler(row, r, out);
        } else {
          write_identity(count, num_samples, out, row_threads);
          report(r);
        }
      });
    });
  });
  return first_bad < rows ? first_bad : -1;
}

bool all_in_unit_interval(Address values, bool wide, Index size, bool closed) {
  return with_precision(wide, [&](auto zero) {
    using T = decltype(zero);
    const T *data = at<T>(values), largest = closed ? 1 : std::nextafter(T(1), zero);
    int valid = 1;
    for (Index i = 0; i < size; ++i) valid &= (data[i] >= 0) & (data[i] <= largest);
    return valid != 0;
  });
}

}  // namespace prl::PRL_ISA
