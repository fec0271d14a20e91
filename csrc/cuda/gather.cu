#include <cassert>

#include "cuda/gather.cuh"

namespace prl::gpu {
namespace {

constexpr int kThreads = 256;

__global__ void __launch_bounds__(kThreads)
    gather_words(const __grid_constant__ Leaves leaves, const Index* ancestors, Index slots, Index count,
                 Divisor num_samples) {
  // A branch for each index would keep the loads from overlapping, so the assert comes last.
  bool valid = true;
  copy_leaves<kThreads>(leaves, Index{0}, slots, int(threadIdx.x), Index{blockIdx.x}, Index{gridDim.x},
                        [&](Index slot) {
                          const Index ancestor = ancestors[slot];
                          const bool inside = ancestor >= 0 && ancestor < count;
                          valid &= inside;
                          return num_samples.divide(slot) * count + (inside ? ancestor : 0);
                        });
  assert(valid && "ancestors: index out of bounds");
}

__global__ void nothing(int) {}

}  // namespace

void probe(Stream stream) { launch(nothing, 1, 1, 32, stream, 0); }

void gather(Index rows, Index count, Index num_samples, const Index* ancestors, const Leaf* begin,
            const Leaf* end, Stream stream) {
  const Index slots = rows * num_samples;
  if (slots == 0 || begin == end) return;
  if (count == 0) throw std::runtime_error("ancestors: index out of bounds");
  while (begin != end) {
    const Leaves leaves(begin, end);
    const Index blocks = ceil_div(slots * leaves.most_words, kCopies * kThreads);
    launch(gather_words, blocks, 1, kThreads, stream, leaves, ancestors, slots, count, Divisor(num_samples));
    begin += leaves.size;
  }
}

}  // namespace prl::gpu
