// Standard normal draws, by Box and Muller's method on the counter-based generator.
#include "common/random.h"
#include "cpu/kernels.h"
#include "cpu/math.h"
#include "cpu/threads.h"

namespace prl::PRL_ISA {
namespace {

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

// One word for each pair. The radius has 40 bits of it, and so reaches 7.5.
PRL_INLINE Polar<float> polar(float, std::uint64_t state, Index pair) {
  using Halves = Vector<std::uint32_t>;
  const Words counters = iota<std::uint64_t>() + pair;
  const auto first = (Halves)random_bits(state, counters);
  const auto second = (Halves)random_bits(state, counters + kLanes<std::uint64_t>);
  const Halves low = shuffle<every_other_lane, 0>(first, second);
  const Halves high = shuffle<every_other_lane, 1>(first, second);
  const auto real = [](Halves bits) PRL_BODY { return __builtin_convertvector((Int32s)bits, Floats); };
  return {real(high >> 1) * 0x1p-31f + (real(low & 511) + 0.5f) * 0x1p-40f, real(low >> 9) * 0x1p-22f - 1};
}

PRL_INLINE Polar<double> polar(double, std::uint64_t state, Index pair) {
  const Words counters = (iota<std::uint64_t>() + pair) * 2;
  return {1 - random_uniform<Doubles>(state, counters), 2 * random_uniform<Doubles>(state, counters + 1) - 1};
}

template <class T>
PRL_INLINE void fill_block(std::uint64_t state, Index block, T* to) {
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

}  // namespace

void noise(bool wide, Index size, Index seed, Address draws, int threads) {
  with_precision(wide, [&](auto zero) {
    using T = decltype(zero);
    constexpr Index kBlock = 2 * kPairs;
    const std::uint64_t state = seed + kGamma;
    const Index blocks = size / kBlock;
    T* const to = at<T>(draws);
    for_ranges(blocks, 10 * sizeof(T), threads, [=](Index begin, Index end) {
      for (Index block = begin; block < end; ++block) fill_block(state, block, to + block * kBlock);
    });
    T last[kBlock];
    fill_block(state, blocks, last);
    std::copy_n(last, size % kBlock, to + blocks * kBlock);
  });
}

}  // namespace prl::PRL_ISA
