// The C library's functions on vectors, for any argument. `math.h` has quicker forms for narrower ranges.
#pragma once

#include "cpu/math.h"

namespace prl::PRL_ISA {

template <class V, class T = Lane<V>>
PRL_INLINE V sign_bit(V x) {
  return (V)((Vector<Unsigned<T>>)x & Unsigned<T>{1} << (8 * sizeof(T) - 1));
}

// Negates x where the sign bit of `other` is set.
template <class V, class Bits = Vector<Unsigned<Lane<V>>>>
PRL_INLINE V flip(V x, V other) {
  return (V)((Bits)x ^ (Bits)sign_bit(other));
}

template <class V>
PRL_INLINE V magnitude(V x) {
  return flip(x, x);
}

// Halves go to the even neighbour.
template <class V, class T = Lane<V>>
PRL_INLINE V nearest(V x) {
  constexpr T kIntegers = Unsigned<T>{1} << kMantissaBits<T>;
  return magnitude(x) < kIntegers ? flip((magnitude(x) + kIntegers) - kIntegers, x) : x;
}

template <class V>
PRL_INLINE V round_down(V x) {
  const V whole = nearest(x);
  return whole > x ? whole - 1 : whole;
}

template <class V, class Function>
__attribute__((noinline)) V by_lane(V a, V b, Function function) {
#pragma GCC unroll 1
  for (int i = 0; i < kLanes<Lane<V>>; ++i) a[i] = function(a[i], b[i]);
  return a;
}

// `common`, but the C library's result in the `rare` lanes.
template <class Mask, class V, class Function>
PRL_INLINE V except(Mask rare, V common, V a, V b, Function function) {
  return any_lane(rare) ? (rare ? by_lane(a, b, function) : common) : common;
}

template <class V, class T = Lane<V>>
PRL_INLINE V exp_any(V x) {
  constexpr T kLimit = by_precision<T>(80, 700);
  const auto extreme = magnitude(x) > kLimit;
  const V root = exp(min(splat(kLimit), extreme ? x * T(0.5) : x));
  return extreme ? root * root : root;
}

constexpr double expm1_term(int n) { return inverse_factorial(n + 1); }

template <class V, class T = Lane<V>>
PRL_INLINE V expm1(V x) {
  return magnitude(x) < T(0.35) ? x * series<expm1_term, by_precision<T>(7, 13)>(x) : exp_any(x) - 1;
}

template <class V, class T = Lane<V>>
PRL_INLINE V log_any(V x) {
  return x == 0 ? splat(-kInfinity<T>) : log(x);
}

// The second term puts back what rounding took from 1 + x.
template <class V, class T = Lane<V>>
PRL_INLINE V log1p(V x) {
  const V sum = 1 + x, lost = (x - (sum - 1)) / sum;
  return log_any(sum) + (lost == lost ? lost : V{});
}

template <class V, class T = Lane<V>>
PRL_INLINE V pow(V x, V y) {
  const V exponent = y == 0 ? y : times(log_any(x), y);
  return except(flip(splat(T(1)), x) < 0, y == 1 ? x : exp_any(exponent), x, y,
                [](T a, T b) { return std::pow(a, b); });
}

template <class V>
PRL_INLINE V tanh(V x) {
  const V less = expm1(-2 * magnitude(x));
  return flip(magnitude(less) / (less + 2), x);
}

constexpr double sine_series_term(int n) { return (n % 2 ? -1 : 1) * inverse_factorial(2 * n + 1); }

// Pi comes in three parts, whose first two have exact multiples.
template <bool Cosine, class V, class T = Lane<V>>
PRL_INLINE V sine(V x) {
  constexpr T kHigh = by_precision<T>(0x1.92p+1, 0x1.921fb54p+1);
  constexpr T kMiddle = by_precision<T>(0x1.fb4p-11, 0x1.10b461p-29);
  constexpr T kLow = by_precision<T>(0x1.4442d2p-23, 0x1.a62633145c06ep-57);
  constexpr T kShift = Cosine ? 0.5 : 0, kRound = T(1.5) * T(Unsigned<T>{1} << kMantissaBits<T>);
  const V rounded = (x * T(M_1_PI) + kShift) + kRound, turns = (rounded - kRound) - kShift;
  const V rest = ((x - turns * kHigh) - turns * kMiddle) - turns * kLow;
  const V odd = (V)((Vector<Unsigned<T>>)rounded << (8 * sizeof(T) - 1));
  const V sum = rest * series<sine_series_term, by_precision<T>(7, 11)>(rest * rest);
  const V result = flip(max(splat(T(-1)), min(splat(T(1)), sum)), odd);
  return except(magnitude(x) > T(by_precision<T>(6e3, 1e6)), result, x, x,
                [](T a, T) { return Cosine ? std::cos(a) : std::sin(a); });
}

template <class V, class T = Lane<V>>
PRL_INLINE V atan2(V y, V x) {
  const auto steep = magnitude(y) > magnitude(x);
  const V low = magnitude(steep ? x : y), high = magnitude(steep ? y : x);
  const auto far = low > high * T(M_SQRT2 - 1);  // beyond pi / 8, the series starts from pi / 4
  const V s = (far ? low - high : low) / (far ? low + high : high);
  V angle = s * series<inverse_odd, by_precision<T>(9, 20)>(-s * s) + (far ? splat(T(M_PI_4)) : V{});
  angle = steep ? T(M_PI_2) - angle : angle;
  angle = flip(x < 0 ? T(M_PI) - angle : angle, y);
  return except((high == 0) | (high > std::numeric_limits<T>::max() / 2), angle, y, x,
                [](T a, T b) { return std::atan2(a, b); });
}

constexpr double stirling_term(int n) {
  constexpr double kBernoulli[] = {1. / 6,  -1. / 30,     1. / 42, -1. / 30,
                                   5. / 66, -691. / 2730, 7. / 6,  -3617. / 510};
  return kBernoulli[n] / ((2 * n + 2) * (2 * n + 1));
}

// Stirling's series, at x + 8 for small x.
template <class V, class T = Lane<V>>
PRL_INLINE V lgamma(V x) {
  const auto small = x < 8;
  const V z = small ? x + 8 : x, ends = x * (x + 7), inverse = 1 / z;
  const V rising = ends * (ends + 6) * ((ends + 10) * (ends + 12));
  V result = (z - T(0.5)) * (log_normal(z) - 1) + T(0.418938533204672741780);
  result += inverse * series<stirling_term, by_precision<T>(3, 8)>(inverse * inverse);
  if (any_lane(small)) result -= small ? log(rising) : V{};
  result = (x == 1) | (x == 2) ? V{} : x > 0 ? result : x == x ? splat(kInfinity<T>) : x;
  return except((x < 0) & (x != nearest(x)), result, x, x, [](T a, T) { return std::lgamma(a); });
}

constexpr auto kErf = [](auto x, auto) { return std::erf(x); };
constexpr auto kErfc = [](auto x, auto) { return std::erfc(x); };

// Halley's method, from Winitzki's approximation, which is within 0.2%.
constexpr auto kInverseErf = [](double y, double) {
  const double size = std::abs(y);
  if (!(size < 1)) return size == 1 ? y * kInfinity<double> : kNan<double>;
  const double log_rest = std::log((1 - size) * (1 + size)), middle = M_2_PI / 0.147 + log_rest / 2;
  double x =
      size < 0.01 ? size / M_2_SQRTPI : std::sqrt(std::sqrt(middle * middle - log_rest / 0.147) - middle);
  for (int i = 0; i < 3; ++i) {
    const double error = size < 0.5 ? std::erf(x) - size : (1 - size) - std::erfc(x);
    x -= error / (M_2_SQRTPI * std::exp(-x * x) + x * error);
  }
  return std::copysign(x, y);
};

}  // namespace prl::PRL_ISA
