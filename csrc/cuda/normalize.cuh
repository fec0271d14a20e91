// A team's log-weights, and the results that follow from their sums.
#pragma once

#include <cassert>

#include "common/normalize.h"
#include "cuda/memory.cuh"
#include "cuda/team.cuh"

namespace prl::gpu {

// The log-sum is base + top + log(total). A huge base would absorb the top, which is 0 without increments.
template <class Real>
struct Sums {
  Real base, top, total, squares, old_top, old_total;
};

template <class Real>
struct Summary {
  Real base, top, log_total;
  Real fill;  // the new log-weight, unless the old ones are kept
  bool resampled;
};

// A maximum that can be subtracted even where all values are -inf.
template <class T>
PRL_DEVICE T zero_if_dead(T top) {
  return top == -INFINITY ? 0 : top;
}

template <class T>
struct Moments {
  T sum, squares;
  PRL_DEVICE Moments operator+(Moments other) const { return {sum + other.sum, squares + other.squares}; }
};

// A team's particles from `first` on, as log-weights plus increments, less base and top. A thread's are
// consecutive if they are `Ordered`, and otherwise whichever are quickest to read and write.
template <class T, class Team, bool Ordered = true>
class Particles {
 public:
  static constexpr int kItems = Team::kItems, kTurns = Ordered ? 1 : Team::kThreads;

  PRL_DEVICE Particles(const Job& job, Index row, Index first)
      : job_(job), row_(row), first_(first + (Ordered ? Team::first_item() : Team::rank() * Pack<T>::kSize)) {
    load<kTurns>(values_, job.log_weights, row, job.count, first_, T(-INFINITY));
  }

  // Finds base and top, and fills `weights`. `Plain` vouches that there are no increments.
  template <bool Plain = false>
  PRL_DEVICE Sums<T> weigh(T (&weights)[kItems]) {
    const T old_top = find_top([&](int i) { return values_[i]; });
    T base = old_top, top = 0, old_total = 0;
    if (!Plain && job_.increments.data) {
      T increments[kItems];
      load<kTurns>(increments, job_.increments, row_, job_.count, first_, T(0));
#pragma unroll
      for (int i = 0; i < kItems; ++i) weights[i] = exp(values_[i] - old_top);
      old_total = Team::sum(weights);
      base = find_top([&](int i) { return add_increment(values_[i], increments[i]); });
      add_centred(increments, base);
      top = find_top([&](int i) { return values_[i]; });
    }
    subtract(job_.increments.data ? top : base);
    exponentiate(weights);
    Moments<T> moments{0, 0};
#pragma unroll
    for (int i = 0; i < kItems; ++i) moments = moments + Moments<T>{weights[i], weights[i] * weights[i]};
    moments = Team::reduce(moments, Add{});
    return {base, top, moments.sum, moments.squares, old_top, old_total};
  }

  // Gives the values the same bits as `weigh` did, from the base and top that it found.
  PRL_DEVICE void centre(T base, T top) {
    if (job_.increments.data) {
      T increments[kItems];
      load<kTurns>(increments, job_.increments, row_, job_.count, first_, T(0));
      add_centred(increments, base);
    }
    subtract(job_.increments.data ? top : base);
  }

  PRL_DEVICE void exponentiate(T (&weights)[kItems]) const {
#pragma unroll
    for (int i = 0; i < kItems; ++i) weights[i] = exp(values_[i]);
  }

  // Writes the values plus `shift` as the normalised log-weights, and those of the next step.
  PRL_DEVICE void write(T shift, bool resampled, T fill) const {
    T results[kItems];
#pragma unroll
    for (int i = 0; i < kItems; ++i) results[i] = add_increment(values_[i], shift);
    store<kTurns>(results, job_.normalized, row_, job_.count, first_);
    if (!job_.new_log_weights) return;
    if (resampled || job_.count != job_.num_samples) {
#pragma unroll
      for (int i = 0; i < kItems; ++i) results[i] = fill;
    }
    store<kTurns>(results, job_.new_log_weights, row_, job_.num_samples, first_);
  }

 private:
  template <class Value>
  static PRL_DEVICE T find_top(Value value) {
    T top = -INFINITY;
#pragma unroll
    for (int i = 0; i < kItems; ++i) top = fmax(top, value(i));
    return zero_if_dead(Team::reduce(top, Max{}));
  }

  PRL_DEVICE void add_centred(const T (&increments)[kItems], T base) {
#pragma unroll
    for (int i = 0; i < kItems; ++i) values_[i] = add_increment_centred(values_[i], increments[i], base);
  }

  // The top is never NaN, so a dead particle stays dead.
  PRL_DEVICE void subtract(T top) {
#pragma unroll
    for (int i = 0; i < kItems; ++i) values_[i] -= top;
  }

  const Job& job_;
  const Index row_, first_;
  T values_[kItems];
};

// One thread for each row `writes` the results that have one value a row.
template <class T, class Real>
PRL_DEVICE Summary<Real> summarize(const Job& job, Index row, const Sums<Real>& sums, bool writes) {
  const bool good = sums.total > 0;
  const T log_total = log(T(sums.total));
  Summary<Real> summary{sums.base, sums.top, log_total, log_total, good};
  if (writes && job.check) assert(good && "cannot resample a row of log_weights with NaN, +inf or no mass");
  if (!job.ess) return summary;

  const T ess = T(effective_sample_size(sums.total, sums.squares, job.count));
  Real log_sum = sums.base + (sums.top + log_total);
  if (job.resampled) {
    const double threshold = job.thresholds.data ? read<double>(job.thresholds, row) : job.threshold;
    if (writes) assert(threshold >= 0 && threshold <= 1 && "ess_threshold must lie in [0, 1]");
    summary.resampled = needs_resampling(ess, threshold, job.count);
    if (summary.resampled) summary.fill = Real(job.equal_log_weight);
    log_sum = !good ? log_total
              : job.increments.data
                  ? (sums.base - sums.old_top) + sums.top + (log_total - log(T(sums.old_total)))
                  : 0;
    if (writes) job.resampled[row] = summary.resampled;
  }
  if (writes) {
    static_cast<T*>(job.log_sum)[row] = T(log_sum);
    static_cast<T*>(job.ess)[row] = ess;
  }
  return summary;
}

}  // namespace prl::gpu
