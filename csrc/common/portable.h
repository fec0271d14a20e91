// The headers in this folder hold arithmetic that C++ and CUDA share. Their templates accept scalars and
// the compiler's vector types alike, so they choose with `?:` and never branch.
#pragma once

#include <cstdint>
#include <cstring>

#ifdef __CUDACC__
#define PRL_INLINE __host__ __device__ __forceinline__
#else
#define PRL_INLINE inline __attribute__((always_inline))
#endif

namespace prl {

using Index = std::int64_t;

template <class To, class From>
PRL_INLINE To bit_cast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

PRL_INLINE constexpr Index ceil_div(Index a, Index b) { return (a + b - 1) / b; }

}  // namespace prl
