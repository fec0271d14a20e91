#include "cpu/short_rows.h"

namespace prl::PRL_ISA {
namespace {

// Turns weights into positions that end at `span`.
PRL_INLINE void accumulate(const Columns<>& weights, int count, double span, Columns<>& positions) {
  Doubles sum{};
  for (int k = 0; k < count; ++k) positions[k] = sum += weights[k];
  const BasicStretch<Doubles> stretch(sum, Doubles{}, splat(span));
  for (int k = 0; k < count; ++k) positions[k] = stretch(positions[k]);
}

// The first particle whose position is strictly above the probe.
PRL_INLINE Indices invert(const Columns<>& positions, int count, Doubles probe) {
  Indices ancestor{};
  for (int k = 0; k < count - 1; ++k) ancestor = positions[k] <= probe ? ancestor + 1 : ancestor;
  return ancestor;
}

PRL_INLINE void draw_uniforms(Group group, int num_samples, Method method, const Draw& draw,
                              Columns<>& uniforms) {
  const Address address = std::get<0>(draw);
  const Index rows_per_seed = std::get<2>(draw);
  const int size = method == kSystematic ? 1 : num_samples;
  if (!rows_per_seed) {
    return with_precision(std::get<1>(draw),
                          [&](auto zero) { group.read(at<decltype(zero)>(address), size, uniforms.data()); });
  }
  const Words states = generate<std::uint64_t>([&](int i) PRL_BODY {
    return row_state(at<Index>(address), rows_per_seed, group.first + std::min(i, group.rows - 1),
                     num_samples);
  });
  const auto uniform = [&](int j) PRL_BODY { return random_uniform<Doubles>(states, std::uint64_t(j)); };
  if (method != kMultinomialSorted) {
    for (int j = 0; j < size; ++j) uniforms[j] = uniform(j);
    return;
  }
  for (int j = 0; j <= size; ++j) uniforms[j] = -log_normal(1 - uniform(j));
  accumulate(uniforms, size + 1, kBelowOne, uniforms);
}

}  // namespace

void ShortRows::resample(Group group, Indices resamples, int num_samples, Method method, const Draw& draw,
                         Index* ancestors) const {
  const auto write = [&](auto ancestor) PRL_BODY {
    group.write(ancestors, num_samples,
                [&](int j) PRL_BODY { return resamples ? ancestor(j) : splat(identity_ancestor(j, count)); });
  };
  if (count == 1) return write([](int) PRL_BODY { return Indices{}; });
  Columns<> uniforms, positions;
  draw_uniforms(group, num_samples, method, draw, uniforms);
  accumulate(weights, count, method == kMultinomial || method == kMultinomialSorted ? 1 : num_samples,
             positions);
  if (method == kSystematic || method == kStratified) {
    return write([&](int j) PRL_BODY {  // j + u can round up to j + 1
      return invert(positions, count,
                    min(double(j) + uniforms[method == kSystematic ? 0 : j], splat((j + 1) * kBelowOne)));
    });
  }
  if (method != kResidual)
    return write([&](int j) PRL_BODY { return invert(positions, count, uniforms[j]); });

  Columns<> copies, remainders;
  Doubles previous{}, certain{};
  for (int k = 0; k < count; previous = positions[k++]) {
    const Doubles length = positions[k] - previous, whole = floor(length);
    copies[k] = certain += whole;
    remainders[k] = length - whole;
  }
  accumulate(remainders, count, 1, positions);
  write([&](int j) PRL_BODY {
    const Doubles slot = splat(double(j));
    return slot < certain ? invert(copies, count, slot) : invert(positions, count, uniforms[j]);
  });
}

}  // namespace prl::PRL_ISA
