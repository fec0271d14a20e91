// The threads that work on one row or tile: part of a warp, a warp or a whole block.
#pragma once

#include <cub/block/block_scan.cuh>
#include <cub/warp/warp_scan.cuh>
#include <type_traits>

#include "cuda/launch.cuh"

namespace prl::gpu {

struct Add {
  template <class Value>
  PRL_DEVICE Value operator()(Value a, Value b) const {
    return a + b;
  }
};

// Ignores NaN, which still reaches the sums.
struct Max {
  template <class Value>
  PRL_DEVICE Value operator()(Value a, Value b) const {
    return fmax(a, b);
  }
};

// Each thread holds `Items` consecutive elements. All of a team must call its functions together, and
// the reductions and scans end with a barrier.
template <int Threads, int Items = 1>
struct Team {
  static constexpr int kThreads = Threads, kItems = Items, kSize = Threads * Items;
  static constexpr int kPerBlock = Threads <= 32 ? 128 / Threads : 1, kBlock = kPerBlock * Threads;

  static PRL_DEVICE int number() { return kPerBlock == 1 ? 0 : threadIdx.x / Threads; }
  static PRL_DEVICE int rank() { return threadIdx.x % Threads; }
  static PRL_DEVICE int first_item() { return rank() * Items; }

  static PRL_DEVICE void sync() {
    if constexpr (Threads <= 32) {
      __syncwarp((~0u >> (32 - Threads)) << (threadIdx.x % 32 - rank()));
    } else {
      __syncthreads();
    }
  }

  // Every thread gets the same bits. Unlike CUB's reductions, its scans give their total to all threads.
  template <class Value, class Combine>
  static PRL_DEVICE Value reduce(Value value, Combine combine) {
    Value unused, total;
    Scan<Value>(storage<Value>()).InclusiveScan(value, unused, combine, total);
    sync();
    return total;
  }

  // The sum of the values of the threads before this one.
  template <class Value>
  static PRL_DEVICE Value sum_before(Value value, Value& total) {
    Value before;
    Scan<Value>(storage<Value>()).ExclusiveSum(value, before, total);
    sync();
    return before;
  }

  // The largest value of the threads before this one, or 0.
  static PRL_DEVICE int max_before(int value) {
    int before;
    Scan<int>(storage<int>()).ExclusiveScan(value, before, 0, [](int a, int b) { return greater(a, b); });
    sync();
    return before;
  }

  template <class Value>
  static PRL_DEVICE Value sum(const Value (&values)[Items]) {
    Value sum = 0;
#pragma unroll
    for (int i = 0; i < Items; ++i) sum += values[i];
    return reduce(sum, Add{});
  }

 private:
  template <class Value>
  using Scan = std::conditional_t<Threads <= 32, cub::WarpScan<Value, Threads <= 32 ? Threads : 32>,
                                  cub::BlockScan<Value, Threads, cub::BLOCK_SCAN_WARP_SCANS>>;

  template <class Value>
  static PRL_DEVICE typename Scan<Value>::TempStorage& storage() {
    __shared__ typename Scan<Value>::TempStorage all[kPerBlock];
    return all[number()];
  }
};

}  // namespace prl::gpu
