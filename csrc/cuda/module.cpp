// particlerl._cuda. Python passes addresses as integers, 0 for an absent array.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <array>
#include <cmath>

#include "cuda/kernels.h"

namespace prl::gpu {
namespace {

using Address = std::uintptr_t;
using Addresses = std::vector<Address>;

template <class T = void>
T* at(Address address) {
  return reinterpret_cast<T*>(address);
}

// The leaves that have elements, from the bytes of a particle in each.
std::vector<Leaf> pair_leaves(const std::vector<Index>& bytes, const Address* sources,
                              const Address* targets) {
  std::vector<Leaf> leaves;
  for (std::size_t i = 0; i < bytes.size(); ++i) {
    if (bytes[i]) leaves.push_back({at(sources[i]), at(targets[i]), bytes[i]});
  }
  return leaves;
}

// A call of `normalize`, `resample` or `step`, less its addresses. Python keeps one for each shape.
class Plan {
 public:
  Plan(Index rows, Index count, Index num_samples, int method, bool check, std::array<int, 4> dtypes,
       Index rows_per_seed, int first_result, int last_result, std::vector<Index> leaf_bytes)
      : job_{rows, count, num_samples, Method(method), check},
        first_result_(first_result),
        last_result_(last_result),
        leaf_bytes_(std::move(leaf_bytes)) {
    job_.equal_log_weight = 0 - std::log(double(num_samples));
    job_.log_weights.dtype = Dtype(dtypes[0]), job_.increments.dtype = Dtype(dtypes[1]);
    job_.thresholds.dtype = Dtype(dtypes[2]), job_.uniforms.dtype = Dtype(dtypes[3]);
    job_.rows_per_seed = rows_per_seed;
  }

  Index workspace_size() const {
    const bool is_long = row_size(job_.count, job_.num_samples, job_.method) > kLongestRow;
    return is_long ? gpu::workspace_size(job_.rows, job_.count, job_.num_samples, job_.method) : 0;
  }

  // The addresses are of the five inputs of `step`, the leaves, the results from the first to the last among
  // those of `step`, the new leaves, and the workspace if there is one.
  void run(int device, Address stream, double threshold, const Addresses& addresses) const {
    if (job_.rows == 0) return;
    const Address* const sources = addresses.data() + 5;
    const Address* next = sources + leaf_bytes_.size();
    std::array<Address, 6> results{};
    for (int i = first_result_; i <= last_result_; ++i) results[i] = *next++;
    const std::vector<Leaf> leaves = pair_leaves(leaf_bytes_, sources, next);

    Job job = job_;
    job.threshold = threshold;
    job.log_weights.data = at(addresses[0]), job.increments.data = at(addresses[1]);
    job.thresholds.data = at(addresses[2]), job.uniforms.data = at(addresses[3]);
    job.seeds = at<Index>(addresses[4]);
    job.new_log_weights = at(results[0]), job.normalized = at(results[1]);
    job.log_sum = at(results[2]), job.ess = at(results[3]);
    job.resampled = at<bool>(results[4]), job.ancestors = at<Index>(results[5]);

    const Stream on{device, at(stream)};
    int gathered = 0;
    if (workspace_size()) {
      job.workspace = at<double>(addresses.back());
      step_tiles(job, on);
    } else {
      gathered = step_rows(job, leaves, on);
    }
    gather(job.rows, job.count, job.num_samples, job.ancestors, leaves.data() + gathered,
           leaves.data() + leaves.size(), on);
  }

 private:
  Job job_;
  const int first_result_, last_result_;
  const std::vector<Index> leaf_bytes_;
};

// The addresses are of the ancestors, the leaves and the new leaves.
void call_gather(int device, Address stream, Index rows, Index count, Index num_samples,
                 const std::vector<Index>& bytes, const Addresses& addresses) {
  const std::vector<Leaf> leaves = pair_leaves(bytes, &addresses[1], &addresses[1 + bytes.size()]);
  gather(rows, count, num_samples, at<Index>(addresses[0]), leaves.data(), leaves.data() + leaves.size(),
         {device, at(stream)});
}

}  // namespace
}  // namespace prl::gpu

PYBIND11_MODULE(_cuda, module) {
  using namespace prl;
  using namespace prl::gpu;
  // A launch blocks when the stream's queue is full.
  const pybind11::call_guard<pybind11::gil_scoped_release> no_gil;
  pybind11::class_<Plan>(module, "Plan", pybind11::module_local())
      .def(pybind11::init<Index, Index, Index, int, bool, std::array<int, 4>, Index, int, int,
                          std::vector<Index>>())
      .def("workspace_size", &Plan::workspace_size)
      .def("run", &Plan::run, no_gil);
  module.def("gather", call_gather, no_gil);
  module.def("probe", [](int device, Address stream) { probe({device, at(stream)}); }, no_gil);
}
