// From a team's weights to positions, and the probes that are compared with them.
#pragma once

#include <cassert>

#include "common/index.h"
#include "common/random.h"
#include "common/resample.h"
#include "cuda/memory.cuh"
#include "cuda/team.cuh"

namespace prl::gpu {

// One row's uniforms, given or generated.
class Uniforms {
 public:
  PRL_DEVICE Uniforms(const Job& job, Index row) : job_(job), row_(row) {
    if (job.seeds) state_ = row_state(job.seeds, job.rows_per_seed, row, job.num_samples);
    if (job.method != kSystematic) return;
    common_ = job.seeds ? random_uniform<double>(state_, std::uint64_t{0}) : read<double>(job.uniforms, row);
  }

  // Any slot from 0 on may be asked for.
  PRL_DEVICE double operator()(Index slot) const {
    if (job_.seeds) return random_uniform<double>(state_, std::uint64_t(slot));
    return slot < job_.num_samples ? read<double>(job_.uniforms, row_ * job_.num_samples + slot) : 0;
  }

  // How many of the probes j + u_j lie below `position`. Methods without strata have probes at the integers.
  PRL_DEVICE double offspring(double position) const {
    const double whole = floor(position);
    return probes_below(position, whole, job_.method == kStratified ? (*this)(Index(whole)) : common_);
  }

  // Checks those that a team's slots from `first` on were given.
  template <class Team>
  PRL_DEVICE void check(Index first) const {
    if (job_.seeds) return;
    bool valid = common_ >= 0 && common_ < 1;
    if (job_.method != kSystematic) {
#pragma unroll
      for (int i = 0; i < Team::kItems; ++i) {
        const double uniform = (*this)(first + i * Team::kThreads + Team::rank());
        valid &= uniform >= 0 && uniform < 1;
      }
    }
    assert(valid && "uniforms must lie in [0, 1)");
  }

  // M + 1 standard exponentials, then zeros. Their normalised sums are M sorted uniforms.
  template <class Team>
  PRL_DEVICE void spacings(Index first, float (&gaps)[Team::kItems]) const {
#pragma unroll
    for (int i = 0; i < Team::kItems; ++i) {
      const Index slot = first + Team::first_item() + i;
      const double uniform = random_uniform<double>(state_, std::uint64_t(slot));
      gaps[i] = slot <= job_.num_samples ? 0 - log(float(1 - uniform)) : 0;
    }
  }

 private:
  const Job& job_;
  const Index row_;
  std::uint64_t state_ = 0;
  double common_ = 0;
};

PRL_DEVICE double below_one(double probe) { return probe < 1 ? probe : kBelowOne; }

// Lays intervals as long as the weights end to end over [start, end], and fills `positions` with their upper
// ends. `sum` is about that of the weights. Returns the lower end of the thread's first interval.
template <class Team, class Weight>
PRL_DEVICE double lay_out(const Weight (&weights)[Team::kItems], double sum, double start, double end,
                          double (&positions)[Team::kItems]) {
  const double scale = fixed_point_scale(sum);
  double own = 0, total;
#pragma unroll
  for (int i = 0; i < Team::kItems; ++i) positions[i] = own += quantize(double(weights[i]), scale);
  const double before = Team::sum_before(own, total);
  const Stretch stretch(total, start, end);
#pragma unroll
  for (int i = 0; i < Team::kItems; ++i) positions[i] = stretch(before + positions[i]);
  return stretch(before);
}

// The whole and fractional parts of the intervals' lengths. The latter add up exactly.
template <int Items>
PRL_DEVICE void split(double lower, const double (&positions)[Items], double (&copies)[Items],
                      double (&remainders)[Items]) {
#pragma unroll
  for (int i = 0; i < Items; ++i) {
    const double length = positions[i] - lower;
    lower = positions[i];
    copies[i] = floor(length);
    remainders[i] = quantize(length - copies[i], 0x1p40) * 0x1p-40;
  }
}

// The sorted uniforms of a team's slots from `first` on. Generated spacings cover [start, end].
template <class Team>
PRL_DEVICE void sorted_probes(const Job& job, const Uniforms& uniforms, Index first, double start, double end,
                              double (&probes)[Team::kItems]) {
  if (job.seeds) {
    float gaps[Team::kItems];
    uniforms.spacings<Team>(first, gaps);
    lay_out<Team>(gaps, Team::sum(gaps), start, end, probes);
  }
#pragma unroll
  for (int i = 0; i < Team::kItems; ++i) {
    probes[i] = job.seeds ? below_one(probes[i]) : uniforms(first + Team::first_item() + i);
  }
}

// A team's sorted keys in shared memory.
template <class Key, class Team>
struct alignas(16) Keys {
  Key keys[Team::kSize];

  // Nobody may still be searching the old keys.
  template <class Value>
  PRL_DEVICE void share(Value value) {
#pragma unroll
    for (int i = 0; i < Team::kItems; ++i) keys[Team::first_item() + i] = Key(value(i));
    Team::sync();
  }

  PRL_DEVICE int search(Key probe) const { return first_above<Team::kSize>(keys, probe); }
};

}  // namespace prl::gpu
