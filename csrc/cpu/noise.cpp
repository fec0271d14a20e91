#include "cpu/noise.h"

#include "cpu/kernels.h"
#include "cpu/threads.h"

namespace prl::PRL_ISA {

void noise(bool wide, Index size, Index seed, Address draws, int threads) {
  with_precision(wide, [&](auto zero) {
    using T = decltype(zero);
    constexpr Index kBlock = 2 * kPairs;
    const std::uint64_t state = seed + kGamma;
    const Index blocks = size / kBlock;
    T* const to = at<T>(draws);
    for_ranges(blocks, 10 * sizeof(T), threads, [=](Index begin, Index end) {
      for (Index block = begin; block < end; ++block) normal_block(state, block, to + block * kBlock);
    });
    T last[kBlock];
    normal_block(state, blocks, last);
    std::copy_n(last, size % kBlock, to + blocks * kBlock);
  });
}

}  // namespace prl::PRL_ISA
