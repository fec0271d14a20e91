// Short rows: a warp or a block for each, and the whole of `step` in one launch.
#include "cuda/gather.cuh"
#include "cuda/normalize.cuh"
#include "cuda/resample.cuh"

namespace prl::gpu {
namespace {

template <class Team>
struct Shared {
  union {
    Keys<int, Team> offspring;
    Keys<double, Team> positions;
  };
  std::uint16_t ancestors[Team::kSize];
};

// Calls body(slot) for the slots below `end`, with neighbouring threads on neighbouring slots.
template <class Team, class Body>
PRL_DEVICE void for_slots(Index end, Body body) {
#pragma unroll 2
  for (int slot = Team::rank(); slot < int(end); slot += Team::kThreads) body(slot);
}

// Fills `shared.ancestors`, with no barrier after.
template <class Team, class T>
PRL_DEVICE void resample_row(const Job& job, const Uniforms& uniforms, const T (&weights)[Team::kItems],
                             double total, Shared<Team>& shared) {
  constexpr int kItems = Team::kItems;
  const bool in_slots = job.method != kMultinomial && job.method != kMultinomialSorted;
  double positions[kItems];
  const double lower = lay_out<Team>(weights, total, 0, in_slots ? job.num_samples : 1, positions);
  int certain = 0;
  if (job.method == kResidual) {
    double copies[kItems], remainders[kItems];
    split(lower, positions, copies, remainders);
    int own = 0, ends[kItems];
#pragma unroll
    for (int i = 0; i < kItems; ++i) ends[i] = own += int(copies[i]);
    const int before = Team::sum_before(own, certain);
    shared.offspring.share([&](int i) { return before + ends[i]; });
    for_slots<Team>(certain, [&](int slot) { shared.ancestors[slot] = shared.offspring.search(slot); });
    // The barriers in here keep the positions from overwriting the offspring too early.
    lay_out<Team>(remainders, Team::sum(remainders), 0, 1, positions);
  } else if (in_slots) {
    shared.offspring.share([&](int i) { return uniforms.offspring(positions[i]); });
    for_slots<Team>(job.num_samples,
                    [&](int slot) { shared.ancestors[slot] = shared.offspring.search(slot); });
    return;
  }
  shared.positions.share([&](int i) { return positions[i]; });
  if (job.has_spacings()) {
    double probes[kItems];
    sorted_probes<Team>(job, uniforms, 0, 0, 1, probes);
#pragma unroll
    for (int i = 0; i < kItems; ++i)
      shared.ancestors[Team::first_item() + i] = shared.positions.search(probes[i]);
  } else {
    for_slots<Team>(job.num_samples, [&](int slot) {
      if (slot >= certain) shared.ancestors[slot] = shared.positions.search(uniforms(slot));
    });
  }
}

// Blocks along y repeat the arithmetic to share the copying, and the first writes the other results.
template <class T, class Team>
__global__ void __launch_bounds__(Team::kBlock)
    step_row(const __grid_constant__ Job job, const __grid_constant__ Leaves leaves) {
  __shared__ Shared<Team> all[Team::kPerBlock];
  Shared<Team>& shared = all[Team::number()];
  const Index row = Index{blockIdx.x} * Team::kPerBlock + Team::number();
  if (row >= job.rows) return;  // whole warps, which use no barrier of the block
  const bool writes = blockIdx.y == 0;

  Particles<T, Team> particles(job, row, 0);
  T weights[Team::kItems];
  const Sums sums = particles.weigh(weights);
  const Summary summary = summarize<T>(job, row, sums, writes && Team::rank() == 0);
  if (writes && job.normalized) particles.write(-T(summary.log_total), summary);
  if (!job.ancestors) return;

  const Uniforms uniforms(job, row);
  uniforms.check<Team>(0);
  if (summary.resampled) resample_row<Team>(job, uniforms, weights, sums.total, shared);
  Team::sync();
  const auto ancestor = [&](Index slot) {
    return identity_ancestor(summary.resampled ? shared.ancestors[slot] : slot, job.count);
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
  if (size <= 32) {
    launch_rows<Team<32, 1>>(job, leaves, stream);
  } else if (size <= 128) {
    launch_rows<Team<32, 4>>(job, leaves, stream);
  } else if (size <= 512) {
    launch_rows<Team<128, 4>>(job, leaves, stream);
  } else if (size <= 1024) {
    launch_rows<Team<256, 4>>(job, leaves, stream);
  } else {
    launch_rows<Team<512, kLongestRow / 512>>(job, leaves, stream);
  }
  return leaves.size;
}

}  // namespace prl::gpu
