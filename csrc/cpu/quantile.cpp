// Weighted quantiles by selection, which takes a few passes over the particles where a sort takes log K.
#include <algorithm>
#include <utility>

#include "cpu/kernels.h"
#include "cpu/math.h"
#include "cpu/memory.h"
#include "cpu/threads.h"

namespace prl::PRL_ISA {
namespace {

template <class T>
struct Particle {
  T value, weight;
  Index index;

  // The order of a stable sort from the largest down, so that all back ends pick the same of equal values.
  bool precedes(const Particle& other) const {
    return (value > other.value) | ((value == other.value) & (index < other.index));
  }
};

// Asks for the first particle whose cumulative weight is strictly above `weight`.
struct Probe {
  double weight;
  Index position;  // among the results
};

// The median of three at random, which no order of the values that occurs in practice makes a poor pivot.
template <class T>
Particle<T>* choose_pivot(Particle<T>* begin, Particle<T>* end, std::uint64_t& random) {
  const auto any = [&] {
    random = random * 6364136223846793005u + 1442695040888963407u;
    return begin + Index(double(random >> 12) * 0x1p-52 * double(end - begin));
  };
  Particle<T>*a = any(), *b = any(), *c = any();
  const bool a_first = a->precedes(*b);
  return a_first == b->precedes(*c) ? b : a_first == a->precedes(*c) ? c : a;
}

// Moves the particles that precede the pivot before it, with no branch. Adds their weight, and returns it.
template <class T>
Particle<T>* partition(Particle<T>* begin, Particle<T>* end, Particle<T>* chosen, double& weight) {
  const Particle<T> pivot = std::exchange(*chosen, *--end);
  double sum = 0;
  for (Particle<T>* each = begin; each < end; ++each) {
    const int precedes = each->precedes(pivot);
    sum += each->weight * T(precedes);
    std::swap(*each, *begin);
    begin += precedes;
  }
  *end = *begin, *begin = pivot;
  weight += sum;
  return begin;
}

// Calls found(probe, particle) for each of the sorted probes. The particles before these weigh `before`.
template <class T, class Found>
void select(Particle<T>* begin, Particle<T>* end, const Probe* first, const Probe* last, double before,
            std::uint64_t& random, const Found& found) {
  while (first < last) {
    double weight = before;
    Particle<T>* const pivot = partition(begin, end, choose_pivot(begin, end, random), weight);
    const Probe* next = first;
    while (next < last && next->weight < weight && begin < pivot) ++next;
    select(begin, pivot, first, next, before, random, found);
    begin = pivot + 1, before = weight + pivot->weight;
    // The last particle takes the probes that rounding has left over.
    for (first = next; first < last && (first->weight < before || begin == end); ++first)
      found(*first, *pivot);
  }
}

// Writes the weights relative to the largest, and returns their sum, which is NaN in a bad row.
template <class T>
double weigh(const T* log_weights, Index count, T* weights) {
  T top = -kInfinity<T>;
  for (Index k = 0; k < count; ++k) top = std::max(top, log_weights[k]);
  for_vectors<T>(count, [&](Index k, auto lanes) PRL_BODY {
    store(weights + k, exp(load(log_weights + k, lanes, top) - top), lanes);
  });
  double total = 0;
  for (Index k = 0; k < count; ++k) total += weights[k];
  return total;
}

// Each column is one element of the event in one row.
template <class T>
void select_columns(Index begin, Index end, Index count, Index width, Index levels, Index rows_per_set,
                    const double* shares, const T* log_weights, const T* values, Index* picks, T* results) {
  Scratch<T> weights_memory;
  Scratch<Particle<T>> particles_memory;
  Scratch<Probe> probes_memory;
  T* const weights = weights_memory.reserve(count);
  Particle<T>* const particles = particles_memory.reserve(count);
  Probe* const probes = probes_memory.reserve(levels);

  for (Index row = begin / width; row * width < end; ++row) {
    const T* const row_log_weights = log_weights + row * count;
    const double total = weigh(row_log_weights, count, weights);
    const bool good = total == total;
    for (Index q = 0; q < levels; ++q) probes[q] = {shares[row / rows_per_set * levels + q] * total, q};
    if (good) std::sort(probes, probes + levels, [](Probe x, Probe y) { return x.weight < y.weight; });

    for (Index column = std::max(begin, row * width); column < std::min(end, (row + 1) * width); ++column) {
      const T* value = values + row * count * width + (column - row * width);
      Particle<T>* live = particles;
      bool spoiled = !good;
      for (Index k = 0; k < count; ++k, value += width) {
        *live = {*value, weights[k], k};
        live += weights[k] > 0;
        spoiled |= (*value != *value) & (row_log_weights[k] > -kInfinity<T>);
      }
      const auto found = [&](Probe probe, Particle<T> particle) {
        picks[column * levels + probe.position] = particle.index;
        results[column * levels + probe.position] = particle.value;
      };
      if (spoiled) {
        for (Index q = 0; q < levels; ++q) found(probes[q], {kNan<T>, 0, 0});
      } else {
        std::uint64_t random = 0;
        select(particles, live, probes, probes + levels, 0.0, random, found);
      }
    }
  }
}

}  // namespace

void quantile(bool wide, Index rows, Index count, Index width, Index levels, Index rows_per_set,
              Address probes, Address log_weights, Address values, Address results, Address picks,
              int threads) {
  with_precision(wide, [&](auto zero) {
    using T = decltype(zero);
    for_ranges(rows * width, 200 + 16 * count, threads, [&](Index begin, Index end) {
      select_columns(begin, end, count, width, levels, rows_per_set, at<double>(probes), at<T>(log_weights),
                     at<T>(values), at<Index>(picks), at<T>(results));
    });
  });
}

}  // namespace prl::PRL_ISA
