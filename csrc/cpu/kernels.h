// What each instruction set's build offers to Python. Arrays are contiguous and passed by address, 0 for an
// absent one; `wide` means double rather than float. `ops/outputs.py` describes them.
#pragma once

#include <array>
#include <cstdint>
#include <tuple>
#include <utility>
#include <vector>

#include "common/portable.h"

namespace prl {

using Address = std::uintptr_t;

template <class T>
PRL_INLINE T* at(Address address, Index offset = 0) {
  return address ? reinterpret_cast<T*>(address) + offset : nullptr;
}

// Calls body with a zero of type double or float.
template <class Body>
PRL_INLINE auto with_precision(bool wide, Body body) {
  return wide ? body(0.0) : body(0.0f);
}

// (seeds, unused, rows per seed), or (uniforms, wide, 0).
using Draw = std::tuple<Address, bool, Index>;

// (source, result, the result's bytes, its bytes an element) of each.
using Leaves = std::vector<std::tuple<Address, Address, Index, int>>;

enum Dtype : int { kFloat32, kFloat64, kBfloat16 };
enum Density : int { kNormal, kBernoulli, kProposal };
enum Law : int { kBinomial, kPoisson, kGammaLaw };
struct DensityPlan;
struct FilterPlan;

// Whether all values lie in [0, 1), or in [0, 1] if `closed`.
using AllInUnitInterval = bool(Address values, bool wide, Index size, bool closed);

using Normalize = void(bool wide, Index rows, Index count, Address log_weights, Address normalized,
                       Address log_sum, Address ess, int threads);

// Also the weights' part of step's backward: `routed` adds to `grad_normalized` except in the rows that
// `skip` marks, and `grad_log_weights` is `grad` less the term of the incoming `log_weights`.
using NormalizeBackward = void(bool wide, Index rows, Index count, Address normalized, Address ess,
                               Address grad_normalized, Address routed, Address grad_log_sum,
                               Address grad_ess, Address log_weights, Address skip, Address grad,
                               Address grad_log_weights, int threads);

// Returns the first bad row, or -1.
using Resample = Index(bool wide, Index rows, Index count, Index num_samples, int method, const Draw& draw,
                       Address log_weights, Address ancestors, int threads);

using Step = void(bool wide, Index rows, Index count, Index num_samples, int method, const Draw& draw,
                  double threshold, Address thresholds, Address log_weights, Address log_increments,
                  Address new_log_weights, Address filtered, Address log_evidence, Address ess,
                  Address resampled, Address ancestors, int threads);

// These two return whether all ancestors were in range.
using Gather = bool(Index slots, Index count, Index num_samples, Address ancestors, const Leaves& leaves,
                    int threads);
using GatherBackward = bool(Index rows, Index count, Index num_samples, Address ancestors,
                            const Leaves& leaves, int threads);

// The arguments before `ancestors` are the `Parts` of `ops/backends/pointers.py`, in bytes. The ancestors
// must be in range, and keep the survivors in place.
using Axes = std::vector<std::pair<Index, Index>>;
using GatherInPlace = void(const Axes& axes, Index per_row, Index count, Index stride, Index bytes,
                           Address ancestors, Address particles, int threads);

// Without `variance`, the moment is the mean.
using Moment = void(bool wide, Index rows, Index count, Index width, Address log_weights, Address values,
                    Address mean, Address variance, int threads);
using MomentBackward = void(bool wide, Index rows, Index count, Index width, Address log_weights,
                            Address values, Address mean, Address variance, Address grad,
                            Address grad_log_weights, Address grad_values, int threads);

// `probes` holds `levels` for each set of rows.
using Quantile = void(bool wide, Index rows, Index count, Index width, Index levels, Index rows_per_set,
                      Address probes, Address log_weights, Address values, Address results, Address picks,
                      int threads);

using EvaluateDensity = void(const DensityPlan& plan, const std::vector<Address>& operands,
                             const std::vector<Address>& results, int threads);

using Noise = void(bool wide, Index size, Index seed, Address draws, int threads);

// Each parameter is (values, how many consecutive draws share a value). The seeds have equal shares of the
// draws.
using Parameters = std::vector<std::pair<Address, Index>>;
using Sample = void(bool wide, int law, Index size, Address seeds, Index num_seeds,
                    const Parameters& parameters, Address draws, int threads);

// The fused layers of `nn/fused.py`. `narrow` means that activations are bfloat16 rather than float.
using GruArrays = std::array<Address, 5>;  // gates, recurrent, own, shared, state
using Gru = void(bool narrow, Index groups, Index count, Index size, const GruArrays& inputs, Address next,
                 int threads);
using GruBackward = void(bool narrow, Index groups, Index count, Index size, const GruArrays& inputs,
                         Address grad, const GruArrays& grads, int threads);

using Gaussian = void(bool narrow, Index rows, Index size, float floor, Address outputs, Address mean,
                      Address std, int threads);
using GaussianBackward = void(bool narrow, Index rows, Index size, Address outputs, Address std,
                              Address grad_mean, Address grad_std, Address grad, int threads);

// x, weight, bias, and each step's mean and inverse deviation, which the forward pass writes.
using NormArrays = std::array<Address, 4>;
using NormRelu = void(bool narrow, Index steps, Index rows, Index channels, double epsilon, double momentum,
                      const NormArrays& arrays, Address running_mean, Address running_variance,
                      Address result, int threads);
// `totals` receives each step's gradients of the weight and the bias.
using NormReluBackward = void(bool narrow, Index steps, Index rows, Index channels, const NormArrays& arrays,
                              Address grad_result, Address grad, Address totals, int threads);

// One call of a compiled filter: `steps` steps from `time`, whose observation is at `position`. `start`,
// `last` and `every` (step) are each empty, or list the arrays of a `State` in the order of `Record` in
// filter.cpp.
struct FilterCall {
  Index count, time, position, steps, seed;
  int method;
  bool auxiliary;
  double threshold;
  Address thresholds;
  std::vector<Address> tables, start, last, every;
  Address log_likelihood, gradients;
  int threads;
};

// Returns the step and the number of the first failed check, or a step of -1. `check_signals` may throw.
using FilterFault = std::pair<Index, int>;
using RunFilter = FilterFault(const FilterPlan& plan, const FilterCall& call, void (*check_signals)());

struct Kernels {
  RunFilter* run_filter;
  AllInUnitInterval* all_in_unit_interval;
  Normalize* normalize;
  NormalizeBackward* normalize_backward;
  Resample* resample;
  Step* step;
  Gather* gather;
  GatherBackward* gather_backward;
  GatherInPlace* gather_in_place;
  Moment* moment;
  MomentBackward* moment_backward;
  Quantile* quantile;
  EvaluateDensity* density;
  Noise* noise;
  Sample* sample;
  Gru* gru;
  GruBackward* gru_backward;
  Gaussian* gaussian;
  GaussianBackward* gaussian_backward;
  NormRelu* norm_relu;
  NormReluBackward* norm_relu_backward;
};

// The build compiles each kernel file once for each instruction set, with PRL_ISA as its namespace.
#ifdef PRL_ISA
namespace PRL_ISA {
RunFilter run_filter;
AllInUnitInterval all_in_unit_interval;
Normalize normalize;
NormalizeBackward normalize_backward;
Resample resample;
Step step;
Gather gather;
GatherBackward gather_backward;
GatherInPlace gather_in_place;
Moment moment;
MomentBackward moment_backward;
Quantile quantile;
EvaluateDensity density;
Noise noise;
Sample sample;
Gru gru;
GruBackward gru_backward;
Gaussian gaussian;
GaussianBackward gaussian_backward;
NormRelu norm_relu;
NormReluBackward norm_relu_backward;
}  // namespace PRL_ISA
#endif

}  // namespace prl
