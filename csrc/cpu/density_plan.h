// Cuts the loops of `ops/layout.py` into tiles. Python builds a plan once for each signature.
//
// A tile is a block of the split axis with all of the axes inside it. Its elements are taken in rows along
// the last axis, and a table gives each row's offset, so any strides and any broadcast look alike.
#pragma once

#include <tuple>
#include <vector>

#include "cpu/kernels.h"

namespace prl {

constexpr int kDensityTile = 1024;

struct DensityArray {
  int position;  // among the formula's operands or results
  int argument;  // among the addresses that Python passes
  Dtype dtype;
  std::vector<Index> steps;        // from one tile to the next, along each axis up to the split one
  std::vector<Index> row_offsets;  // within a tile
  Index column_stride;
  bool dense;       // a tile is contiguous
  bool constant;    // a tile is a single element, repeated
  bool summed;      // some axis has stride 0
  bool row_by_row;  // row r of a tile has offset r
};

struct DensityLoop {
  using Strides = std::vector<Index>;
  // Sizes, summed axes, (dtype, strides) of each operand, (position, argument, dtype, strides) of each
  // result.
  using Description = std::tuple<std::vector<Index>, std::vector<bool>, std::vector<std::tuple<int, Strides>>,
                                 std::vector<std::tuple<int, int, int, Strides>>>;

  explicit DensityLoop(const Description& description);

  std::vector<Index> tiles;  // along each axis up to the split one
  std::vector<bool> summed;  // of the same axes
  std::vector<int> order;    // the same axes, from the one that changes fastest
  int full_size, last_size;  // the elements of a tile, and of the last one along the split axis
  int columns;
  Index kept_tiles = 1, summed_tiles = 1;
  Index splits;           // of each sum; fixed by the shape, so that the number of threads changes no bit
  Index result_size = 1;  // the elements of a summed result
  Index elements = 1;
  std::vector<DensityArray> operands, results;
};

struct DensityPlan {
  DensityPlan(int kind, bool backward, bool wide, const std::vector<DensityLoop::Description>& loops)
      : kind(Density(kind)), backward(backward), wide(wide), loops(loops.begin(), loops.end()) {}

  Density kind;
  bool backward, wide;
  std::vector<DensityLoop> loops;
};

}  // namespace prl
