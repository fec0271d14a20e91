#pragma once

#include "cpu/kernels.h"
#include "cpu/offspring.h"

namespace prl::PRL_ISA {

class Uniforms;

// Resamples weighed rows one after another, and keeps its scratch memory between them.
template <class T>
class Resampler {
 public:
  Resampler(Index count, Index num_samples, int method, const Draw& draw, int threads)
      : num_samples_(num_samples),
        method_(Method(method)),
        draw_(draw),
        threads_(threads),
        second_(method == kResidual            ? count
                : method == kMultinomialSorted ? num_samples + 1
                                               : 1) {}

  // The row must be good.
  void operator()(Row<T>& row, Index row_index, Index* ancestors);

  // About how many cycles a row takes.
  static Index cycles(Index count, Index num_samples) { return 200 + 2 * count + num_samples; }

 private:
  template <class Uniform>
  void strata(Row<T>& row, Uniform uniform, Index* ancestors);
  void sorted(Row<T>& row, const Uniforms& uniforms, Index* ancestors);
  void residual(Row<T>& row, const Uniforms& uniforms, Index* ancestors);
  template <class Positions>
  void independent(Tiling& tiling, Positions positions, const Uniforms& uniforms, Index first_slot,
                   Index* ancestors);

  const Index num_samples_;
  const Method method_;
  const Draw draw_;
  const int threads_;
  Tiling second_;  // of the remainders, or of the spacings between sorted probes
  Scratch<double> cdf_;
  Scratch<Index> guide_;
};

// The ancestors of a row that is not resampled.
PRL_INLINE void write_identity(Index count, Index num_samples, Index* ancestors, int threads) {
  for_ranges(num_samples, 1, threads, [=](Index begin, Index end) {
    for_vectors<Index>(end - begin, [=](Index j, auto lanes) PRL_BODY {
      store(ancestors + begin + j, min(iota<Index>() + (begin + j), splat(count - 1)), lanes);
    });
  });
}

}  // namespace prl::PRL_ISA
