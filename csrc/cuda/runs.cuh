// From each particle's run of slots to each slot's particle, with no search: a particle marks where its run
// starts, and a running maximum fills the runs.
#pragma once

#include "cuda/positions.cuh"

namespace prl::gpu {

// A window of `PerThread` slots for each thread of a team, in shared memory.
template <class Team, int PerThread>
struct alignas(16) Window {
  static constexpr int kSize = Team::kThreads * PerThread;
  int particles[kSize];  // counted from the team's first

  // Fills the slots from `first` on, up to the end of the last run. Nobody may still be reading the old ones.
  PRL_DEVICE void fill(const Intervals<Slot, Team::kItems>& runs, Slot first) {
    int* const own = particles + Team::rank() * PerThread;
#pragma unroll
    for (int i = 0; i < PerThread; ++i) own[i] = 0;
    Team::sync();
    const auto within =
        runs.map([&](Slot slot) { return lesser<Slot>(greater(slot, first) - first, kSize); });
#pragma unroll
    for (int i = 0; i < Team::kItems; ++i) {
      if (within.start(i) < within.upper[i]) particles[within.start(i)] = Team::first_item() + i;
    }
    Team::sync();
    int highest[PerThread];
#pragma unroll
    for (int i = 0; i < PerThread; ++i) highest[i] = i ? greater(highest[i - 1], own[i]) : own[0];
    const int before = Team::max_before(highest[PerThread - 1]);
#pragma unroll
    for (int i = 0; i < PerThread; ++i) own[i] = greater(before, highest[i]);
    Team::sync();
  }
};

}  // namespace prl::gpu
