// The fixed-point CDF behind every resampling method.
//
// Weights are scaled so that their total is just under 2^52, and rounded to integers. Doubles add such
// integers exactly in any order, so the CDF is monotone, flat across dead particles and the same for every
// split of the work. It is then stretched to positions in which a probe can be compared directly.
#pragma once

#include "common/resample.h"

namespace prl {

constexpr double kTwoTo52 = 4503599627370496.0, kBelowOne = 1 - 0.5 / kTwoTo52;

// The power of two that brings max(sum, 1) into [2^51, 2^52).
PRL_INLINE double fixed_point_scale(double sum) {
  const std::uint64_t exponent = bit_cast<std::uint64_t>(sum > 1 ? sum : 1) >> 52;
  return bit_cast<double>((2 * 1023 + 51 - exponent) << 52);
}

// weight · scale, which is at most 2^52, rounded to an integer.
template <class Real>
PRL_INLINE Real quantize(Real weight, double scale) {
  return (weight * scale + kTwoTo52) - kTwoTo52;
}

// Maps cumulative weights in [0, total] to positions in [start, end], monotonically and with exact ends.
template <class Bound>
struct BasicStretch {
  Bound total, start, end, ratio;

  PRL_INLINE BasicStretch(Bound total, Bound start, Bound end)
      : total(total), start(start), end(end), ratio((end - start) / total) {}

  template <class Real>
  PRL_INLINE Real operator()(Real cumulative) const {
    const Real position = start + cumulative * ratio;
    const Real last = end - Real{}, clamped = position < last ? position : last;
    return cumulative < total ? clamped : last;
  }
};

using Stretch = BasicStretch<double>;

}  // namespace prl
