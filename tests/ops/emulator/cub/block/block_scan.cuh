// Like CUB's, these scans have one barrier, and their storage is in use until the caller's next.
#pragma once

#include <cuda_runtime.h>

namespace cub {

enum BlockScanAlgorithm { BLOCK_SCAN_WARP_SCANS };

template <class T, int Threads, BlockScanAlgorithm = BLOCK_SCAN_WARP_SCANS>
class BlockScan {
 public:
  struct TempStorage {
    T values[Threads];
    bool scanned;
  };

  explicit BlockScan(TempStorage& storage) : storage_(storage) {}

  template <class Combine>
  void InclusiveScan(T input, T& output, Combine combine, T& aggregate) {
    T* const values = storage_.values;
    values[rank_] = input;
    storage_.scanned = false;
    emulator::wait(Threads);
    for (int step = 1; step < Threads && !storage_.scanned; step *= 2) {
      for (int i = Threads - 1; i >= step; --i) values[i] = combine(values[i - step], values[i]);
    }
    storage_.scanned = true;
    output = values[rank_];
    aggregate = values[Threads - 1];
  }

  void ExclusiveSum(T input, T& output, T& aggregate) {
    InclusiveScan(input, output, std::plus<T>(), aggregate);
    output = rank_ ? storage_.values[rank_ - 1] : 0;
  }

 private:
  TempStorage& storage_;
  const int rank_ = threadIdx.x % Threads;
};

}  // namespace cub
