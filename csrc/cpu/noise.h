// Standard normal draws, by Box and Muller's method on the counter-based generator.
#pragma once

#include "common/random.h"
#include "cpu/math.h"

namespace prl::PRL_ISA {

// A block holds the cosine draws of this many pairs, then their sine draws, at every vector width.
constexpr Index kPairs = 16;
constexpr double kPi = 3.14159265358979323846;

constexpr double cosine_term(int n) { return (n % 2 ? -1 : 1) * inverse_factorial(2 * n); }
constexpr double sine_term(int n) { return (n % 2 ? -1 : 1) * inverse_factorial(2 * n + 1); }
constexpr int every_other_lane(int lane, int first) { return 2 * lane + first; }

template <class T>
struct Polar {
  Vector<T> tail;  // uniform in (0, 1]: the chance of a larger radius
  Vector<T> turn;  // uniform in [-1, 1)
};

using Halves = Vector<std::uint32_t>;

// The low and the high halves of the random words of two vectors of counters.
PRL_INLINE std::pair<Halves, Halves> random_halves(std::uint64_t state, Words counters, Words further) {
  const auto first = (Halves)random_bits(state, counters), second = (Halves)random_bits(state, further);
  return {shuffle<every_other_lane, 0>(first, second), shuffle<every_other_lane, 1>(first, second)};
}

// For values below 2^31.
PRL_INLINE Floats to_floats(Halves values) { return __builtin_convertvector((Int32s)values, Floats); }

// One word for each pair. The radius has 40 bits of it, and so reaches 7.5.
PRL_INLINE Polar<float> polar(float, std::uint64_t state, Index pair) {
  const Words counters = iota<std::uint64_t>() + pair;
  const auto [low, high] = random_halves(state, counters, counters + kLanes<std::uint64_t>);
  return {to_floats(high >> 1) * 0x1p-31f + (to_floats(low & 511) + 0.5f) * 0x1p-40f,
          to_floats(low >> 9) * 0x1p-22f - 1};
}

PRL_INLINE Polar<double> polar(double, std::uint64_t state, Index pair) {
  const Words counters = (iota<std::uint64_t>() + pair) * 2;
  return {1 - random_uniform<Doubles>(state, counters), 2 * random_uniform<Doubles>(state, counters + 1) - 1};
}

// Writes the 2 kPairs draws of one block.
template <class T>
PRL_INLINE void normal_block(std::uint64_t state, Index block, T* to) {
  constexpr int kTerms = by_precision<T>(7, 11);
  for (Index i = 0; i < kPairs; i += kLanes<T>) {
    const auto [tail, turn] = polar(T{}, state, block * kPairs + i);
    const Vector<T> radius = sqrt(-2 * log_normal(tail));
    // The sign of `turn` picks the left or the right half circle, on which the series converge quickly.
    const Vector<T> angle = (turn + (turn < 0 ? splat(T(0.5)) : splat(T(-0.5)))) * T(kPi);
    store(to + i, (turn < 0 ? -radius : radius) * series<cosine_term, kTerms>(angle * angle));
    store(to + kPairs + i, radius * angle * series<sine_term, kTerms>(angle * angle));
  }
}

}  // namespace prl::PRL_ISA
