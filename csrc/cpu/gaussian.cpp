// A network's outputs [rows, 2 size] as a Gaussian: the first half is the mean, and the softplus of the
// second, plus `floor`, is the variance.
#include "cpu/bfloat16.h"
#include "cpu/kernels.h"
#include "cpu/math.h"
#include "cpu/threads.h"

namespace prl::PRL_ISA {
namespace {

// Calls body(offset in the outputs, offset in the mean and the deviation, lanes).
template <class Body>
void for_entries(Index rows, Index size, int threads, Body body) {
  for_ranges(rows, 2 * (size + kLanes<float>), threads, [=](Index begin, Index end) {
    for (Index row = begin; row < end; ++row) {
      for_vectors<float>(
          size, [=](Index i, auto lanes) PRL_BODY { body(2 * row * size + i, row * size + i, lanes); });
    }
  });
}

}  // namespace

void gaussian(bool narrow, Index rows, Index size, float floor, Address outputs, Address mean, Address std,
              int threads) {
  with_storage(narrow, [&](auto zero) {
    const auto* from = at<decltype(zero)>(outputs);
    for_entries(rows, size, threads, [=](Index first, Index i, auto lanes) PRL_BODY {
      const Floats x = read(from + first + size, lanes);
      const Floats softplus = max(Floats{}, x) + log1p_unit(exp(min(x, -x)));
      write(at<float>(mean) + i, read(from + first, lanes), lanes);
      write(at<float>(std) + i, sqrt(softplus + floor), lanes);
    });
  });
}

// d std / dx = sigmoid(x) / (2 std).
void gaussian_backward(bool narrow, Index rows, Index size, Address outputs, Address std, Address grad_mean,
                       Address grad_std, Address grad, int threads) {
  with_storage(narrow, [&](auto zero) {
    using T = decltype(zero);
    for_entries(rows, size, threads, [=](Index first, Index i, auto lanes) PRL_BODY {
      const Floats slope =
          sigmoid(read(at<T>(outputs) + first + size, lanes)) / (2 * load(at<float>(std) + i, lanes, 1));
      write(at<T>(grad) + first, read(at<float>(grad_mean) + i, lanes), lanes);
      write(at<T>(grad) + first + size, read(at<float>(grad_std) + i, lanes) * slope, lanes);
    });
  });
}

}  // namespace prl::PRL_ISA
