// Weights laid end to end in integer arithmetic.
//
// A position counts slots, with 32 bits after the point. Integers add exactly in any order, so a parallel
// scan of them is monotone, flat across dead particles and repeatable, and it needs no doubles.
#pragma once

#include "cuda/team.cuh"

namespace prl::gpu {

using Position = std::uint64_t;
using Slot = std::uint32_t;  // or a particle: a row has fewer than 2^32 of each

PRL_DEVICE Position to_position(Slot slots) { return Position{slots} << 32; }
PRL_DEVICE Slot whole_slots(Position position) { return Slot(position >> 32); }

// The power of two that brings a total into [2^61, 2^62). Weights times it are rounded down to integers.
PRL_DEVICE float quantum_scale(float total) {
  return bit_cast<float>((2 * 127 + 61 - (bit_cast<int>(fmaxf(total, 0x1p-60f)) >> 23)) << 23);
}

// Maps sums of quantized weights in [0, total] to [0, span], monotonically and with exact ends. It is exact
// throughout where doubles can hold span / total, so that equal weights get equal lengths.
class FixedStretch {
 public:
  PRL_DEVICE FixedStretch(std::uint64_t total, Position span) : span_(span), shift_(span >> 60 ? 4 : 0) {
    ratio_ = __double2ull_ru(double(span >> shift_) * 0x1p64 / double(greater<std::uint64_t>(total, 1)));
    if (scaled(total) < span) ratio_ += (ratio_ >> 50) + 1;
  }

  PRL_DEVICE Position operator()(std::uint64_t cumulative) const { return lesser(scaled(cumulative), span_); }

 private:
  PRL_DEVICE Position scaled(std::uint64_t cumulative) const {
    return __umul64hi(cumulative, ratio_) << shift_;
  }

  const Position span_;
  const int shift_;  // keeps the ratio within 64 bits
  std::uint64_t ratio_;
};

// A thread's consecutive intervals: the lower end of the first, and the upper end of each.
template <class Bound, int Items>
struct Intervals {
  Bound lower, upper[Items];

  // Applies `function` to every bound.
  template <class Function>
  PRL_DEVICE auto map(Function function) const {
    Intervals<decltype(function(lower)), Items> result{function(lower)};
#pragma unroll
    for (int i = 0; i < Items; ++i) result.upper[i] = function(upper[i]);
    return result;
  }

  PRL_DEVICE Bound start(int i) const { return i ? upper[i - 1] : lower; }
};

// Lays a team's integers length(i) end to end from `first` on, and finds their total.
template <class Team, class Bound, class Length>
PRL_DEVICE Intervals<Bound, Team::kItems> scan(Bound first, Bound& total, Length length) {
  Intervals<Bound, Team::kItems> own{0};
#pragma unroll
  for (int i = 0; i < Team::kItems; ++i) own.upper[i] = own.start(i) + length(i);
  const Bound before = first + Team::sum_before(own.upper[Team::kItems - 1], total);
  return own.map([&](Bound bound) { return before + bound; });
}

// The cumulative sums of the quantized weights, and their exact `total`. `sum` is about that of the weights.
template <class Team, class Weight>
PRL_DEVICE auto scan_weights(const Weight (&weights)[Team::kItems], float sum, std::uint64_t& total) {
  const Weight scale = quantum_scale(sum);
  return scan<Team>(std::uint64_t{0}, total, [&](int i) { return std::uint64_t(weights[i] * scale); });
}

// Intervals as long as a team's weights, which cover [start, end].
template <class Team, class Weight>
PRL_DEVICE auto lay_out(const Weight (&weights)[Team::kItems], float sum, Position start, Position end) {
  std::uint64_t total;
  const auto sums = scan_weights<Team>(weights, sum, total);
  const FixedStretch stretch(total, end - start);
  return sums.map([&](std::uint64_t cumulative) { return start + stretch(cumulative); });
}

// Residual resampling. Returns the runs of the whole parts of the intervals' lengths, from slot `first` on,
// and leaves the fractional parts in `positions`, still end to end.
template <class Team>
PRL_DEVICE auto take_copies(Intervals<Position, Team::kItems>& positions, Slot first, Slot& total) {
  const auto runs =
      scan<Team>(first, total, [&](int i) { return whole_slots(positions.upper[i] - positions.start(i)); });
  positions.lower -= to_position(runs.lower);
#pragma unroll
  for (int i = 0; i < Team::kItems; ++i) positions.upper[i] -= to_position(runs.upper[i]);
  return runs;
}

}  // namespace prl::gpu
