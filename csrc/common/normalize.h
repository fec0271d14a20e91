// Arithmetic on log-weights.
#pragma once

#include <cmath>

#include "common/portable.h"

namespace prl {

// A dead particle stays dead whatever its increment, NaN and +inf included.
template <class Real>
PRL_INLINE Real add_increment(Real log_weight, Real increment) {
  return log_weight == -INFINITY ? log_weight : log_weight + increment;
}

// log_weight + increment - top, with the rounding error of the sum added back (Knuth's two-sum), so that
// increments of -1e8 do not wipe out the old weights.
template <class Real>
PRL_INLINE Real add_increment_centred(Real log_weight, Real increment, Real top) {
  const Real total = add_increment(log_weight, increment);
  const Real share = total - log_weight;
  const Real error = (log_weight - (total - share)) + (increment - share);
  return total == -INFINITY ? total : (total - top) + error;
}

// `top` goes first: folded into `shift`, a large one would absorb it.
template <class Real>
PRL_INLINE Real normalized_log_weight(Real log_weight, Real top, Real shift) {
  return log_weight == -INFINITY ? log_weight : (log_weight - top) + shift;
}

template <class Real>
PRL_INLINE Real effective_sample_size(Real sum, Real squares, Index count) {
  const Real ess = sum == 0 ? sum : sum * sum / squares, most = double(count) - Real{};
  return ess > most ? most : ess;
}

// False for a row with no mass (ESS 0) or with NaN.
PRL_INLINE bool needs_resampling(double ess, double threshold, Index count) {
  return (ess > 0) & ((threshold == 1) | (ess < threshold * count));
}

// With respect to input k: d log W_j = δ_jk - W_k, d log_sum = W_k, d ESS = 2 ESS W_k (1 - ESS W_k).
// So input k gets its own upstream gradient plus W_k (linear + quadratic W_k).
template <class Real>
struct WeightGradient {
  Real linear, quadratic;
};

template <class Real>
PRL_INLINE WeightGradient<Real> weight_gradient(Real upstream_sum, Real grad_log_sum, Real grad_ess,
                                                Real ess) {
  return {grad_log_sum - upstream_sum + 2 * grad_ess * ess, -2 * grad_ess * ess * ess};
}

}  // namespace prl
