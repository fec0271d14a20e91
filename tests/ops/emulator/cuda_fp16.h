#pragma once

#include "common/portable.h"

inline _Float16 __ushort_as_half(unsigned short bits) { return prl::bit_cast<_Float16>(bits); }
inline float __half2float(_Float16 value) { return value; }
