// Reads and writes a thread's elements, 16 bytes at a time where their alignment allows.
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

// Where a thread's item i lies, from its first, if `Turns` threads take turns at packs. With 1, its items
// are consecutive, as a scan needs; with a whole team, a warp's accesses are.
template <class T, int Turns>
PRL_DEVICE constexpr int item_offset(int i) {
  return i / Pack<T>::kSize * Pack<T>::kSize * Turns + i % Pack<T>::kSize;
}

template <int Turns, int Items, class T>
PRL_DEVICE bool fills_packs(const T* address, Index available) {
  return Items % Pack<T>::kSize == 0 && available > item_offset<T, Turns>(Items - 1) &&
         std::uintptr_t(address) % 16 == 0;
}

// Reads from element `first` of a row of `length`. Elements past its end get `other`.
template <int Turns = 1, class T, int Items>
PRL_DEVICE void load(T (&values)[Items], Floats array, Index row, Index length, Index first, T other) {
  const Index offset = row * length + first;
  const T* address = static_cast<const T*>(array.data) + offset;
  const bool is_native = array.dtype == (sizeof(T) == 4 ? kFloat32 : kFloat64);
  const int available = int(lesser<Index>(greater<Index>(length - first, 0), Items * Turns));
  if (is_native && fills_packs<Turns, Items>(address, available)) {
#pragma unroll
    for (int p = 0; p < Items / Pack<T>::kSize; ++p) {
      const Pack<T> pack = reinterpret_cast<const Pack<T>*>(address)[p * Turns];
#pragma unroll
      for (int i = 0; i < Pack<T>::kSize; ++i) values[p * Pack<T>::kSize + i] = pack.values[i];
    }
    return;
  }
  // The choice of dtype stays outside the loop, so that all the loads are in flight together.
  const auto each = [&](auto element) {
#pragma unroll
    for (int i = 0; i < Items; ++i)
      values[i] = item_offset<T, Turns>(i) < available ? element(item_offset<T, Turns>(i)) : other;
  };
  if (is_native) {
    each([&](int i) { return address[i]; });
  } else {
    each([&](int i) { return read<T>(array, offset + i); });
  }
}

template <int Turns = 1, class T, int Items>
PRL_DEVICE void store(const T (&values)[Items], void* array, Index row, Index length, Index first) {
  T* address = static_cast<T*>(array) + (row * length + first);
  const int available = int(lesser<Index>(greater<Index>(length - first, 0), Items * Turns));
  if (fills_packs<Turns, Items>(address, available)) {
#pragma unroll
    for (int p = 0; p < Items / Pack<T>::kSize; ++p) {
      Pack<T> pack;
#pragma unroll
      for (int i = 0; i < Pack<T>::kSize; ++i) pack.values[i] = values[p * Pack<T>::kSize + i];
      reinterpret_cast<Pack<T>*>(address)[p * Turns] = pack;
    }
  } else {
#pragma unroll
    for (int i = 0; i < Items; ++i) {
      if (item_offset<T, Turns>(i) < available) address[item_offset<T, Turns>(i)] = values[i];
    }
  }
}

}  // namespace prl::gpu
