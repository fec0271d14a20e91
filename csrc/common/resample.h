// What resampling has in common on a CPU and on a GPU.
#pragma once

#include "common/portable.h"

namespace prl {

enum Method : int { kSystematic, kStratified, kMultinomialSorted, kMultinomial, kResidual };

// The ancestor of a slot in a row that is not resampled.
PRL_INLINE Index identity_ancestor(Index slot, Index count) { return slot < count ? slot : count - 1; }

}  // namespace prl
