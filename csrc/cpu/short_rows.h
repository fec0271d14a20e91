// Rows of a few particles, one row to a lane. Along such a row a vector would be mostly empty, and the time
// would go to reductions across lanes. The arithmetic is in double, and sums run in order along the row.
#pragma once

#include <array>

#include "common/normalize.h"
#include "common/random.h"
#include "cpu/cdf.h"
#include "cpu/kernels.h"
#include "cpu/math.h"
#include "cpu/threads.h"

namespace prl::PRL_ISA {

constexpr int kShort = 2 * kDoubles + 2;  // the longest short row

template <class V = Doubles>
using Columns = std::array<V, kShort + 1>;

// The consecutive rows that fill one vector.
struct Group {
  Index first;
  int rows;

  // Spare lanes, and all of an absent matrix, read as zeros.
  template <class T>
  PRL_INLINE void read(const T* matrix, int count, Doubles* columns) const {
    if (!matrix) return void(std::fill_n(columns, count, Doubles{}));
    const T* from = matrix + first * count;
    if (count == 1 && rows == kDoubles) return void(*columns = load_as<double>(from));
    alignas(64) T transposed[kShort][kDoubles];
    for (int k = 0; k < count; ++k) {
      for_lanes([&](int i) PRL_BODY { transposed[k][i] = from[scalar(i * count + k)]; });
      for (int i = rows; i < kDoubles; ++i) transposed[k][i] = 0;
    }
    for (int k = 0; k < count; ++k) columns[k] = load_as<double>(transposed[k]);
  }

  template <class T>
  PRL_INLINE Doubles read(const T* one_for_each_row) const {
    Doubles column;
    read(one_for_each_row, 1, &column);
    return column;
  }

  // Writes column(k) for each k.
  template <class T, class Column>
  PRL_INLINE void write(T* matrix, int count, Column column) const {
    T* to = matrix + first * count;
    if (count == 1 && rows == kDoubles) return store_as(to, column(0));
    alignas(64) T transposed[kShort][kDoubles];
    for (int k = 0; k < count; ++k) store_as(transposed[k], column(k));
    for (int k = 0; k < count; ++k) {
      for_lanes([&](int i) PRL_BODY { to[scalar(i * count + k)] = transposed[k][i]; });
    }
  }

  template <class T>
  PRL_INLINE void write(T* one_for_each_row, Doubles column) const {
    write(one_for_each_row, 1, [=](int) PRL_BODY { return column; });
  }

  template <class Body>
  PRL_INLINE void for_lanes(Body body) const {
    if (rows == kDoubles) {
#pragma GCC unroll 8
      for (int i = 0; i < kDoubles; ++i) body(i);
    } else {
      for (int i = 0; i < rows; ++i) body(i);
    }
  }
};

// Calls body(group) for all rows; an element takes about `cycles`.
template <class Body>
PRL_INLINE void for_groups(Index rows, Index count, int cycles, int threads, const Body& body) {
  for_ranges(ceil_div(rows, kDoubles), (count + 1) * cycles * kDoubles, threads, [&](Index begin, Index end) {
    for (Index first = begin * kDoubles; first < end * kDoubles; first += kDoubles) {
      body(Group{first, int(std::min<Index>(kDoubles, rows - first))});
    }
  });
}

// What `Row` is for a long row.
struct ShortRows {
  template <class T>
  PRL_INLINE ShortRows(Group group, const T* log_weights, int count) : count(count) {
    group.read(log_weights, count, values.data());
    weigh();
  }

  // Adds increments to the log-weights, and returns the constant that it has subtracted from the sums.
  template <class T>
  PRL_INLINE Doubles reweigh(Group group, const T* log_increments) {
    Columns<> increments;
    group.read(log_increments, count, increments.data());
    const Doubles base = top_of([&](int k) PRL_BODY { return add_increment(values[k], increments[k]); });
    for (int k = 0; k < count; ++k) values[k] = add_increment_centred(values[k], increments[k], base);
    weigh();
    return base;
  }

  PRL_INLINE Doubles log_total() const { return total == 0 ? splat(-kInfinity<double>) : log(total); }
  PRL_INLINE Doubles ess() const { return effective_sample_size(total, squares, count); }
  PRL_INLINE Doubles normalized(int k, Doubles log_total) const {
    return normalized_log_weight(values[k], top, -log_total);
  }

  // Writes the ancestors of the rows that `resamples` marks, and the identity for the others.
  void resample(Group group, Indices resamples, int num_samples, Method method, const Draw& draw,
                Index* ancestors) const;

  const int count;
  Doubles top, total, squares;
  Columns<> values, weights;

 private:
  template <class Value>
  PRL_INLINE Doubles top_of(Value value) const {
    Doubles largest = splat(-kInfinity<double>);
    for (int k = 0; k < count; ++k) largest = max(value(k), largest);
    return largest == -kInfinity<double> ? Doubles{} : largest;
  }

  PRL_INLINE void weigh() {
    top = top_of([&](int k) PRL_BODY { return values[k]; });
    total = squares = Doubles{};
    for (int k = 0; k < count; ++k) {
      weights[k] = exp(values[k] - top, kNegligible<double>);
      total += weights[k];
      squares += weights[k] * weights[k];
    }
  }
};

}  // namespace prl::PRL_ISA
