// What the CUDA kernels offer to Python. Arrays are contiguous, and absent ones are null; `ops/outputs.py`
// describes them. Nothing here allocates, or waits for the device.
#pragma once

#include <algorithm>
#include <vector>

#include "common/resample.h"

namespace prl::gpu {

enum Dtype : int { kFloat32, kFloat64, kBfloat16, kFloat16 };

struct Floats {
  const void* data;
  Dtype dtype;
};

// A call of `normalize`, `resample` or `step`. Kernels skip the work for absent results.
struct Job {
  Index rows, count, num_samples;
  Method method;
  bool check;  // whether a bad row fails an assert
  double threshold, equal_log_weight;
  Floats log_weights, increments, thresholds, uniforms;
  const Index* seeds;
  Index rows_per_seed;
  void *new_log_weights, *normalized, *log_sum, *ess;  // in `step`, `log_sum` is the log-evidence
  bool* resampled;
  Index* ancestors;
  double* workspace;

  PRL_INLINE bool is_wide() const { return log_weights.dtype == kFloat64 || increments.dtype == kFloat64; }
  PRL_INLINE bool has_spacings() const { return method == kMultinomialSorted && seeds; }
};

struct Leaf {
  const void* source;
  void* target;
  Index bytes;  // of one particle, at least 1
};

struct Stream {
  int device;
  void* handle;
};

constexpr Index kLongestRow = 4096;

// The most particles, slots or spacings in a row.
inline Index row_size(Index count, Index num_samples, Method method) {
  return std::max(count, num_samples + (method == kMultinomialSorted));
}

// For rows up to `kLongestRow`. Returns how many of the leaves it has gathered.
int step_rows(const Job& job, const std::vector<Leaf>& leaves, Stream stream);

// For longer rows, which need a workspace of so many 4-byte words.
void step_tiles(const Job& job, Stream stream);
Index workspace_size(Index rows, Index count, Index num_samples, Method method);

void gather(Index rows, Index count, Index num_samples, const Index* ancestors, const Leaf* begin,
            const Leaf* end, Stream stream);

// Launches a kernel that does nothing. It throws if the driver or the GPU cannot run this module.
void probe(Stream stream);

}  // namespace prl::gpu
