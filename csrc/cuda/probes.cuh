// The uniforms, given or generated, that are compared with positions.
#pragma once

#include <cassert>

#include "common/random.h"
#include "cuda/memory.cuh"
#include "cuda/positions.cuh"

namespace prl::gpu {

// One row's uniforms, as fractions of 2^64.
class Uniforms {
 public:
  PRL_DEVICE Uniforms(const Job& job, Index row) : job_(job), row_(row) {
    if (job.seeds) state_ = row_state(job.seeds, job.rows_per_seed, row, job.num_samples);
    if (job.method != kSystematic) return;
    common_ = whole_slots(job.seeds ? random_bits(state_, std::uint64_t{0}) : given(row));
  }

  // Any slot from 0 on may be asked for.
  PRL_DEVICE std::uint64_t operator()(Index slot) const {
    if (job_.seeds) return random_bits(state_, std::uint64_t(slot));
    return slot < job_.num_samples ? given(row_ * job_.num_samples + slot) : 0;
  }

  // How many of the probes j + u_j lie below `position`. Methods without strata have probes at the integers.
  template <bool Stratified = false>
  PRL_DEVICE Slot offspring(Position position) const {
    const Slot whole = whole_slots(position);
    return whole + (Slot(position) > (Stratified ? whole_slots((*this)(whole)) : common_));
  }

  // Checks those that a team's slots from `first` on were given.
  template <class Team>
  PRL_DEVICE void check(Index first) const {
    if (job_.seeds) return;
    bool valid = true;
    if (job_.method == kSystematic) {
      valid = is_valid(row_);
    } else {
      const Index end = lesser(first + Team::kSize, job_.num_samples);
      for (Index slot = first + Team::rank(); slot < end; slot += Team::kThreads)
        valid &= is_valid(row_ * job_.num_samples + slot);
    }
    assert(valid && "uniforms must lie in [0, 1)");
  }

  // M + 1 exponentials, then zeros. Their normalised sums are M sorted uniforms. A draw makes two.
  template <class Team>
  PRL_DEVICE void spacings(Index first, float (&gaps)[Team::kItems]) const {
    const Index own = first + Team::first_item();
    const int last = int(greater<Index>(lesser<Index>(job_.num_samples - own, Team::kItems), -1));
#pragma unroll
    for (int i = 0; i < Team::kItems; ++i) {
      const std::uint64_t bits = random_bits(state_, std::uint64_t((own >> 1) + i / 2));
      const bool is_second = (Team::kItems == 1 ? own : i) & 1;
      const float uniform = fmaf(float(is_second ? Slot(bits) : whole_slots(bits)), 0x1p-32f, 0x1p-33f);
      gaps[i] = i <= last ? fmaxf(-__log2f(uniform), 0x1p-25f) : 0;
    }
  }

 private:
  PRL_DEVICE std::uint64_t given(Index index) const {
    return job_.uniforms.dtype == kFloat64 ? std::uint64_t(read<double>(job_.uniforms, index) * 0x1p64)
                                           : std::uint64_t(read<float>(job_.uniforms, index) * 0x1p64f);
  }

  PRL_DEVICE bool is_valid(Index index) const {
    const auto inside = [](auto uniform) { return uniform >= 0 && uniform < 1; };
    return job_.uniforms.dtype == kFloat64 ? inside(read<double>(job_.uniforms, index))
                                           : inside(read<float>(job_.uniforms, index));
  }

  const Job& job_;
  const Index row_;
  std::uint64_t state_ = 0;
  Slot common_ = 0;
};

}  // namespace prl::gpu
