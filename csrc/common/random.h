// The counter-based generator: SplitMix64 (Steele, Lea and Flood, 2014). Each row that shares a seed owns
// the next M + 1 outputs of that seed's stream, so no draw depends on how the work is split.
#pragma once

#include "common/portable.h"

namespace prl {

constexpr std::uint64_t kGamma = 0x9E3779B97F4A7C15;

PRL_INLINE std::uint64_t row_state(const Index* seeds, Index rows_per_seed, Index row, Index num_samples) {
  const Index group = row < rows_per_seed ? 0 : row / rows_per_seed;
  const std::uint64_t skipped = (row - group * rows_per_seed) * (num_samples + 1);
  return seeds[group] + (skipped + 1) * kGamma;
}

template <class State, class Counter>
PRL_INLINE auto random_bits(State state, Counter counter) {
  auto z = state + counter * kGamma;
  z = (z ^ (z >> 30)) * 0xBF58476D1CE4E5B9;
  z = (z ^ (z >> 27)) * 0x94D049BB133111EB;
  return z ^ (z >> 31);
}

// A multiple of 2^-52 in [0, 1).
template <class Real, class State, class Counter>
PRL_INLINE Real random_uniform(State state, Counter counter) {
  return bit_cast<Real>((random_bits(state, counter) >> 12) | 0x3FF0000000000000) - 1.0;
}

}  // namespace prl
