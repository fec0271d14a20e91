// Short rows: a team for each, and the whole of `step` in one launch.
#include "cuda/gather.cuh"
#include "cuda/normalize.cuh"
#include "cuda/probes.cuh"
#include "cuda/runs.cuh"

namespace prl::gpu {
namespace {

// The methods without strata search the keys, and then write the ancestors over them.
template <class Team>
union Shared {
  Window<Team, Team::kItems> ancestors;
  std::uint64_t keys[Team::kSize];
};

// Calls body(slot) for the slots below `end`, with neighbouring threads on neighbouring slots.
template <class Team, class Body>
PRL_DEVICE void for_slots(Index end, Body body) {
#pragma unroll 2
  for (int slot = Team::rank(); slot < int(end); slot += Team::kThreads) body(slot);
}

// Fills `shared.ancestors`, and ends with a barrier.
template <class Team, class T>
PRL_DEVICE void resample_row(const Job& job, const Uniforms& uniforms, const T (&weights)[Team::kItems],
                             float sum, Shared<Team>& shared) {
  constexpr int kItems = Team::kItems;
  Position span;
  auto keys = scan_weights<Team>(weights, sum, span);
  int found[kItems] = {};
  Slot certain = 0;
  if (job.method != kMultinomial && job.method != kMultinomialSorted) {
    keys = keys.map(FixedStretch(span, to_position(job.num_samples)));
    shared.ancestors.fill(
        job.method == kSystematic   ? keys.map([&](Position x) { return uniforms.offspring(x); })
        : job.method == kStratified ? keys.map([&](Position x) { return uniforms.offspring<true>(x); })
                                    : take_copies<Team>(keys, 0, certain),
        0);
    if (job.method != kResidual) return;
    span = to_position(job.num_samples - certain);
#pragma unroll
    for (int i = 0; i < kItems; ++i) found[i] = shared.ancestors.particles[Team::first_item() + i];
    Team::sync();
  }
#pragma unroll
  for (int i = 0; i < kItems; ++i) shared.keys[Team::first_item() + i] = keys.upper[i];
  Team::sync();

  Intervals<Position, kItems> sorted;
  if (job.has_spacings()) {
    float gaps[kItems];
    uniforms.spacings<Team>(0, gaps);
    sorted = lay_out<Team>(gaps, Team::sum(gaps), 0, span);
  }
#pragma unroll
  for (int i = 0; i < kItems; ++i) {
    const Slot slot = Team::first_item() + i;
    if (slot < certain || slot >= Slot(job.num_samples)) continue;
    const Position probe =
        job.has_spacings() ? lesser(sorted.upper[i], span - 1) : __umul64hi(uniforms(slot), span);
    found[i] = first_above<Team::kSize>(shared.keys, probe);
  }
  Team::sync();
#pragma unroll
  for (int i = 0; i < kItems; ++i) shared.ancestors.particles[Team::first_item() + i] = found[i];
  Team::sync();
}

// Blocks along y repeat the arithmetic to share the copying, and the first writes the other results.
template <class T, class Team>
__global__ void __launch_bounds__(Team::kBlock)
    step_row(const __grid_constant__ Job job, const __grid_constant__ Leaves leaves) {
  __shared__ Shared<Team> all[Team::kPerBlock];
  Shared<Team>& shared = all[Team::number()];
  const Index row = Index{blockIdx.x} * Team::kPerBlock + Team::number();
  if (row >= job.rows) return;  // whole teams, which use no barrier of the block
  const bool writes = blockIdx.y == 0;

  Particles<T, Team> particles(job, row, 0);
  T weights[Team::kItems];
  const Sums<T> sums = particles.weigh(weights);
  const Summary<T> summary = summarize<T>(job, row, sums, writes && Team::rank() == 0);
  if (writes && job.normalized) particles.write(-summary.log_total, summary.resampled, summary.fill);
  if (!job.ancestors) return;

  const Uniforms uniforms(job, row);
  uniforms.check<Team>(0);
  if (summary.resampled) resample_row<Team>(job, uniforms, weights, float(sums.total), shared);
  const auto ancestor = [&](Index slot) {
    return summary.resampled ? shared.ancestors.particles[slot] : lesser(int(slot), int(job.count) - 1);
  };
  const Index first_slot = row * job.num_samples;
  if (writes)
    for_slots<Team>(job.num_samples, [&](int slot) { job.ancestors[first_slot + slot] = ancestor(slot); });
  copy_leaves<Team::kThreads>(leaves, first_slot, job.num_samples, Team::rank(), Index{blockIdx.y},
                              Index{gridDim.y}, [&](Index slot) { return row * job.count + ancestor(slot); });
}

template <class Team>
void launch_rows(const Job& job, const Leaves& leaves, Stream stream) {
  const Index blocks = ceil_div(job.rows, Team::kPerBlock);
  const Index rounds = ceil_div(job.num_samples * leaves.most_words, kCopies * Team::kThreads);
  const Index parts = greater<Index>(lesser(rounds / 2, ceil_div(kEnoughBlocks, blocks)), 1);
  launch(job.is_wide() ? step_row<double, Team> : step_row<float, Team>, blocks, parts, Team::kBlock, stream,
         job, leaves);
}

}  // namespace

int step_rows(const Job& job, const std::vector<Leaf>& all, Stream stream) {
  const Leaves leaves(all.data(), all.data() + all.size());
  const Index size = row_size(job.count, job.num_samples, job.method);
  // Small teams do less work in all, but take longer over each row, and copy wide particles poorly.
  const bool packs = job.rows >= 4 * kEnoughBlocks && leaves.most_words <= 2;
  if (size <= 16 && packs) {
    launch_rows<Team<4, 4>>(job, leaves, stream);
  } else if (size <= 32 && packs) {
    launch_rows<Team<8, 4>>(job, leaves, stream);
  } else if (size <= 32) {
    launch_rows<Team<32, 1>>(job, leaves, stream);
  } else if (size <= 128) {
    launch_rows<Team<32, 4>>(job, leaves, stream);
  } else if (size <= 512) {
    launch_rows<Team<128, 4>>(job, leaves, stream);
  } else if (size <= 1024) {
    launch_rows<Team<128, 8>>(job, leaves, stream);
  } else {
    launch_rows<Team<512, kLongestRow / 512>>(job, leaves, stream);
  }
  return leaves.size;
}

}  // namespace prl::gpu
