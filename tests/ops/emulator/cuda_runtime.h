// Just enough of CUDA to run csrc/cuda on a CPU. Each GPU thread is a fiber that runs alone from one barrier
// to the next, in an order that flips from block to block, so a missing barrier gives wrong results. Threads
// that meet at different barriers fail the launch.
#pragma once

#include <math.h>
#include <setjmp.h>
#include <ucontext.h>

#include <cassert>
#include <cstdint>
#include <functional>
#include <memory>

#define __device__
#define __global__
#define __grid_constant__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __shared__ static
#define __syncthreads() emulator::wait(blockDim.x)
#define __syncwarp() emulator::wait(32)
#define __assert_fail(condition, ...) emulator::fail("device assert: " condition)

struct dim3 {
  unsigned x, y;
  dim3(unsigned x = 1, unsigned y = 1) : x(x), y(y) {}
};
struct alignas(16) uint4 {
  unsigned x, y, z, w;
};
inline dim3 threadIdx, blockIdx, blockDim, gridDim;

using cudaError_t = const char*;
using cudaStream_t = void*;
constexpr cudaError_t cudaSuccess = nullptr;
struct cudaLaunchConfig_t {
  dim3 gridDim, blockDim;
  cudaStream_t stream;
};

namespace emulator {

constexpr int kStack = 32 << 10;

struct Fiber {
  jmp_buf context;
  std::unique_ptr<char[]> stack;
  unsigned group;     // how many threads its barrier holds, or 0 once it has finished
  unsigned barriers;  // how many it has reached
};

inline Fiber fibers[1024];
inline jmp_buf scheduler;
inline std::function<void()> kernel;
inline cudaError_t error;
inline bool descending;

inline void wait(unsigned group) {
  Fiber& fiber = fibers[threadIdx.x];
  fiber.group = group;
  fiber.barriers += group > 0;
  if (!_setjmp(fiber.context)) _longjmp(scheduler, 1);
}

inline void fail(cudaError_t message) { error = message, wait(0); }

// `swapcontext` would make a system call for each switch, so it only starts a fiber.
inline void resume(unsigned thread) {
  Fiber& fiber = fibers[threadIdx.x = thread];
  if (_setjmp(scheduler)) return;
  if (fiber.stack) _longjmp(fiber.context, 1);
  fiber.stack.reset(new char[kStack]);
  ucontext_t start;
  getcontext(&start);
  start.uc_stack = {fiber.stack.get(), 0, kStack};
  makecontext(
      &start,
      [] {
        while (true) kernel(), wait(0);
      },
      0);
  setcontext(&start);
}

inline void run_block() {
  const unsigned threads = blockDim.x;
  descending = !descending;
  for (unsigned t = 0; t < threads; ++t) fibers[t].group = threads, fibers[t].barriers = 0;
  for (bool running = true; running && !error;) {
    for (unsigned i = 0; i < threads; ++i) {
      const unsigned t = descending ? threads - 1 - i : i;
      if (fibers[t].group && !error) resume(t);
    }
    running = false;
    for (unsigned t = 0; t < threads; ++t) {
      const unsigned group = fibers[t].group;
      if (!group || error) continue;
      running = true;
      const Fiber& next = fibers[t / group * group + (t + 1) % group];
      if (next.group != group || next.barriers != fibers[t].barriers)
        error = "a barrier is not reached by all";
    }
  }
  for (unsigned t = 0; error && t < threads; ++t) fibers[t].stack.reset();
}

}  // namespace emulator

inline const char* cudaGetErrorString(cudaError_t status) { return status; }
inline cudaError_t cudaGetDevice(int* device) { return *device = 0, cudaSuccess; }
inline cudaError_t cudaSetDevice(int) { return "there is one device"; }

template <class... Parameters>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, void (*kernel)(Parameters...),
                               const Parameters&... arguments) {
  gridDim = config->gridDim, blockDim = config->blockDim;
  if (!gridDim.x || !gridDim.y || gridDim.y > 65535 || blockDim.x > 1024) return "invalid configuration";
  emulator::kernel = [&] { kernel(arguments...); };
  emulator::error = cudaSuccess;
  // Blocks go in reverse, so that the last writer of a slot is not always the one with the highest number.
  for (unsigned i = gridDim.x * gridDim.y; i-- && !emulator::error;) {
    blockIdx = {i % gridDim.x, i / gridDim.x};
    emulator::run_block();
  }
  return emulator::error;
}
