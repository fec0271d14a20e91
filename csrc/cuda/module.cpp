// particlerl._cuda. Python passes addresses as integers, 0 for an absent array.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <cmath>
#include <tuple>

#include "cuda/kernels.h"

namespace prl::gpu {
namespace {

void step(const Job& job, const std::vector<Leaf>& leaves, Stream stream) {
  if (job.rows == 0) return;
  int gathered = 0;
  if (job.workspace) {
    step_tiles(job, stream);
  } else {
    gathered = step_rows(job, leaves, stream);
  }
  gather(job.rows, job.count, job.num_samples, job.ancestors, leaves.data() + gathered,
         leaves.data() + leaves.size(), stream);
}

using Address = std::uintptr_t;
using Typed = std::pair<Address, int>;
using Leaves = std::vector<std::tuple<Address, Address, Index>>;

template <class T = void>
T* at(Address address) {
  return reinterpret_cast<T*>(address);
}

Floats floats(Typed array) { return {at(array.first), Dtype(array.second)}; }

std::vector<Leaf> convert(const Leaves& leaves) {
  std::vector<Leaf> result;
  for (const auto& [source, target, bytes] : leaves) result.push_back({at(source), at(target), bytes});
  return result;
}

void call_step(int device, Address stream, Index rows, Index count, Index num_samples, int method, bool check,
               double threshold, Typed log_weights, Typed increments, Typed thresholds, Typed uniforms,
               Address seeds, Index rows_per_seed, Address new_log_weights, Address normalized,
               Address log_sum, Address ess, Address resampled, Address ancestors, Address workspace,
               const Leaves& leaves) {
  step({rows,
        count,
        num_samples,
        Method(method),
        check,
        threshold,
        0 - std::log(double(num_samples)),
        floats(log_weights),
        floats(increments),
        floats(thresholds),
        floats(uniforms),
        at<Index>(seeds),
        rows_per_seed,
        at(new_log_weights),
        at(normalized),
        at(log_sum),
        at(ess),
        at<bool>(resampled),
        at<Index>(ancestors),
        at<double>(workspace)},
       convert(leaves), {device, at(stream)});
}

void call_gather(int device, Address stream, Index rows, Index count, Index num_samples, Address ancestors,
                 const Leaves& leaves) {
  const std::vector<Leaf> all = convert(leaves);
  gather(rows, count, num_samples, at<Index>(ancestors), all.data(), all.data() + all.size(),
         {device, at(stream)});
}

}  // namespace
}  // namespace prl::gpu

PYBIND11_MODULE(_cuda, module) {
  using namespace prl;
  module.def("workspace_size", [](Index rows, Index count, Index num_samples, int method) {
    const bool is_long = gpu::row_size(count, num_samples, Method(method)) > gpu::kLongestRow;
    return is_long ? gpu::workspace_size(rows, count, num_samples, Method(method)) : 0;
  });
  // A launch blocks when the stream's queue is full.
  const pybind11::call_guard<pybind11::gil_scoped_release> no_gil;
  module.def("step", gpu::call_step, no_gil);
  module.def("gather", gpu::call_gather, no_gil);
  module.def("probe", [](int device, gpu::Address stream) { gpu::probe({device, gpu::at(stream)}); }, no_gil);
}
