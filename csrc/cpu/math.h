// exp and log on vectors of float or double, from series cut off below the rounding error.
#pragma once

#include <array>
#include <cmath>
#include <limits>

#include "cpu/simd.h"

namespace prl::PRL_ISA {

template <class T>
constexpr T kInfinity = std::numeric_limits<T>::infinity();
template <class T>
constexpr T kNan = std::numeric_limits<T>::quiet_NaN();
template <class T>
constexpr int kMantissaBits = std::numeric_limits<T>::digits - 1;
template <class T>
constexpr int kExponentBias = std::numeric_limits<T>::max_exponent - 1;
template <class T>
using Unsigned = std::conditional_t<sizeof(T) == 4, std::uint32_t, std::uint64_t>;

template <class T, class Choice>
constexpr Choice by_precision(Choice single, Choice wide) {
  return sizeof(T) == 4 ? single : wide;
}

// Weights below exp(kNegligible) of the largest change no sum, and their squares would be subnormal.
template <class T>
constexpr T kNegligible = by_precision<T>(-43, -353);

constexpr double kLn2 = 0.693147180559945309417;

constexpr double inverse_factorial(int n) { return n == 0 ? 1 : inverse_factorial(n - 1) / n; }
constexpr double inverse_odd(int n) { return 1.0 / (2 * n + 1); }

// A product in which a factor of 0 wins over infinity and NaN.
template <class V>
PRL_INLINE V times(V factor, V value) {
  return factor == 0 ? V{} : factor * value;
}

// The sum of Coefficient(n) x^(n - First) for First <= n < Terms.
template <double (*Coefficient)(int), int Terms, int First = 0, class V>
PRL_INLINE V series(V x) {
  constexpr Lane<V> kCoefficient = Coefficient(First);
  if constexpr (First == Terms - 1) {
    return splat(kCoefficient);
  } else {
    return series<Coefficient, Terms, First + 1>(x) * x + kCoefficient;
  }
}

// exp(x) for x that is at most about 0. It is exactly 1 at 0, NaN for NaN, and 0 below `cutoff`, which
// keeps slow subnormal numbers out of what follows.
template <class V, class T = Lane<V>>
PRL_INLINE V exp(V x, Lane<V> cutoff = by_precision<T>(-86, -707)) {
  // Adding kRound leaves round(x / ln 2), biased as an exponent, in the low bits.
  constexpr T kRound = T(1.5) * T(Unsigned<T>{1} << kMantissaBits<T>) + kExponentBias<T>;
  constexpr T kLn2High = by_precision<T>(0x1.63p-1, 0x1.62e42feep-1);  // its multiples are exact
  constexpr T kLn2Low = by_precision<T>(kLn2 - 0x1.63p-1, 1.90821492927058770002e-10);
  const V clamped = max(splat(cutoff), x);
  const V rounded = clamped * T(1 / kLn2) + kRound;
  const V power = rounded - kRound;
  const V rest = (clamped - power * kLn2High) - power * kLn2Low;
  const V scale = (V)((Vector<Unsigned<T>>)rounded << kMantissaBits<T>);
  return x < cutoff ? V{} : series<inverse_factorial, by_precision<T>(7, 14)>(rest) * scale;
}

// log(x) for normal positive x: m 2^e with m near 1, and log m = 2 atanh((m - 1) / (m + 1)).
template <class V, class T = Lane<V>>
PRL_INLINE V log_normal(V x) {
  using Bits = Vector<Unsigned<T>>;
  constexpr T kIntegers = Unsigned<T>{1} << kMantissaBits<T>;
  const Bits one = (Bits)splat(T(1));
  const Bits biased = ((Bits)x + (one - (Bits)splat(T(0.70710678118654752)))) >> kMantissaBits<T>;
  const V mantissa = (V)((Bits)x - (biased << kMantissaBits<T>)+one);
  const V exponent = (V)(biased | (Bits)splat(kIntegers)) - (kIntegers + kExponentBias<T>);
  const V s = (mantissa - 1) / (mantissa + 1);
  return exponent * T(kLn2) + (s + s) * series<inverse_odd, by_precision<T>(5, 11)>(s * s);
}

// log(x), and NaN unless x is positive.
template <class V, class T = Lane<V>>
PRL_INLINE V log(V x) {
  const auto subnormal = x < std::numeric_limits<T>::min();
  const V result = log_normal(subnormal ? x * T(0x1p64) : x) - (subnormal ? splat(T(64 * kLn2)) : V{});
  return x > 0 ? (x == kInfinity<T> ? x : result) : splat(kNan<T>);
}

// log(1 + x) for x in [0, 1].
template <class V, class T = Lane<V>>
PRL_INLINE V log1p_unit(V x) {
  const V s = x / (x + 2);
  const V guarded = max(s, splat(T(0x1p-40)));  // the square of a tiny s would be subnormal
  return (s + s) * series<inverse_odd, by_precision<T>(7, 16)>(guarded * guarded);
}

// log(1 + x) for finite x above -1. The last term restores what rounding 1 + x took from a small x.
template <class V>
PRL_INLINE V log1p_finite(V x) {
  const V sum = 1 + x;
  return log_normal(sum) + (x - (sum - 1)) * max(2 - sum, V{});
}

template <class V>
PRL_INLINE V sigmoid(V x) {
  const V small = exp(min(x, -x));
  return (x > 0 ? splat(Lane<V>(1)) : small) / (1 + small);
}

template <class V>
PRL_INLINE V sqrt(V x) {
  return generate<Lane<V>>([=](int lane) PRL_BODY { return std::sqrt(x[lane]); });
}

}  // namespace prl::PRL_ISA
