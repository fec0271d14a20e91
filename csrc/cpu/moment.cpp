// The weighted mean or variance of each element of a row's particles, and its gradient.
#include "cpu/kernels.h"
#include "cpu/row.h"

namespace prl::PRL_ISA {
namespace {

// A row's particles, each of `width` elements, with their log-weights already weighed.
template <class T>
struct Particles {
  static constexpr int kBlock = 32 * kLanes<T>;

  const Row<T>& row;
  const T *log_weights, *values;
  Index width;

  Index blocks() const { return ceil_div(row.count, kBlock); }

  // Calls body(the first particle, how many, their weights relative to the largest) for some blocks.
  template <class Body>
  PRL_INLINE void for_blocks(Index begin, Index end, Body body) const {
    alignas(64) T weights[kBlock];
    for (Index first = begin * kBlock; first < std::min(end * kBlock, row.count); first += kBlock) {
      const int size = int(std::min<Index>(kBlock, row.count - first));
      for_vectors<T>(size, [&](Index i, auto lanes) PRL_BODY {
        store(weights + i, exp(load(log_weights + first + i, lanes, -kInfinity<T>) - T(row.top)));
      });
      body(first, size, weights);
    }
  }

  // Adds up scale * weight * value, or if Central the same of (value - mean)^2, whose factors meet the weight
  // one by one. At most 32 terms meet in a lane of T.
  template <bool Central>
  void add(Index begin, Index end, const T* mean, T scale, double* sums) const {
    const auto term = [](Vector<T> weight, Vector<T> value, Vector<T> centre) PRL_BODY {
      return weight == 0 ? weight : Central ? weight * (value - centre) * (value - centre) : weight * value;
    };
    for_blocks(begin, end, [&](Index first, int size, T* weights) PRL_BODY {
      for (int i = 0; scale != 1 && i < size; ++i) weights[i] *= scale;
      if (width == 1) {
        const Vector<T> centre = splat(Central ? *mean : T(0));
        Vector<T> sum{};
        for_vectors<T>(size, [&](Index i, auto lanes) PRL_BODY {
          sum += term(load(weights + i), load(values + first + i, lanes), centre);
        });
        *sums += sum_lanes(sum);
        return;
      }
      // Wide particles are separate streams, and the processor prefetches only so many.
      const int group = width <= 4 * kLanes<T> ? 64 : 16;
      for (int from = 0; from < size; from += group) {
        for_vectors<T>(width, [&, to = std::min(from + group, size)](Index j, auto lanes) PRL_BODY {
          const Vector<T> centre = Central ? load(mean + j, lanes) : Vector<T>{};
          const T* value = values + (first + from) * width + j;
          Vector<T> even{}, odd{};
          for (int i = from; i < to; ++i, value += width) {
            even = std::exchange(odd, even + term(splat(weights[i]), load(value, lanes), centre));
          }
          T lane_sums[kLanes<T>];
          store(lane_sums, even + odd);
          for (int i = 0; i < kLanes<T>; i += kDoubles) {
            store(sums + j + i, load(sums + j + i) + load_as<double>(lane_sums + i));
          }
        });
      }
    });
  }

  // The shape alone decides where the sum is split, so the number of threads changes no bit. A sum that is
  // not finite is taken again with weights that add up to less than 1. Always doing so would make small terms
  // subnormal.
  template <bool Central>
  void average(const T* mean, T* result, Scratch<double>& scratch, int threads, T scale = 1) const {
    const Index splits = std::min<Index>(blocks(), 32), stride = ceil_div(width, kLanes<T>) * kLanes<T>;
    double* const sums = scratch.reserve(splits * stride);
    for_ranges(splits, row.count / splits * (1 + width / 4), threads, [&](Index begin, Index end) {
      fill(sums + begin * stride, (end - begin) * stride, 0);
      for (Index s = begin; s < end; ++s) {
        add<Central>(blocks() * s / splits, blocks() * (s + 1) / splits, mean, scale, sums + s * stride);
      }
    });
    for (Index s = 1; s < splits; ++s) {
      for (Index j = 0; j < width; ++j) sums[j] += sums[s * stride + j];
    }
    bool overflowed = false;
    for (Index j = 0; j < width; ++j) {
      if (scale == 1 || !std::isfinite(result[j])) result[j] = sums[j] / (scale * row.total());
      overflowed |= !std::isfinite(sums[j]);
    }
    if (overflowed && scale == 1 && row.total() >= 1) {
      average<Central>(mean, result, scratch, threads, std::ldexp(T(1), -2 - std::ilogb(row.total())));
    }
  }

  // With d = value - mean: the mean has d/d value = W and d/d log-weight = W d. The variance has 2 W d and
  // W (d^2 - variance).
  template <bool Central>
  void differentiate(const T* mean, const T* variance, const T* grad, T* grad_log_weights, T* grad_values,
                     int threads) const {
    const T scale = 1 / row.total();
    // Writes the gradient of some values, and returns their terms of the weights' gradient.
    const auto pointwise = [=](Index offset, auto lanes, Vector<T> weight, auto column) PRL_BODY {
      const Vector<T> upstream = column(grad),
                      half = T(0.5) * load(values + offset, lanes) - T(0.5) * column(mean);
      const Vector<T> weighted = (weight + weight) * half;  // W d, where d and d^2 alone may overflow
      const auto chain = [&](Vector<T> slope) PRL_BODY {
        return (weight == 0) | (upstream == 0) ? Vector<T>{} : upstream * slope;
      };
      if (grad_values) store(grad_values + offset, chain(Central ? weighted + weighted : weight), lanes);
      return chain(Central ? (weighted + weighted) * half - weight * column(variance) : weighted);
    };
    for_ranges(blocks(), kBlock * (1 + width / 4), threads, [&](Index begin, Index end) {
      for_blocks(begin, end, [&](Index first, int size, T* weights) PRL_BODY {
        alignas(64) T totals[kBlock];
        for_vectors<T>(size, [&](Index i, auto lanes) PRL_BODY {
          const Vector<T> weight = times(load(weights + i), splat(scale));
          store(weights + i, weight);
          if (width != 1) return;
          store(totals + i,
                pointwise(first + i, lanes, weight, [](const T* x) PRL_BODY { return splat(*x); }));
        });
        for (int i = 0; i < size && width != 1; ++i) {
          Vector<T> sum{};
          for_vectors<T>(width, [&](Index j, auto lanes) PRL_BODY {
            const auto column = [=](const T* x) PRL_BODY { return load(x + j, lanes); };
            sum += pointwise((first + i) * width + j, lanes, splat(weights[i]), column);
          });
          totals[i] = sum_lanes(sum);
        }
        for_vectors<T>(size, [&](Index i, auto lanes) PRL_BODY {
          store(grad_log_weights + first + i, load(totals + i, lanes), lanes);
        });
      });
    });
  }
};

// Calls body(particles, row, scratch, threads) for each row.
template <class T, class Body>
void for_particles(Index rows, Index count, Index width, const T* log_weights, const T* values, int threads,
                   Body body) {
  for_rows(rows, 100 + count * (2 + width / 2), threads, [&](Index begin, Index end, int row_threads) {
    Scratch<double> scratch;
    for_weighed(log_weights, count, begin, end, row_threads, [&](const Row<T>& row, Index r) {
      body(Particles<T>{row, log_weights + r * count, values + r * count * width, width}, r, scratch,
           row_threads);
    });
  });
}

}  // namespace

void moment(bool wide, Index rows, Index count, Index width, Address log_weights, Address values,
            Address mean, Address variance, int threads) {
  if (width == 0) return;
  with_precision(wide, [&](auto zero) {
    using T = decltype(zero);
    const auto each = [&](const Particles<T>& particles, Index r, Scratch<double>& scratch, int row_threads) {
      T* const row_mean = at<T>(mean, r * width);
      particles.template average<false>(nullptr, row_mean, scratch, row_threads);
      if (variance)
        particles.template average<true>(row_mean, at<T>(variance, r * width), scratch, row_threads);
    };
    for_particles(rows, count, width, at<T>(log_weights), at<T>(values), threads, each);
  });
}

void moment_backward(bool wide, Index rows, Index count, Index width, Address log_weights, Address values,
                     Address mean, Address variance, Address grad, Address grad_log_weights,
                     Address grad_values, int threads) {
  with_precision(wide, [&](auto zero) {
    using T = decltype(zero);
    const auto method =
        variance ? &Particles<T>::template differentiate<true> : &Particles<T>::template differentiate<false>;
    const auto each = [&](const Particles<T>& particles, Index r, Scratch<double>&, int row_threads) {
      (particles.*method)(at<T>(mean, r * width), at<T>(variance, r * width), at<T>(grad, r * width),
                          at<T>(grad_log_weights, r * count), at<T>(grad_values, r * count * width),
                          row_threads);
    };
    for_particles(rows, count, width, at<T>(log_weights), at<T>(values), threads, each);
  });
}

}  // namespace prl::PRL_ISA
