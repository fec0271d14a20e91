// Reads and writes a thread's consecutive elements, 16 bytes at a time where their alignment allows.
#pragma once

#include <cuda_fp16.h>

#include "cuda/launch.cuh"

namespace prl::gpu {

template <class T>
struct alignas(16) Pack {
  static constexpr int kSize = 16 / sizeof(T);
  T values[kSize];
};

template <class T>
PRL_DEVICE T read(Floats array, Index index) {
  if (array.dtype == kFloat32) return static_cast<const float*>(array.data)[index];
  if (array.dtype == kFloat64) return T(static_cast<const double*>(array.data)[index]);
  const std::uint16_t bits = static_cast<const std::uint16_t*>(array.data)[index];
  return array.dtype == kBfloat16 ? bit_cast<float>(std::uint32_t{bits} << 16)
                                  : __half2float(__ushort_as_half(bits));
}

template <int Items, class T>
PRL_DEVICE bool fills_packs(const T* address, Index available) {
  return Items % Pack<T>::kSize == 0 && available >= Items && std::uintptr_t(address) % 16 == 0;
}

// Reads from element `first` of a row of `length`. Elements past its end get `other`.
template <class T, int Items>
PRL_DEVICE void load(T (&values)[Items], Floats array, Index row, Index length, Index first, T other) {
  const Index offset = row * length + first;
  const T* address = static_cast<const T*>(array.data) + offset;
  if (array.dtype == (sizeof(T) == 4 ? kFloat32 : kFloat64) && fills_packs<Items>(address, length - first)) {
#pragma unroll
    for (int p = 0; p < Items / Pack<T>::kSize; ++p) {
      const Pack<T> pack = reinterpret_cast<const Pack<T>*>(address)[p];
#pragma unroll
      for (int i = 0; i < Pack<T>::kSize; ++i) values[p * Pack<T>::kSize + i] = pack.values[i];
    }
  } else {
#pragma unroll
    for (int i = 0; i < Items; ++i) values[i] = first + i < length ? read<T>(array, offset + i) : other;
  }
}

template <class T, int Items>
PRL_DEVICE void store(const T (&values)[Items], void* array, Index row, Index length, Index first) {
  T* address = static_cast<T*>(array) + (row * length + first);
  if (fills_packs<Items>(address, length - first)) {
#pragma unroll
    for (int p = 0; p < Items / Pack<T>::kSize; ++p) {
      Pack<T> pack;
#pragma unroll
      for (int i = 0; i < Pack<T>::kSize; ++i) pack.values[i] = values[p * Pack<T>::kSize + i];
      reinterpret_cast<Pack<T>*>(address)[p] = pack;
    }
  } else {
#pragma unroll
    for (int i = 0; i < Items; ++i) {
      if (first + i < length) address[i] = values[i];
    }
  }
}

}  // namespace prl::gpu
