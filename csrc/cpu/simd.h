// Vectors of the native width, in the compiler's vector extensions. The few operations that those do not
// express well use x86 intrinsics, with a portable form beside them. No other file names an instruction set.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <type_traits>
#include <utility>

#include "common/portable.h"

#if defined(__AVX512F__)
#define PRL_VECTOR_BYTES 64
#define PRL_X86_OP(name) _mm512_##name
#elif defined(__AVX2__)
#define PRL_VECTOR_BYTES 32
#define PRL_X86_OP(name) _mm256_##name
#else
#define PRL_VECTOR_BYTES 16
#ifdef __SSE2__
#define PRL_X86_OP(name) _mm_##name
#endif
#endif

#ifdef PRL_X86_OP
#include <immintrin.h>
#endif

// A loop body that is not inlined would pass its vectors through memory.
#define PRL_BODY __attribute__((always_inline))

namespace prl::PRL_ISA {

template <class T, int Lanes>
struct VectorType {
  typedef T type __attribute__((vector_size(Lanes * sizeof(T))));
};

template <class T>
constexpr int kLanes = PRL_VECTOR_BYTES / sizeof(T);
template <class T, int Lanes = kLanes<T>>
using Vector = typename VectorType<T, Lanes>::type;
template <class V>
using Lane = std::decay_t<decltype(std::declval<V>()[0])>;

constexpr int kDoubles = kLanes<double>;

using Floats = Vector<float>;
using Doubles = Vector<double>;
using Int32s = Vector<std::int32_t>;
using Indices = Vector<Index>;
using Words = Vector<std::uint64_t>;

template <class T>
PRL_INLINE Vector<T> splat(T value) {
  return value - Vector<T>{};
}

template <class T, class F, int... I>
PRL_INLINE Vector<T> generate(F lane, std::integer_sequence<int, I...>) {
  return Vector<T>{T(lane(I))...};
}

// The vector {lane(0), lane(1), ...}.
template <class T, class F>
PRL_INLINE Vector<T> generate(F lane) {
  return generate<T>(lane, std::make_integer_sequence<int, kLanes<T>>{});
}

template <class T>
PRL_INLINE Vector<T> iota() {
  return generate<T>([](int i) PRL_BODY { return i; });
}

// Keeps the compiler from turning a loop of scalar stores into the far slower scatter instruction.
PRL_INLINE Index scalar(Index value) {
  asm("" : "+r"(value));
  return value;
}

// Loads and stores take the number of lanes: `Whole`, or an int below kLanes.
struct Whole {};

template <class T>
PRL_INLINE int lane_count(Whole) {
  return kLanes<T>;
}

template <class T>
PRL_INLINE int lane_count(int lanes) {
  return lanes;
}

template <class T>
PRL_INLINE Vector<T> load(const T* from, Whole = {}, Lane<Vector<T>> = 0) {
  Vector<T> vector;
  std::memcpy(&vector, from, sizeof vector);
  return vector;
}

template <class T>
PRL_INLINE void store(T* to, Vector<T> vector, Whole = {}) {
  std::memcpy(to, &vector, sizeof vector);
}

template <class T>
PRL_INLINE Vector<T> load(const T* from, int lanes, Lane<Vector<T>> fill = 0) {
  [[maybe_unused]] constexpr int kWords = sizeof(T) / 4;
#if defined(__AVX512F__)
  return (Vector<T>)_mm512_mask_loadu_epi32((__m512i)splat(fill), (1u << lanes * kWords) - 1, from);
#elif defined(__AVX2__)
  const Int32s mask = iota<std::int32_t>() < lanes * kWords;
  return (Vector<T>)(mask ? (Int32s)_mm256_maskload_epi32((const int*)from, (__m256i)mask)
                          : (Int32s)splat(fill));
#else
  return generate<T>([=](int i) PRL_BODY { return i < lanes ? from[i] : fill; });
#endif
}

template <class T>
PRL_INLINE void store(T* to, Vector<T> vector, int lanes) {
#if defined(__AVX512F__)
  _mm512_mask_storeu_epi32(to, (1u << lanes * (sizeof(T) / 4)) - 1, (__m512i)vector);
#else
  for (int i = 0; i < kLanes<T> - 1; ++i) {
    if (i < lanes) to[i] = vector[i];
  }
#endif
}

// Calls body(offset, lanes) for each vector of an array of `size` elements.
template <class T, class Body>
PRL_INLINE void for_vectors(Index size, Body body) {
  Index i = 0;
  for (; i + kLanes<T> <= size; i += kLanes<T>) body(i, Whole{});
  if (i < size) body(i, int(size - i));
}

template <class T>
PRL_INLINE void fill(T* to, Index size, Lane<Vector<T>> value) {
  for_vectors<T>(size, [=](Index i, auto lanes) PRL_BODY { store(to + i, splat(value), lanes); });
}

// Loads as many narrower elements as a vector of T holds.
template <class T, class From>
PRL_INLINE Vector<T> load_as(const From* from) {
#ifdef __clang__
  Vector<From, kLanes<T>> narrow;
  std::memcpy(&narrow, from, sizeof narrow);
  return __builtin_convertvector(narrow, Vector<T>);
#else  // GCC would convert that in halves
  return generate<T>([=](int i) PRL_BODY { return from[i]; });
#endif
}

// Stores 64-bit lanes as elements of another type; integers are truncated.
template <class T, class V>
PRL_INLINE void store_as(T* to, V values) {
  const auto narrow = __builtin_convertvector(values, Vector<T, kLanes<double>>);
  std::memcpy(to, &narrow, sizeof narrow);
}

// `max` and `min` give b where a is NaN.
template <class V>
PRL_INLINE V max(V a, V b) {
#ifdef PRL_X86_OP
  if constexpr (std::is_same_v<V, Floats>) return PRL_X86_OP(max_ps)(a, b);
  if constexpr (std::is_same_v<V, Doubles>) return PRL_X86_OP(max_pd)(a, b);
#endif
  return a > b ? a : b;
}

template <class V>
PRL_INLINE V min(V a, V b) {
#ifdef PRL_X86_OP
  if constexpr (std::is_same_v<V, Floats>) return PRL_X86_OP(min_ps)(a, b);
  if constexpr (std::is_same_v<V, Doubles>) return PRL_X86_OP(min_pd)(a, b);
#endif
  return a < b ? a : b;
}

// For values in [0, 2^52).
PRL_INLINE Doubles floor(Doubles values) {
#ifdef __AVX2__
  return PRL_X86_OP(floor_pd)(values);
#else
  const Doubles nearest = (values + 0x1p52) - 0x1p52;
  return nearest > values ? nearest - 1 : nearest;
#endif
}

// ceil(a - b) with no rounding, for a in [0, 2^52) and b in [0, 1).
PRL_INLINE Doubles ceil_difference(Doubles a, Doubles b) {
#ifdef __AVX512F__
  return _mm512_ceil_pd(_mm512_sub_round_pd(a, b, _MM_FROUND_TO_POS_INF | _MM_FROUND_NO_EXC));
#else
  const Doubles whole = floor(a);
  return a - whole > b ? whole + 1 : whole;
#endif
}

// How many lanes are at most `limit`.
PRL_INLINE int count_at_most(Doubles values, double limit) {
#if defined(__AVX512F__)
  return __builtin_popcount(_mm512_cmp_pd_mask(values, splat(limit), _CMP_LE_OQ));
#elif defined(__AVX2__)
  return __builtin_popcount(_mm256_movemask_pd((__m256d)(values <= limit)));
#else
  return (values[0] <= limit) + (values[1] <= limit);
#endif
}

// Bit i is set where lane i is negative, by its sign bit.
template <class V>
PRL_INLINE unsigned negative_lanes(V values) {
  [[maybe_unused]] constexpr bool kNarrow = sizeof(Lane<V>) == 4;
#if defined(__AVX512F__)
  return kNarrow ? _mm512_movepi32_mask((__m512i)values) : _mm512_movepi64_mask((__m512i)values);
#elif defined(PRL_X86_OP)
  return kNarrow ? PRL_X86_OP(movemask_ps)((Floats)values) : PRL_X86_OP(movemask_pd)((Doubles)values);
#else
  unsigned lanes = 0;
  for (int i = 0; i < kLanes<Lane<V>>; ++i) lanes |= unsigned(std::signbit(values[i])) << i;
  return lanes;
#endif
}

// Stores the lanes whose bits are set side by side, and may write a whole vector.
template <class T>
PRL_INLINE void store_packed(T* to, Vector<T> values, unsigned lanes) {
#if defined(__AVX512F__)
  store(to, (Vector<T>)(sizeof(T) == 4 ? _mm512_maskz_compress_epi32(lanes, (__m512i)values)
                                       : _mm512_maskz_compress_epi64(lanes, (__m512i)values)));
#else
  for (int i = 0; i < kLanes<T>; to += lanes >> i++ & 1) *to = values[i];
#endif
}

// Whether a comparison holds in any lane.
template <class Mask>
PRL_INLINE bool any_lane(Mask mask) {
  return negative_lanes((Floats)mask);
}

// Whether `permute` is one instruction for lanes of 16 bits.
constexpr bool kPermutesShorts = PRL_VECTOR_BYTES == 64;

// Lane i of the result is lane sources[i], modulo their number, of `a` followed by `b`.
template <class V, class Sources>
PRL_INLINE V permute(V a, V b, Sources sources) {
#ifdef __clang__
  constexpr int kCount = kLanes<Lane<V>>;
  return generate<Lane<V>>([=](int i)
                               PRL_BODY { return (sources[i] & kCount ? b : a)[sources[i] & (kCount - 1)]; });
#else
  return __builtin_shuffle(a, b, sources);
#endif
}

// Lane i of the result is lane Source(i, Step) of `a` followed by `b`.
template <int (*Source)(int, int), int Step, class V, int... I>
PRL_INLINE V shuffle(V a, V b, std::integer_sequence<int, I...>) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, Source(I, Step)...);
#else
  return __builtin_shuffle(a, b, decltype(a < b){Source(I, Step)...});
#endif
}

template <int (*Source)(int, int), int Step, class V>
PRL_INLINE V shuffle(V a, V b) {
  return shuffle<Source, Step>(a, b, std::make_integer_sequence<int, kLanes<Lane<V>>>{});
}

constexpr int partner_lane(int lane, int step) { return lane ^ step; }
constexpr int shifted_lane(int lane, int step) { return lane + step; }
constexpr int fixed_lane(int, int step) { return step; }

// The last `Step` lanes of `before`, followed by the first ones of `vector`.
template <int Step, class V>
PRL_INLINE V shift_in(V before, V vector) {
#ifdef __AVX512F__  // GCC would take a general permutation
  constexpr int kShift = 16 - Step * sizeof(Lane<V>) / 4;
  return (V)_mm512_alignr_epi32((__m512i)vector, (__m512i)before, kShift);
#else
  return shuffle<shifted_lane, kLanes<Lane<V>> - Step>(before, vector);
#endif
}

template <class V>
PRL_INLINE V splat_last(V vector) {
  return shuffle<fixed_lane, kLanes<Lane<V>> - 1>(vector, vector);
}

// The combination of all lanes, in every lane.
template <int Step = 1, class V, class Combine>
PRL_INLINE V reduce(V vector, Combine combine) {
  if constexpr (Step == kLanes<Lane<V>>) {
    return vector;
  } else {
    return reduce<2 * Step>(combine(vector, shuffle<partner_lane, Step>(vector, vector)), combine);
  }
}

// The inclusive scan over lanes, for a combination whose identity is 0.
template <int Step = 1, class V, class Combine>
PRL_INLINE V scan(V vector, Combine combine) {
  if constexpr (Step == kLanes<Lane<V>>) {
    return vector;
  } else {
    return scan<2 * Step>(combine(vector, shift_in<Step>(V{}, vector)), combine);
  }
}

// Running sums along a sequence of vectors. Each lane adds the sum of the last vector's worth of values to
// its own earlier result, which takes fewer operations than a scan and a carry.
template <int Step = 1>
struct RunningSums {
  Doubles last{};
  RunningSums<2 * Step> wider;

  PRL_INLINE Doubles operator()(Doubles values) {
    return wider(values + shift_in<Step>(std::exchange(last, values), values));
  }
};

template <>
struct RunningSums<kDoubles> {
  Doubles sums{};

  PRL_INLINE Doubles operator()(Doubles windows) { return sums += windows; }
};

constexpr auto kAdd = [](auto a, auto b) PRL_BODY { return a + b; };
constexpr auto kMax = [](auto a, auto b) PRL_BODY { return max(a, b); };

template <class V>
PRL_INLINE Lane<V> sum_lanes(V vector) {
  return reduce(vector, kAdd)[0];
}

}  // namespace prl::PRL_ISA
