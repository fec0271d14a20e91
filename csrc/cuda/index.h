// Index arithmetic: searches and division.
#pragma once

#include "common/portable.h"

namespace prl::gpu {

// The first index in [low, high) that has not `passed`, or else `high`.
template <class Integer, class Passed>
PRL_INLINE Integer partition_point(Integer low, Integer high, Passed passed) {
  while (low < high) {
    const Integer middle = low + ((high - low) >> 1);
    if (passed(middle)) {
      low = middle + 1;
    } else {
      high = middle;
    }
  }
  return low;
}

// The first of `Size` sorted keys that is above `probe`, or else the last. `Size` is a power of two, and
// there is no branch.
template <int Size, class Key>
PRL_INLINE int first_above(const Key* keys, Key probe, int found = 0) {
  if constexpr (Size == 1) {
    return found;
  } else {
    return first_above<Size / 2>(keys, probe, keys[found + Size / 2 - 1] <= probe ? found + Size / 2 : found);
  }
}

// Divides non-negative indices by multiplying. A GPU's own 64-bit division is a branch and a call.
struct Divisor {
  Index value = 1;
  std::uint64_t inverse = ~std::uint64_t{0};

  Divisor() = default;
  explicit Divisor(Index value) : value(value), inverse(~std::uint64_t{0} / value) {}

  PRL_INLINE Index divide(Index index) const {
    const Index low = Index((__uint128_t(std::uint64_t(index)) * inverse) >> 64);  // at most 1 too low
    return low + (index - low * value >= value);
  }
};

}  // namespace prl::gpu
