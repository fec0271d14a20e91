// bfloat16 as a storage type: it loads as float, and is rounded to the nearest even when stored.
#pragma once

#include "cpu/simd.h"

namespace prl::PRL_ISA {

// The bits of the bfloat16 nearest to a float or to each of a vector of them, in the low half.
template <class Bits, class Real>
PRL_INLINE Bits round_to_bfloat16(Real value) {
  const auto wide = bit_cast<Bits>(value);
  return value != value ? Bits{} + 0x7FC0 : (wide + 0x7FFF + (wide >> 16 & 1)) >> 16;
}

struct Bfloat16 {
  std::uint16_t bits;

  PRL_INLINE explicit Bfloat16(float value) : bits(round_to_bfloat16<std::uint32_t>(value)) {}
  PRL_INLINE operator float() const { return bit_cast<float>(std::uint32_t(bits) << 16); }
};

// `load` and `store` for arrays of either float or Bfloat16.
template <class T, class Lanes>
PRL_INLINE Floats read(const T* from, Lanes lanes) {
  if constexpr (std::is_same_v<T, float>) {
    return load(from, lanes);
  } else if constexpr (std::is_same_v<Lanes, Whole>) {
    return (Floats)(load_as<std::uint32_t>(reinterpret_cast<const std::uint16_t*>(from)) << 16);
  } else {
    return generate<float>([=](int i) PRL_BODY { return i < lanes ? float(from[i]) : 0.0f; });
  }
}

template <class T, class Lanes>
PRL_INLINE void write(T* to, Floats values, Lanes lanes) {
  if constexpr (std::is_same_v<T, float>) {
    store(to, values, lanes);
  } else {
    const auto narrow = __builtin_convertvector(round_to_bfloat16<Vector<std::uint32_t>>(values),
                                                Vector<std::uint16_t, kLanes<float>>);
    if constexpr (std::is_same_v<Lanes, Whole>) {
      std::memcpy(static_cast<void*>(to), &narrow, sizeof narrow);
    } else {
      for (int i = 0; i < lanes; ++i) to[i].bits = narrow[i];
    }
  }
}

// Calls body with a zero of type Bfloat16 or float.
template <class Body>
PRL_INLINE void with_storage(bool narrow, Body body) {
  narrow ? body(Bfloat16(0)) : body(0.0f);
}

}  // namespace prl::PRL_ISA
