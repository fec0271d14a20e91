// The part of DLPack's stable C interface, version 1, by which a tensor describes itself with no Python.
#pragma once

#include <cstdint>

namespace prl::dlpack {

constexpr std::uint32_t kMajorVersion = 1;
constexpr std::int32_t kCpu = 1;
constexpr std::uint8_t kComplex = 5;

struct Dtype {
  std::uint8_t code, bits;
  std::uint16_t lanes;
};

// It borrows its arrays from the tensor.
struct View {
  char* data;
  std::int32_t device_type, device_index, rank;
  Dtype dtype;
  const std::int64_t *shape, *strides;
  std::uint64_t byte_offset;
};

// What the capsule `Tensor.__dlpack_c_exchange_api__` points to.
struct Exchange {
  std::uint32_t major_version, minor_version;
  const void* unused[4];
  int (*view)(void* tensor, View* result);  // unless it returns 0, it has set a Python error
};

}  // namespace prl::dlpack
