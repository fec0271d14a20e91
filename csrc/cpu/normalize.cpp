#include "cpu/kernels.h"
#include "cpu/row.h"

namespace prl::PRL_ISA {
namespace {

template <class T>
void forward(Index rows, Index count, const T* log_weights, T* normalized, T* log_sum, T* ess, int threads) {
  for_rows(rows, 60 + count * 3 / 4, threads, [=](Index begin, Index end, int row_threads) {
    Row<T> row(count);
    for (Index r = begin; r < end; ++r) {
      row.weigh(log_weights + r * count, row_threads);
      const double log_total = row.log_total();
      log_sum[r] = row.top + log_total;
      ess[r] = row.ess();
      row.for_normalized(log_total, row_threads,
                         [out = normalized + r * count](Index k, auto lanes, auto values)
                             PRL_BODY { store(out + k, values, lanes); });
    }
  });
}

template <class T>
struct Backward {
  const T *normalized, *ess, *grad_normalized, *routed, *grad_log_sum, *grad_ess, *log_weights;
  const bool* skip;
  T *grad, *grad_log_weights;

  void run_row(Index r, Tiling& sums, Row<T>& old, int threads) const {
    const Index first = r * sums.count;
    const T *const log_w = normalized, *const direct = grad_normalized;
    const T* const indirect = skip && skip[r] ? nullptr : routed;
    T *const out = grad, *const old_out = grad_log_weights;
    const auto upstream = [=](Index k, auto lanes) PRL_BODY {
      const Vector<T> part = direct ? load(direct + k, lanes) : Vector<T>{};
      return indirect ? part + load(indirect + k, lanes) : part;
    };

    double upstream_sum = 0;
    if (direct || indirect) {
      sums.for_tiles(0.25, threads, [&](Index t) {
        Vector<T> sum{};
        for_vectors<T>(sums.size(t), [&, begin = first + t * kTile](Index i, auto lanes) PRL_BODY {
          sum += load(log_w + begin + i, lanes) == -kInfinity<T> ? Vector<T>{} : upstream(begin + i, lanes);
        });
        sums.tile[t].sum = sum_lanes(sum);
      });
      sums.accumulate([](const Tile& tile) { return tile.sum; });
      upstream_sum = sums.total();
    }

    const T from_log_sum = grad_log_sum ? grad_log_sum[r] : 0;
    const WeightGradient terms =
        weight_gradient(upstream_sum, from_log_sum, grad_ess ? grad_ess[r] : 0, ess[r]);
    if (old_out) old.weigh(log_weights + first, threads);
    sums.for_tiles(0.5, threads, [&](Index t) {
      const Index begin = first + t * kTile;
      const T linear = terms.linear, quadratic = terms.quadratic;
      for_vectors<T>(sums.size(t), [&](Index i, auto lanes) PRL_BODY {
        const Vector<T> value = load(log_w + begin + i, lanes), weight = exp(value);
        const Vector<T> result = upstream(begin + i, lanes) + weight * (linear + quadratic * weight);
        store(out + begin + i, value == -kInfinity<T> ? Vector<T>{} : result, lanes);
      });
      if (!old_out) return;
      // log_evidence = logsumexp(log_weights + log_increments) - logsumexp(log_weights)
      alignas(64) T buffer[kTile];
      const T* weights = old.weights(t, buffer);
      const double share = (sums.tiles == 1 ? 1 : std::exp(old.tile[t].offset)) / old.total();
      const T factor = ess[r] == 0 ? 0 : from_log_sum * share;
      for_vectors<T>(sums.size(t), [&, values = log_weights + begin](Index i, auto lanes) PRL_BODY {
        const Vector<T> result = load(out + begin + i, lanes) - factor * load(weights + i);
        store(old_out + begin + i, load(values + i, lanes) == -kInfinity<T> ? Vector<T>{} : result, lanes);
      });
    });
  }

  void run(Index rows, Index count, int threads) const {
    for_rows(rows, 40 + count * 3 / 4, threads, [&](Index begin, Index end, int row_threads) {
      Tiling sums(count);
      Row<T> old(count);
      for (Index r = begin; r < end; ++r) run_row(r, sums, old, row_threads);
    });
  }
};

}  // namespace

void normalize(bool wide, Index rows, Index count, Address log_weights, Address normalized, Address log_sum,
               Address ess, int threads) {
  with_precision(wide, [&](auto zero) {
    using T = decltype(zero);
    forward(rows, count, at<T>(log_weights), at<T>(normalized), at<T>(log_sum), at<T>(ess), threads);
  });
}

void normalize_backward(bool wide, Index rows, Index count, Address normalized, Address ess,
                        Address grad_normalized, Address routed, Address grad_log_sum, Address grad_ess,
                        Address log_weights, Address skip, Address grad, Address grad_log_weights,
                        int threads) {
  with_precision(wide, [&](auto zero) {
    using T = decltype(zero);
    const Backward<T> backward{at<T>(normalized),      at<T>(ess),          at<T>(grad_normalized),
                               at<T>(routed),          at<T>(grad_log_sum), at<T>(grad_ess),
                               at<T>(log_weights),     at<bool>(skip),      at<T>(grad),
                               at<T>(grad_log_weights)};
    backward.run(rows, count, threads);
  });
}

}  // namespace prl::PRL_ISA
