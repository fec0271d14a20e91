// Binomial, Poisson and gamma draws for arrays of parameters. `ops/backends/reference_sample.py` derives
// them.
//
// Draw i depends only on its parameters and on the key state + (first + i) kGamma. It uses up that one
// counter however many tries it takes, so an array may be cut anywhere. `draws` may be one of the parameters'
// arrays.
#pragma once

#include "cpu/noise.h"

namespace prl::PRL_ISA {
namespace sampling {

constexpr int kBlock = 256;
constexpr std::uint64_t kWordStep = 0xD1B54A32D192ED03;  // from one of a draw's random words to the next
constexpr double kInvertedBelow = 24;                    // the mean from which counts are drawn by rejection

// The uniforms in (0, 1) of a vector of a block's draws, one for each word.
template <class T>
struct Uniforms {
  std::uint64_t state;
  const Unsigned<T>* positions;

  PRL_INLINE Vector<T> operator()(int word) const {
    const std::uint64_t moved = state + word * kWordStep;
    if constexpr (sizeof(T) == 8) {
      return random_uniform<Doubles>(moved, load(positions)) + 0x1p-53;
    } else {
      const auto [low, high] = random_halves(moved, load_as<std::uint64_t>(positions),
                                             load_as<std::uint64_t>(positions + kDoubles));
      return to_floats(high >> 1) * 0x1p-31f + to_floats((high << 21 | low >> 11 | 1) << 10 >> 10) * 0x1p-53f;
    }
  }
};

template <class T>
constexpr auto kPositions = [] {
  std::array<Unsigned<T>, kBlock> positions{};
  for (int i = 0; i < kBlock; ++i) positions[i] = i;
  return positions;
}();

// The draws of a block that rejection has yet to make, packed so that every lane has work.
template <class T, int Parameters>
class Pending {
 public:
  using Values = std::array<Vector<T>, Parameters>;

  PRL_INLINE void add(unsigned lanes, Vector<Unsigned<T>> positions, const Values& values) {
    store_packed(positions_ + size_, positions, lanes);
    for (int p = 0; p < Parameters; ++p) store_packed(parameters_[p] + size_, values[p], lanes);
    size_ += __builtin_popcount(lanes);
  }

  // attempt(each, tried) uses `words` words, and leaves a negative number in `tried` where it rejects. Each
  // call of each(body) is a loop of body(offset, uniforms, values). A try is several such loops, since the
  // processor overlaps only short iterations, and each step of one waits for the last.
  template <class Attempt>
  PRL_INLINE void finish(std::uint64_t state, int words, T* draws, Attempt attempt) {
    for (; size_; state += words * kWordStep) {
      const int size = size_;
      alignas(64) T tried[kBlock];
      store(positions_ + size, Vector<Unsigned<T>>{});
      for (auto& parameter : parameters_) store(parameter + size, splat(parameter[0]));
      const auto each = [&](auto body) PRL_BODY {
#pragma GCC unroll 1
        for (int i = 0; i < size; i += kLanes<T>) body(i, Uniforms<T>{state, positions_ + i}, values(i));
      };
      attempt(each, tried);
      if (positions_[size - 1] == Unsigned<T>(size - 1)) {
        for_vectors<T>(size, [&](Index i, auto lanes) PRL_BODY { store(draws + i, load(tried + i), lanes); });
      } else {
        for (int i = 0; i < size; ++i) draws[scalar(positions_[i])] = tried[i];
      }
      size_ = 0;
      for_vectors<T>(size, [&](Index i, auto lanes) PRL_BODY {
        add(negative_lanes(load(tried + i, lanes)), load(positions_ + i), values(i));
      });
    }
  }

 private:
  PRL_INLINE Values values(Index i) const {
    Values result;
    for (int p = 0; p < Parameters; ++p) result[p] = load(parameters_[p] + i);
    return result;
  }

  int size_ = 0;
  alignas(64) Unsigned<T> positions_[kBlock + kLanes<T>];
  alignas(64) T parameters_[Parameters][kBlock + kLanes<T>];
};

// For any value that is not NaN and above -2^51.
PRL_INLINE Doubles round_down(Doubles values) {
#ifdef __AVX2__
  return floor(values);
#else
  const Doubles shift = values < 0 ? splat(0x1.8p52) : splat(0x1p52), nearest = (values + shift) - shift;
  return values < 0x1p52 ? (nearest > values ? nearest - 1 : nearest) : values;
#endif
}

// log x! less Stirling's formula, from 1 / x.
PRL_INLINE Doubles stirling_error(Doubles inverse) {
  const Doubles square = inverse * inverse;
  return inverse * (1. / 12 - square * (1. / 360 - square * (1. / 1260 - square * (1. / 1680))));
}

// One try of transformed rejection. The values are the count and p, or a Poisson draw's rate.
template <bool Binomial, class Each>
PRL_INLINE void try_counts(Each each, double* tried) {
  alignas(64) double excesses[kBlock], heights[kBlock], exponents[kBlock];
  each([&](int i, auto uniforms, auto values) PRL_BODY {
    const Doubles count = values[0], p = Binomial ? values.back() : Doubles{}, q = 1 - p;
    const Doubles mean = Binomial ? count * p : count, whole = round_down(mean);
    const Doubles b = 1.15 + 2.53 * sqrt(mean * q), a = 0.0248 * b + 0.01 * p - 0.0873;
    const Doubles u = uniforms(0) - 0.5, reach = 1 / (0.5 - max(u, -u));
    const Doubles offset = round_down((2 * a * reach + b) * u + (mean - whole + 0.5));
    const Doubles scale = Binomial ? (count + 1) * p * q : mean;
    store(tried + i, whole + offset);
    store(excesses + i, offset + (whole - mean + 1 - 2 * p));
    store(heights + i, (1.128 * b + 1.5) * (scale / (b * (a * reach * reach + b))));
  });
  // The mass of k is exp(exponent) sqrt(spread / 2 pi) / scale. Both are junk for a k outside the support.
  each([&](int i, auto, auto values) PRL_BODY {
    const Doubles k = load(tried + i), above = k + 1, excess = load(excesses + i);
    if constexpr (Binomial) {
      const Doubles p = values[1], q = 1 - p, below = values[0] - k + 1, per_total = 1 / (values[0] + 2);
      const Doubles relative = excess * per_total / (p * q), per_both = 1 / (above * below);
      const Doubles errors =
          stirling_error(per_total) - stirling_error(below * per_both) - stirling_error(above * per_both);
      store(exponents + i, errors - above * log1p_finite(relative * q) - below * log1p_finite(-relative * p));
    } else {
      store(exponents + i, excess - above * log1p_finite(excess / values[0]) - stirling_error(1 / above));
    }
  });
  each([&](int i, auto uniforms, auto values) PRL_BODY {
    const Doubles k = load(tried + i), count = values[0], height = uniforms(1) * load(heights + i);
    const auto inside = Binomial ? (k >= 0) & (k <= count) : k >= 0;
    const Doubles spread = Binomial ? (k + 1) * ((count - k + 1) / (count + 2)) : k + 1;
    const Doubles mass = exp(min(2 * load(exponents + i), Doubles{})) * spread;
    store(tried + i, inside & (height * height * (2 * kPi) <= mass) ? k : splat(-1.0));
  });
}

constexpr int kMostInverted = 96;  // beyond it lies a mass below 1e-27
constexpr auto kInverses = [] {
  std::array<double, kMostInverted> inverses{};
  for (int k = 0; k < kMostInverted; ++k) inverses[k] = 1.0 / (k + 1);
  return inverses;
}();

// Walks up the distribution functions of several vectors at once, since each step waits for the last.
struct Walk {
  static constexpr int kVectors = 4;
  Doubles left[kVectors], mass[kVectors], rise[kVectors], odds[kVectors];

  template <bool Binomial>
  PRL_INLINE void run(double* draws) {
    Doubles counts[kVectors] = {};
    for (int first = 0; first < kMostInverted; first += 4) {
      for (int k = first; k < first + 4; ++k) {
#pragma GCC unroll 4
        for (int v = 0; v < kVectors; ++v) {
          left[v] -= mass[v];
          counts[v] = left[v] > 0 ? counts[v] + 1 : counts[v];
          mass[v] *= Binomial ? rise[v] * kInverses[k] - odds[v] : rise[v] * kInverses[k];
        }
      }
      if (count_at_most(max(max(left[0], left[1]), max(left[2], left[3])), 0) == kDoubles) break;
    }
    for (int v = 0; v < kVectors; ++v) store(draws + v * kDoubles, counts[v]);
  }
};

// Counts are computed in double precision whatever T is.
template <bool Binomial, class T>
void count_block(std::uint64_t state, int size, const T* count, const T* probability, T* draws) {
  constexpr int kGroup = Walk::kVectors * kDoubles;
  const int padded = int(ceil_div(size, kGroup)) * kGroup;
  const auto* const positions = kPositions<double>.data();
  // A count is the rate of a Poisson draw. `special` is what an element gets in place of a draw, or 0.
  alignas(64) double counts[kBlock], chances[kBlock], special[kBlock], drawn[kBlock];
  std::fill(std::copy_n(count, size, counts), counts + padded, 0);
  if (Binomial) std::fill(std::copy_n(probability, size, chances), chances + padded, 0);

  Pending<double, 1 + Binomial> pending;
  for (int group = 0; group < padded; group += kGroup) {
    Doubles ns[Walk::kVectors], ps[Walk::kVectors];
    unsigned all_large = ~0u;
    for (int v = 0, i = group; v < Walk::kVectors; ++v, i += kDoubles) {
      Doubles n = load(counts + i), p{};
      auto ordinary = (n >= 0) & (n < kInfinity<double>);
      if constexpr (Binomial) {
        p = min(1 - load(chances + i), load(chances + i));
        ordinary &= (p >= 0) & (round_down(n) == n);
      }
      const Doubles nan = splat(kNan<double>), otherwise = Binomial ? nan : n > 0 ? n : nan;
      store(special + i, ordinary ? Doubles{} : otherwise);
      n = ordinary ? n : Doubles{}, p = ordinary ? p : Doubles{};
      const auto large = (Binomial ? n * p : n) >= kInvertedBelow;
      const unsigned lanes = negative_lanes(large);
      if constexpr (Binomial) {
        pending.add(lanes, load(positions + i), {n, p});
      } else {
        pending.add(lanes, load(positions + i), {n});
      }
      all_large &= lanes;
      ns[v] = large ? Doubles{} : n, ps[v] = p;
    }
    if (all_large == (1u << kDoubles) - 1) continue;
    Walk walk;
    for (int v = 0; v < Walk::kVectors; ++v) {
      walk.left[v] = Uniforms<double>{state, positions + group + v * kDoubles}(0) * (1 - 0x1p-44);
      walk.mass[v] = exp(Binomial ? ns[v] * log1p_finite(-ps[v]) : -ns[v]);
      walk.odds[v] = ps[v] / (1 - ps[v]);
      walk.rise[v] = Binomial ? (ns[v] + 1) * walk.odds[v] : ns[v];
    }
    walk.run<Binomial>(drawn + group);
  }
  pending.finish(state, 2, drawn,
                 [](auto each, double* tried) PRL_BODY { try_counts<Binomial>(each, tried); });
  for (int i = 0; i < size; ++i) {
    draws[i] = T((Binomial && chances[i] > 0.5 ? counts[i] - drawn[i] : drawn[i]) + special[i]);
  }
}

constexpr double log1p_term(int n) { return (n % 2 ? 1.0 : -1.0) / n; }

// One try of Marsaglia and Tsang's method. The value is d, the concentration less 1/3.
template <class T, class Each>
PRL_INLINE void try_gammas(Each each, T* tried) {
  using V = Vector<T>;
  alignas(64) T exponents[kBlock];
  each([&](int i, auto uniforms, auto) PRL_BODY { store(tried + i, log_normal(uniforms(0))); });
  each([&](int i, auto uniforms, auto values) PRL_BODY {
    const V angle = (uniforms(1) - T(0.5)) * T(kPi);
    const V sine = angle * series<sine_term, by_precision<T>(7, 11)>(angle * angle);
    store(tried + i, sqrt(load(tried + i) * T(-2. / 9) / values[0]) * sine);
  });
  each([&](int i, auto, auto values) PRL_BODY {
    const V d = values[0], t = load(tried + i), square = t * t, root = 1 + t;
    const auto near = square < T(0x1p-10);
    const V rest = near ? square * square * series<log1p_term, 10, 4>(t)
                        : log_normal(root) - t + square * (T(0.5) - t * T(1. / 3));
    store(exponents + i, min(3 * (d * rest), V{}));
    store(tried + i, near ? d + d * t * (3 + t * (3 + t)) : d * root * root * root);
  });
  each([&](int i, auto uniforms, auto) PRL_BODY {
    const V draw = load(tried + i);
    store(tried + i, (draw > 0) & (uniforms(2) <= exp(load(exponents + i))) ? draw : splat(T(-1)));
  });
}

template <class T>
void gamma_block(std::uint64_t state, int size, const T* concentration, T* draws) {
  using V = Vector<T>;
  const auto* const positions = kPositions<T>.data();
  alignas(64) T drawn[kBlock];
  Pending<T, 1> pending;
  for_vectors<T>(size, [&](Index i, auto lanes) PRL_BODY {
    const V given = load(concentration + i, lanes);
    const V usable = (given > 0) & (given < kInfinity<T>) ? given : splat(T(1));
    pending.add(negative_lanes(iota<T>() + T(i - size)), load(positions + i),
                {(usable < 1 ? usable + 1 : usable) - T(1. / 3)});
  });
  pending.finish(state + kWordStep, 3, drawn, [](auto each, T* tried) PRL_BODY { try_gammas(each, tried); });
  for_vectors<T>(size, [&](Index i, auto lanes) PRL_BODY {
    const V given = load(concentration + i, lanes, 1);
    V draw = load(drawn + i, lanes, 1);
    if (negative_lanes(given - 1)) {
      draw = given < 1 ? draw * exp(log_normal(Uniforms<T>{state, positions + i}(0)) / given) : draw;
    }
    draw = max(draw, splat(std::numeric_limits<T>::min()));
    store(draws + i,
          (given > 0) & (given < kInfinity<T>) ? draw
          : given >= 0                         ? given
                                               : splat(kNan<T>),
          lanes);
  });
}

// Calls body(the block's state, its offset, its size).
template <class Body>
PRL_INLINE void for_blocks(std::uint64_t state, Index first, Index size, Body body) {
  for (Index i = 0; i < size; i += kBlock) {
    body(state + (first + i) * kGamma, i, int(std::min<Index>(kBlock, size - i)));
  }
}

}  // namespace sampling

template <class T>
void draw_binomial(std::uint64_t state, Index first, Index size, const T* count, const T* probability,
                   T* draws) {
  sampling::for_blocks(state, first, size, [=](std::uint64_t moved, Index i, int part) {
    sampling::count_block<true>(moved, part, count + i, probability + i, draws + i);
  });
}

template <class T>
void draw_poisson(std::uint64_t state, Index first, Index size, const T* rate, T* draws) {
  sampling::for_blocks(state, first, size, [=](std::uint64_t moved, Index i, int part) {
    sampling::count_block<false, T>(moved, part, rate + i, nullptr, draws + i);
  });
}

template <class T>
void draw_gamma(std::uint64_t state, Index first, Index size, const T* concentration, T* draws) {
  sampling::for_blocks(state, first, size, [=](std::uint64_t moved, Index i, int part) {
    sampling::gamma_block(moved, part, concentration + i, draws + i);
  });
}

}  // namespace prl::PRL_ISA
