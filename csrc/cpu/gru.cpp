// The pointwise part of a GRU cell, whose input is partly shared by the `count` rows of a group:
//
//   r, u = sigmoid(gates + shared[:2H])    n = tanh(own + shared[2H:] + r recurrent)    h' = n + u (h - n)
#include "cpu/bfloat16.h"
#include "cpu/kernels.h"
#include "cpu/math.h"
#include "cpu/threads.h"

namespace prl::PRL_ISA {
namespace {

// One vector of one row.
struct Unit {
  Floats reset, update, candidate, recurrent, state;
};

// Calls body(group, column, lanes, unit) for each vector of columns, where unit(row) evaluates the gates.
template <class T, class Body>
void for_columns(const GruArrays& arrays, Index groups, Index size, Index cycles, int threads, Body body) {
  const T *gates = at<T>(arrays[0]), *recurrent = at<T>(arrays[1]), *own = at<T>(arrays[2]);
  const float* state = at<float>(arrays[4]);
  for_ranges(groups, cycles, threads, [=](Index begin, Index end) {
    for (Index group = begin; group < end; ++group) {
      for_vectors<float>(size, [=](Index i, auto lanes) PRL_BODY {
        const T* shared = at<T>(arrays[3], group * 3 * size + i);
        const Floats to_reset = read(shared, lanes), to_update = read(shared + size, lanes);
        const Floats to_candidate = read(shared + 2 * size, lanes);
        body(group, i, lanes, [=](Index row) PRL_BODY {
          const Index k = row * size + i, gate = k + row * size;
          const Floats reset = sigmoid(read(gates + gate, lanes) + to_reset);
          const Floats past = read(recurrent + k, lanes);
          const Floats input = own ? read(own + k, lanes) + to_candidate : to_candidate;
          return Unit{reset, sigmoid(read(gates + gate + size, lanes) + to_update),
                      2 * sigmoid(2 * (input + reset * past)) - 1, past, read(state + k, lanes)};
        });
      });
    }
  });
}

}  // namespace

void gru(bool narrow, Index groups, Index count, Index size, const GruArrays& inputs, Address next,
         int threads) {
  with_storage(narrow, [&](auto zero) {
    const auto body = [=](Index group, Index i, auto lanes, auto unit) PRL_BODY {
      for (Index row = group * count; row < (group + 1) * count; ++row) {
        const Unit u = unit(row);
        write(at<float>(next) + row * size + i, u.candidate + u.update * (u.state - u.candidate), lanes);
      }
    };
    for_columns<decltype(zero)>(inputs, groups, size, 3 * count * size, threads, body);
  });
}

void gru_backward(bool narrow, Index groups, Index count, Index size, const GruArrays& inputs, Address grad,
                  const GruArrays& grads, int threads) {
  with_storage(narrow, [&](auto zero) {
    using T = decltype(zero);
    T *gates = at<T>(grads[0]), *recurrent = at<T>(grads[1]), *own = at<T>(grads[2]);
    T* shared = at<T>(grads[3]);
    float* state = at<float>(grads[4]);
    const auto body = [=](Index group, Index i, auto lanes, auto unit) PRL_BODY {
      Floats sums[3] = {};
      for (Index row = group * count; row < (group + 1) * count; ++row) {
        const Unit u = unit(row);
        const Index k = row * size + i, gate = k + row * size;
        const Floats next = read(at<float>(grad) + k, lanes), fresh = next * (1 - u.update);
        const Floats candidate = fresh * (1 - u.candidate * u.candidate), past = candidate * u.reset;
        const Floats reset = past * u.recurrent * (1 - u.reset);
        const Floats update = fresh * u.update * (u.state - u.candidate);
        write(gates + gate, reset, lanes);
        write(gates + gate + size, update, lanes);
        write(recurrent + k, past, lanes);
        if (own) write(own + k, candidate, lanes);
        write(state + k, next * u.update, lanes);
        sums[0] += reset, sums[1] += update, sums[2] += candidate;
      }
      for (int part = 0; part < 3; ++part) write(shared + (group * 3 + part) * size + i, sums[part], lanes);
    };
    for_columns<T>(inputs, groups, size, 4 * count * size, threads, body);
  });
}

}  // namespace prl::PRL_ISA
