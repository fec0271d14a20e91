// particlerl._cpu: a submodule of kernels for each instruction set that this processor can run.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "cpu/density_plan.h"
#include "cpu/kernels.h"
#include "cpu/memory.h"
#include "cpu/program.h"
#include "cpu/replay.h"

namespace prl {
namespace baseline {
extern const Kernels kKernels;
}
namespace avx2 {
extern const Kernels kKernels;
}
namespace avx512 {
extern const Kernels kKernels;
}

// Lets Ctrl-C end a long call.
static void check_signals() {
  const py::gil_scoped_acquire gil;
  if (PyErr_CheckSignals()) throw py::error_already_set();
}

// Takes the members of a `FilterCall` as arguments.
static auto with_call(RunFilter* run) {
  using Addresses = std::vector<Address>;
  return [run](const FilterPlan& plan, Index count, Index time, Index position, Index steps, Index seed,
               int method, bool auxiliary, double threshold, Address thresholds, Addresses tables,
               Addresses start, Addresses last, Addresses every, Address log_likelihood, Address gradients,
               int threads) {
    return run(
        plan,
        {count, time, position, steps, seed, method, auxiliary, threshold, thresholds, std::move(tables),
         std::move(start), std::move(last), std::move(every), log_likelihood, gradients, threads},
        check_signals);
  };
}
}  // namespace prl

PYBIND11_MODULE(_cpu, module) {
  using namespace prl;
  py::class_<DensityPlan>(module, "DensityPlan")
      .def(py::init<int, bool, bool, const std::vector<DensityLoop::Description>&>());

  module.def("replayed", [](py::object launcher, py::object context, py::object maker, py::object has_memory,
                            Address usual_address, py::tuple tensor_types) {
    const auto replayed =
        std::make_shared<Replayed>(launcher, context, maker, has_memory, usual_address, tensor_types);
    return py::cpp_function([replayed](const py::args& args) { return (*replayed)(args); });
  });

  module.def("prefer_huge_pages",
             [](Address data, Index bytes) { prefer_huge_pages(at<char>(data), bytes); });

  module.attr("operations") = kOperationNames;
  py::class_<Program>(module, "Program")
      .def(py::init<const std::array<int, 5>&, const std::vector<int>&, std::vector<double>,
                    const std::array<Program::Code, kLevels>&, std::vector<std::pair<int, int>>, int>());
  py::class_<Stage>(module, "Stage").def(py::init<Program, std::optional<Program>, std::optional<Program>>());
  py::class_<Site>(module, "Site").def(py::init<int, Index, Index, std::vector<Index>, Index>());
  using Arrays = std::vector<FilterPlan::Array>;
  py::class_<FilterPlan>(module, "FilterPlan")
      .def(py::init<bool, Index, std::vector<Stage>, Arrays, std::vector<Site>, Arrays, Arrays, int>());

  py::list instruction_sets;
  const auto offer = [&](const char* name, const Kernels& kernels) {
    const py::call_guard<py::gil_scoped_release> no_gil;
    module.def_submodule(name)
        .def("run_filter", with_call(kernels.run_filter), no_gil)
        .def("all_in_unit_interval", recordable(kernels.all_in_unit_interval), no_gil)
        .def("normalize", recordable(kernels.normalize), no_gil)
        .def("normalize_backward", recordable(kernels.normalize_backward), no_gil)
        .def("resample", recordable(kernels.resample), no_gil)
        .def("step", recordable(kernels.step), no_gil)
        .def("gather", recordable(kernels.gather), no_gil)
        .def("gather_backward", recordable(kernels.gather_backward), no_gil)
        .def("gather_in_place", kernels.gather_in_place, no_gil)
        .def("moment", recordable(kernels.moment), no_gil)
        .def("moment_backward", recordable(kernels.moment_backward), no_gil)
        .def("quantile", recordable(kernels.quantile), no_gil)
        .def("density", recordable(kernels.density), no_gil)
        .def("noise", kernels.noise, no_gil)
        .def("sample", recordable(kernels.sample), no_gil)
        .def("gru", kernels.gru, no_gil)
        .def("gru_backward", kernels.gru_backward, no_gil)
        .def("gaussian", kernels.gaussian, no_gil)
        .def("gaussian_backward", kernels.gaussian_backward, no_gil)
        .def("norm_relu", kernels.norm_relu, no_gil)
        .def("norm_relu_backward", kernels.norm_relu_backward, no_gil);
    instruction_sets.append(name);
  };
  offer("baseline", baseline::kKernels);
#ifdef PRL_X86
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && __builtin_cpu_supports("bmi2")) {
    offer("avx2", avx2::kKernels);
    if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
        __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")) {
      offer("avx512", avx512::kKernels);
    }
  }
#endif
  module.attr("instruction_sets") = instruction_sets;
}
