#include "cpu/sample.h"

#include "cpu/kernels.h"
#include "cpu/threads.h"

namespace prl::PRL_ISA {
namespace {

constexpr Index kChunk = 4 * sampling::kBlock;

// The parameter of draws [begin, begin + size): its own array, or `staged` if its values repeat.
template <class T>
const T* spell_out(const std::pair<Address, Index>& parameter, Index begin, Index size, T* staged) {
  const auto [address, run] = parameter;
  const T* value = at<T>(address, begin / run);
  if (run == 1) return value;
  for (Index i = 0, end = run - begin % run; i < size; i = end, end += run) {
    fill(staged + i, std::min(end, size) - i, *value++);
  }
  return staged;
}

}  // namespace

void sample(bool wide, int law, Index size, Address seeds, Index num_seeds, const Parameters& parameters,
            Address draws, int threads) {
  with_precision(wide, [&](auto zero) {
    using T = decltype(zero);
    const Index share = size / num_seeds;
    for_ranges(size, 8, threads, [&](Index begin, Index end) {
      alignas(64) T staged[2][kChunk];
      for (Index part; begin < end; begin += part) {
        const Index first = begin % share;
        part = std::min({kChunk, end - begin, share - first});
        const std::uint64_t state = at<Index>(seeds)[begin / share] + kGamma;
        const auto parameter = [&](int p) { return spell_out(parameters[p], begin, part, staged[p]); };
        T* const to = at<T>(draws, begin);
        if (law == kBinomial) draw_binomial(state, first, part, parameter(0), parameter(1), to);
        if (law == kPoisson) draw_poisson(state, first, part, parameter(0), to);
        if (law == kGammaLaw) draw_gamma(state, first, part, parameter(0), to);
      }
    });
  });
}

}  // namespace prl::PRL_ISA
