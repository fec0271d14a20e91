// Runs a pointwise formula over a `DensityLoop`. Operands that are broadcast, strided or of another dtype
// are staged in the first-level cache, so the formula only ever sees contiguous vectors.
#pragma once

#include <array>

#include "cpu/bfloat16.h"
#include "cpu/density_plan.h"
#include "cpu/math.h"
#include "cpu/memory.h"
#include "cpu/threads.h"

namespace prl::PRL_ISA {

// Calls body with a pointer of the array's type to its element `offset`.
template <class Body>
PRL_INLINE void with_elements(const DensityArray& array, Address address, Index offset, Body body) {
  if (array.dtype == kFloat32) return body(at<float>(address, offset));
  if (array.dtype == kFloat64) return body(at<double>(address, offset));
  body(at<Bfloat16>(address, offset));
}

template <class T>
constexpr Dtype kDtypeOf = sizeof(T) == 4 ? kFloat32 : kFloat64;

// Copies `size` elements of an operand's tile to `tile`, and may write up to a vector past them.
template <class T>
void stage(const DensityArray& array, Address address, Index offset, int columns, int size, T* tile) {
  with_elements(array, address, offset, [&](const auto* data) {
    if (array.constant) return fill(tile, size, T(*data));
    if (array.dense) return void(std::copy_n(data, size, tile));
    const Index stride = array.column_stride, *offsets = array.row_offsets.data();
    const auto for_tile_rows = [&](auto copy) PRL_BODY {
      for (int begin = 0; begin < size; begin += columns) copy(tile + begin, data + *offsets++);
    };
    columns = std::min(columns, size);
    if (stride == 0 && columns <= 4) {
      return for_tile_rows([&](T* to, const auto* from) PRL_BODY {
        const Vector<T, 4> copies = T(*from) - Vector<T, 4>{};
        std::memcpy(to, &copies, sizeof copies);
      });
    }
    if (stride == 0) {
      return for_tile_rows([&](T* to, const auto* from) PRL_BODY {
        for (int i = 0; i < columns; i += kLanes<T>) store(to + i, splat(T(*from)));
      });
    }
    if constexpr (std::is_same_v<decltype(data), const T*>) {
      if (stride == 1 && columns <= 4) {  // a masked load would touch a whole vector's cache lines
        return for_tile_rows([&](T* to, const T* from) PRL_BODY {
          std::memcpy(to, from, 2 * sizeof(T));
          std::memcpy(to + columns - 2, from + columns - 2, 2 * sizeof(T));
        });
      }
      if (stride == 1) {
        return for_tile_rows([&](T* to, const T* from) PRL_BODY {
          for_vectors<T>(columns,
                         [&](Index i, auto lanes) PRL_BODY { store(to + i, load(from + i, lanes)); });
        });
      }
    }
    for_tile_rows([&](T* to, const auto* from) PRL_BODY {
      for (int i = 0; i < columns; ++i) to[i] = from[i * stride];
    });
  });
}

template <class From>
void write_result(const DensityArray& array, Address address, Index offset, const From* values, Index size) {
  with_elements(array, address, offset, [&](auto* data) {
    for (Index i = 0; i < size; ++i) data[i] = std::decay_t<decltype(*data)>(values[i]);
  });
}

constexpr int alternate_lane(int lane, int first) { return 2 * lane + first; }

// Adds a tile's terms, which it overwrites, to the sums that they belong to.
template <class T>
void fold(const DensityArray& array, T* terms, int columns, int size, double* sums) {
  columns = std::min(columns, size);
  const auto for_tile_rows = [&](auto add) PRL_BODY {
    const Index* offsets = array.row_offsets.data();
    for (int begin = 0; begin < size; begin += columns) add(sums + *offsets++, terms + begin);
  };
  if (array.column_stride != 0) {
    return for_tile_rows([&](double* to, const T* from) PRL_BODY {
      for (int i = 0; i < columns; ++i) to[i] += from[i];
    });
  }
  // Adding neighbours halves all short rows at once, with no reduction across lanes.
  for (; columns % 2 == 0 && columns <= 4 * kLanes<T>; columns /= 2, size /= 2) {
    for (int i = 0; i < size; i += 2 * kLanes<T>) {
      const Vector<T> a = load(terms + i), b = load(terms + i + kLanes<T>);
      store(terms + i / 2, shuffle<alternate_lane, 0>(a, b) + shuffle<alternate_lane, 1>(a, b));
    }
  }
  if (columns == 1 && array.row_by_row) {
    for (int i = 0; i < size; ++i) sums[i] += terms[i];
  } else if (columns == 3 && array.row_by_row) {
    for (int i = 0; i < size / 3; ++i) sums[i] += terms[3 * i] + terms[3 * i + 1] + terms[3 * i + 2];
  } else {
    for_tile_rows([&](double* to, const T* from) PRL_BODY {
      Vector<T> sum{};
      for_vectors<T>(columns, [&](Index i, auto lanes) PRL_BODY { sum += load(from + i, lanes); });
      *to += sum_lanes(sum);
    });
  }
}

// One thread's share of a loop. A Formula has kOperands, kResults, apply(operands) -> results, and kLogOf:
// the operand, if any, whose logarithm is appended to the others, computed once while its tile repeats.
template <class T, class Formula>
class DensityWorker {
  static constexpr int kOperands = Formula::kOperands, kResults = Formula::kResults;
  static constexpr int kInputs = kOperands + (Formula::kLogOf >= 0);
  static constexpr int kPadded = kDensityTile + 2 * kLanes<T>;
  static constexpr int kTilesPerFold = 32;  // bounds the terms that are added in single precision

 public:
  DensityWorker(const DensityLoop& loop, const Address* operands, const Address* results)
      : loop_(loop), operands_(operands), results_(results) {
    staged_.fill({-1, 0});
  }

  // A task is one split of the sum for one tile of the kept axes. Split sums go to `partials`, laid out as
  // [result, split, element].
  void run(Index task, double* partials) {
    const Index kept = task / loop_.splits, split = task % loop_.splits;
    const Index begin = loop_.summed_tiles * split / loop_.splits;
    const Index end = loop_.summed_tiles * (split + 1) / loop_.splits;
    const int task_size = locate(kept, 0);
    const int last_row = (task_size - 1) / loop_.columns, last_column = (task_size - 1) % loop_.columns;
    const auto sums_size = [&](const DensityArray& result) {  // the last term belongs to the last sum
      return result.row_offsets[last_row] + last_column * result.column_stride + 1;
    };
    for_summed([&](int r, const DensityArray& result) { fill(sums_[r], sizes_[r] = sums_size(result), 0); });

    for (Index tile = begin; tile < end; ++tile) {
      const int size = tile == 0 ? task_size : locate(kept, tile);
      const bool fresh = (tile - begin) % kTilesPerFold == 0;
      if (fresh) {
        for_summed([&](int r, const DensityArray&) { fill(terms_[r] + size, task_size - size, 0); });
      }
      evaluate(size, fresh);
      if ((tile + 1 - begin) % kTilesPerFold == 0 || tile + 1 == end) {
        for_summed([&](int r, const DensityArray& result) {
          fold(result, terms_[r], loop_.columns, task_size, sums_[r]);
        });
      }
    }
    for_summed([&](int r, const DensityArray& result) {
      const Index offset = offsets_[kOperands + r];
      if (loop_.splits == 1)
        return write_result(result, results_[result.argument], offset, sums_[r], sizes_[r]);
      std::copy_n(sums_[r], sizes_[r], partials + (r * loop_.splits + split) * loop_.result_size + offset);
    });
  }

 private:
  template <class Body>
  PRL_INLINE void for_summed(Body body) const {
    for (int r = 0; r < int(loop_.results.size()); ++r) {
      if (loop_.results[r].summed) body(r, loop_.results[r]);
    }
  }

  // Sets each array's offset to that of a tile, and returns the tile's size.
  int locate(Index kept, Index summed) {
    const int split = int(loop_.tiles.size()) - 1;
    int size = loop_.full_size;
    offsets_.fill(0);
    for (const int axis : loop_.order) {
      Index& rest = loop_.summed[axis] ? summed : kept;
      const Index tiles = loop_.tiles[axis], index = rest < tiles ? rest : rest % tiles;
      rest = rest < tiles ? 0 : rest / tiles;
      if (axis == split && index == tiles - 1) size = loop_.last_size;
      for (int i = 0; i < kOperands; ++i) offsets_[i] += index * loop_.operands[i].steps[axis];
      for (size_t r = 0; r < loop_.results.size(); ++r)
        offsets_[kOperands + r] += index * loop_.results[r].steps[axis];
    }
    return size;
  }

  void evaluate(int size, bool fresh) {
    std::array<const T*, kInputs> from;
    for (int i = 0; i < kOperands; ++i) {
      const DensityArray& operand = loop_.operands[i];
      const bool direct = operand.dense && operand.dtype == kDtypeOf<T>;
      from[i] = direct ? at<T>(operands_[i], offsets_[i]) : inputs_[i];
      if (staged_[i].first == offsets_[i] && staged_[i].second >= size) continue;
      staged_[i] = {offsets_[i], size};
      if (!direct) stage(operand, operands_[i], offsets_[i], loop_.columns, size, inputs_[i]);
      if (i != Formula::kLogOf) continue;
      T* logs = inputs_[kInputs - 1];
      if (operand.constant) {
        fill(logs, size, log(splat(*from[i]))[0]);
      } else {
        for_vectors<T>(
            size, [&](Index j, auto lanes) PRL_BODY { store(logs + j, log(load(from[i] + j, lanes, 1))); });
      }
    }
    if constexpr (Formula::kLogOf >= 0) from[kOperands] = inputs_[kOperands];

    std::array<T*, kResults> to{};
    std::array<bool, kResults> adds{};
    for (size_t r = 0; r < loop_.results.size(); ++r) {
      const DensityArray& result = loop_.results[r];
      const bool direct = !result.summed && result.dtype == kDtypeOf<T>;
      to[result.position] = direct ? at<T>(results_[result.argument], offsets_[kOperands + r]) : terms_[r];
      adds[result.position] = result.summed && !fresh;
    }
    apply(from, to, adds, size);
    for (size_t r = 0; r < loop_.results.size(); ++r) {
      const DensityArray& result = loop_.results[r];
      if (result.summed || result.dtype == kDtypeOf<T>) continue;
      write_result(result, results_[result.argument], offsets_[kOperands + r], terms_[r], size);
    }
  }

  PRL_INLINE static void apply(const std::array<const T*, kInputs> from, const std::array<T*, kResults> to,
                               const std::array<bool, kResults> adds, int size) {
    for_vectors<T>(size, [&](Index j, auto lanes) PRL_BODY {
      Vector<T> inputs[kInputs], outputs[kResults];
#pragma GCC unroll 8
      for (int i = 0; i < kInputs; ++i) inputs[i] = load(from[i] + j, lanes, 1);
      Formula::apply(inputs, outputs);
#pragma GCC unroll 8
      for (int r = 0; r < kResults; ++r) {
        if (to[r]) store(to[r] + j, adds[r] ? load(to[r] + j, lanes) + outputs[r] : outputs[r], lanes);
      }
    });
  }

  const DensityLoop& loop_;
  const Address *operands_, *results_;
  std::array<Index, kOperands + kResults> offsets_;
  std::array<std::pair<Index, int>, kOperands> staged_;  // the offset and size of what `inputs_` holds
  std::array<Index, kResults> sizes_;
  alignas(64) T inputs_[kInputs][kPadded];
  alignas(64) T terms_[kResults][kPadded];
  alignas(64) double sums_[kResults][kDensityTile];
};

template <class T, class Formula>
void run_loop(const DensityLoop& loop, const Address* operands, const Address* results, int threads) {
  Scratch<double> scratch;
  double* partials =
      loop.splits == 1 ? nullptr : scratch.reserve(loop.results.size() * loop.splits * loop.result_size);
  const Index tasks = loop.kept_tiles * loop.splits;
  for_ranges(tasks, loop.elements / tasks * Formula::kOperands / 4 + 1, threads, [&](Index begin, Index end) {
    DensityWorker<T, Formula> worker(loop, operands, results);
    for (Index task = begin; task < end; ++task) worker.run(task, partials);
  });
  if (!partials) return;
  for (const DensityArray& result : loop.results) {
    if (result.summed) {
      for (Index split = 1; split < loop.splits; ++split) {
        for (Index i = 0; i < loop.result_size; ++i) partials[i] += partials[split * loop.result_size + i];
      }
      write_result(result, results[result.argument], 0, partials, loop.result_size);
    }
    partials += loop.splits * loop.result_size;
  }
}

}  // namespace prl::PRL_ISA
