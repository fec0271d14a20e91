// Binary searches.
#pragma once

#include "common/portable.h"

namespace prl {

// The first index in [low, high) that has not `passed`, or else `high`.
template <class Passed>
PRL_INLINE Index partition_point(Index low, Index high, Passed passed) {
  while (low < high) {
    const Index middle = (low + high) >> 1;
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
PRL_INLINE const Key* first_above(const Key* keys, Key probe) {
  if constexpr (Size == 1) {
    return keys;
  } else {
    return first_above<Size / 2>(keys[Size / 2 - 1] <= probe ? keys + Size / 2 : keys, probe);
  }
}

}  // namespace prl
