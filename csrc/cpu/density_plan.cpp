#include "cpu/density_plan.h"

#include <algorithm>

namespace prl {

DensityLoop::DensityLoop(const Description& description) {
  const std::vector<Index>& sizes = std::get<0>(description);
  const std::vector<bool>& summed_axes = std::get<1>(description);
  const int last = int(sizes.size()) - 1;
  int split = last;
  Index inner = 1;
  for (; split > 0 && inner * sizes[split] <= kDensityTile; --split) inner *= sizes[split];
  Index block = std::min(sizes[split], kDensityTile / inner);
  for (int axis = split; axis >= 0; --axis) order.push_back(axis);

  // Each row of a transposed tile has a cache line and a page of its own. So such a tile has few rows, and
  // the next is its neighbour along another axis, which finds them again.
  constexpr Index kFarApart = 16, kMostScattered = 64;
  const auto& given = std::get<2>(description);
  if (split && std::any_of(given.begin(), given.end(), [&](const auto& operand) {
        const Strides& strides = std::get<1>(operand);
        return strides[split] >= kFarApart * inner && strides[split] > strides[split - 1];
      })) {
    block = std::min(block, kMostScattered);
    std::swap(order[0], order[1]);
  }

  tiles.assign(sizes.begin(), sizes.begin() + split + 1);
  tiles[split] = ceil_div(sizes[split], block);
  summed.assign(summed_axes.begin(), summed_axes.begin() + split + 1);
  full_size = int(block * inner);
  last_size = int((sizes[split] - (tiles[split] - 1) * block) * inner);
  columns = int(split == last ? block : sizes[last]);
  for (int axis = 0; axis <= last; ++axis) {
    elements *= sizes[axis];
    if (!summed_axes[axis]) result_size *= sizes[axis];
    if (axis <= split) (summed[axis] ? summed_tiles : kept_tiles) *= tiles[axis];
  }
  constexpr Index kTasks = 128, kTilesPerTask = 8;
  splits = std::max<Index>(std::min(kTasks / kept_tiles, summed_tiles / kTilesPerTask), 1);

  const auto describe = [&](int position, int argument, int dtype, const Strides& strides) {
    DensityArray array{position, argument, Dtype(dtype), {}, {}, strides[last], false, false, false, true};
    array.steps.assign(strides.begin(), strides.begin() + split + 1);
    array.steps[split] *= block;
    array.dense = strides[last] == 1;
    array.constant = strides[last] == 0;
    array.summed = std::count(strides.begin(), strides.end(), 0) > 0;
    for (Index row = 0; row < full_size / columns; ++row) {
      Index offset = 0, rest = row;
      for (int axis = last - 1; axis >= split; rest /= sizes[axis--])
        offset += rest % sizes[axis] * strides[axis];
      array.row_offsets.push_back(offset);
      array.dense &= offset == row * columns;
      array.constant &= offset == 0;
      array.row_by_row &= offset == row;
    }
    return array;
  };
  for (const auto& [dtype, strides] : std::get<2>(description)) {
    operands.push_back(describe(int(operands.size()), int(operands.size()), dtype, strides));
  }
  for (const auto& [position, argument, dtype, strides] : std::get<3>(description)) {
    results.push_back(describe(position, argument, dtype, strides));
  }
}

}  // namespace prl
