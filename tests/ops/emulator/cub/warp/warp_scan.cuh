#pragma once

#include <cub/block/block_scan.cuh>

namespace cub {

template <class T>
using WarpScan = BlockScan<T, 32>;

}  // namespace cub
