#pragma once

#include <cuda_runtime.h>

#include <stdexcept>
#include <string>

#include "cuda/kernels.h"

#define PRL_DEVICE __device__ __forceinline__

namespace prl::gpu {

// About how many blocks fill a GPU.
constexpr Index kEnoughBlocks = 1024;

template <class T>
PRL_INLINE T lesser(T a, T b) {
  return a < b ? a : b;
}

template <class T>
PRL_INLINE T greater(T a, T b) {
  return a > b ? a : b;
}

inline void check(cudaError_t status) {
  if (status != cudaSuccess)
    throw std::runtime_error(std::string("CUDA error: ") + cudaGetErrorString(status));
}

// Launches `blocks` by `parts` blocks on the stream's device, and leaves the current device as it was.
template <class... Parameters>
void launch(void (*kernel)(Parameters...), Index blocks, Index parts, int threads, Stream stream,
            const Parameters&... arguments) {
  if (blocks == 0) return;
  if (blocks > INT32_MAX) throw std::length_error("too many rows or particles for one CUDA launch");
  cudaLaunchConfig_t config{};
  config.gridDim = dim3(unsigned(blocks), unsigned(parts));
  config.blockDim = dim3(threads);
  config.stream = static_cast<cudaStream_t>(stream.handle);
  int previous;
  check(cudaGetDevice(&previous));
  if (previous != stream.device) check(cudaSetDevice(stream.device));
  const cudaError_t status = cudaLaunchKernelEx(&config, kernel, arguments...);
  if (previous != stream.device) check(cudaSetDevice(previous));
  check(status);
}

}  // namespace prl::gpu
