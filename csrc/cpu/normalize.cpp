#include "cpu/kernels.h"
#include "cpu/row.h"
#include "cpu/short_rows.h"

namespace prl::PRL_ISA {
namespace {

template <class T>
void forward(Index rows, Index count, const T* log_weights, T* normalized, T* log_sum, T* ess, int threads) {
  if (count <= kShort) {
    return for_groups(rows, count, 4, threads, [=](Group group) {
      const ShortRows weighed(group, log_weights, count);
      const Doubles log_total = weighed.log_total();
      group.write(log_sum, weighed.top + log_total);
      group.write(ess, weighed.ess());
      group.write(normalized, count, [&](int k) PRL_BODY { return weighed.normalized(k, log_total); });
    });
  }
  for_rows(rows, 60 + count * 3 / 4, threads, [=](Index begin, Index end, int row_threads) {
    for_weighed(log_weights, count, begin, end, row_threads, [&](const Row<T>& row, Index r) PRL_BODY {
      const double log_total = row.log_total();
      log_sum[r] = row.top + log_total;
      ess[r] = row.ess();
      row.for_normalized(log_total, row_threads,
                         [out = normalized + r * count](Index k, auto lanes, auto values)
                             PRL_BODY { store(out + k, values, lanes); });
    });
  });
}

template <class T>
struct Backward {
  const T *normalized, *ess, *grad_normalized, *routed, *grad_log_sum, *grad_ess, *log_weights;
  const std::uint8_t* skip;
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
    const auto terms =
        weight_gradient<double>(upstream_sum, from_log_sum, grad_ess ? grad_ess[r] : 0, ess[r]);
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

  void run_group(Group group, int count) const {
    Columns<> values, upstream, indirect;
    group.read(normalized, count, values.data());
    group.read(grad_normalized, count, upstream.data());
    group.read(routed, count, indirect.data());
    const Doubles skipped = group.read(skip), row_ess = group.read(ess),
                  from_log_sum = group.read(grad_log_sum);
    Doubles sum{};
    for (int k = 0; k < count; ++k) {
      upstream[k] = skipped == 0 ? upstream[k] + indirect[k] : upstream[k];
      sum = values[k] == -kInfinity<double> ? sum : sum + upstream[k];
    }
    const auto terms = weight_gradient(sum, from_log_sum, group.read(grad_ess), row_ess);
    group.write(grad, count, [&](int k) PRL_BODY {
      const Doubles weight = exp(values[k]),
                    result = upstream[k] + weight * (terms.linear + terms.quadratic * weight);
      return upstream[k] = values[k] == -kInfinity<double> ? Doubles{} : result;
    });
    if (!grad_log_weights) return;
    const ShortRows old(group, log_weights, count);
    const Doubles factor = row_ess == 0 ? Doubles{} : from_log_sum / old.total;
    group.write(grad_log_weights, count, [&](int k) PRL_BODY {
      return old.values[k] == -kInfinity<double> ? Doubles{} : upstream[k] - factor * old.weights[k];
    });
  }

  void run(Index rows, Index count, int threads) const {
    if (count <= kShort)
      return for_groups(rows, count, 5, threads, [&](Group group) { run_group(group, count); });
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
    const Backward<T> backward{at<T>(normalized),
                               at<T>(ess),
                               at<T>(grad_normalized),
                               at<T>(routed),
                               at<T>(grad_log_sum),
                               at<T>(grad_ess),
                               at<T>(log_weights),
                               at<std::uint8_t>(skip),
                               at<T>(grad),
                               at<T>(grad_log_weights)};
    backward.run(rows, count, threads);
  });
}

}  // namespace prl::PRL_ISA
