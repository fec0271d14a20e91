// Records what a launcher in Python does, and replays it, as a CUDA graph does for a GPU.
//
// A small call spends most of its time in its launcher: on working out shapes, testing layouts and converting
// arguments. All of that follows from the call's signature, which is its numbers and strings, and its
// tensors' dtypes, shapes, strides and sharing. So the second call with a signature is recorded, and later
// ones only allocate the same results and run the same kernels on the new addresses.
//
// A launcher may depend on its tensors' values only through what the kernels return, and must leave their
// results as they are. If a kernel returns something new, the launcher runs after all. A call is not
// replayed if a kernel is given a copy, or no kernel is given one of the results.
#pragma once

#include <pybind11/pybind11.h>

#include <algorithm>
#include <functional>
#include <memory>
#include <string>
#include <unordered_map>

#include "cpu/dlpack.h"
#include "cpu/kernels.h"

namespace prl {

namespace py = pybind11;

// A kernel's argument with each address in it replaced by change(address).
struct Readdress {
  const std::function<Address(Address)>& change;

  Address operator()(Address address) const { return address ? change(address) : 0; }

  template <class T>
  const T& operator()(const T& other) const {
    return other;
  }

  template <class... T>
  std::tuple<T...> operator()(const std::tuple<T...>& items) const {
    return std::apply([&](const T&... item) { return std::tuple<T...>((*this)(item)...); }, items);
  }

  template <class A, class B>
  std::pair<A, B> operator()(const std::pair<A, B>& items) const {
    return {(*this)(items.first), (*this)(items.second)};
  }

  template <class T>
  std::vector<T> operator()(std::vector<T> const& items) const {
    std::vector<T> result(items.size());
    std::transform(items.begin(), items.end(), result.begin(), *this);
    return result;
  }
};

// One call of a kernel.
struct Launch {
  virtual ~Launch() = default;
  virtual void rewrite(Readdress readdress) = 0;
  // Returns whether the kernel returned what it did when it was recorded.
  virtual bool run(Readdress readdress) const = 0;
};

template <class Result, class... Args>
struct KernelLaunch final : Launch {
  KernelLaunch(Result (*kernel)(Args...), Index returned, Args... args)
      : kernel(kernel), returned(returned), args(args...) {}

  static Index call(Result (*kernel)(Args...), Args... args) {
    if constexpr (std::is_void_v<Result>) {
      return kernel(args...), 0;
    } else {
      return kernel(args...);
    }
  }

  void rewrite(Readdress readdress) override { args = readdress(args); }

  bool run(Readdress readdress) const override {
    return returned == std::apply([&](const auto&... arg) { return call(kernel, readdress(arg)...); }, args);
  }

  Result (*kernel)(Args...);
  Index returned;
  std::tuple<std::decay_t<Args>...> args;
};

using Launches = std::vector<std::unique_ptr<Launch>>;

// Where this thread's launches are being recorded, if they are.
inline thread_local Launches* recorded_launches = nullptr;

// The kernel as Python calls it.
template <class Result, class... Args>
auto recordable(Result (*kernel)(Args...)) {
  return [kernel](Args... args) {
    using Recorded = KernelLaunch<Result, Args...>;
    const Index returned = Recorded::call(kernel, args...);
    if (recorded_launches)
      recorded_launches->push_back(std::make_unique<Recorded>(kernel, returned, args...));
    return Result(returned);
  };
}

// A launcher, which takes its arguments by position and returns a tuple of new tensors.
class Replayed {
 public:
  // `context()` returns a tuple of whatever else the launcher reads. `maker(tensor)` returns a function that
  // allocates one like it. `has_memory(tensor)` is asked of one whose address is below `usual_address`.
  Replayed(py::object launcher, py::object context, py::object maker, py::object has_memory,
           Address usual_address, py::tuple tensor_types)
      : launcher_(launcher),
        context_(context),
        maker_(maker),
        has_memory_(has_memory),
        usual_address_(usual_address),
        tensor_types_(tensor_types),
        is_neg_(tensor_types[0].attr("is_neg")),
        is_conj_(tensor_types[0].attr("is_conj")),
        exchange_(py::capsule(tensor_types[0].attr("__dlpack_c_exchange_api__"))
                      .get_pointer<const dlpack::Exchange>()) {
    if (exchange_->major_version != dlpack::kMajorVersion)
      throw py::import_error("this torch has a version of DLPack that particlerl does not know");
  }

  py::object operator()(const py::args& args) {
    if (args.size() > kMostArguments) return launch(args);
    Call call;
    call.signature.reserve(256);
    call.addresses.reserve(16);
    for (const py::handle item : py::tuple(context_())) {
      if (!add_constant(call, item)) call.add(item.ptr());
    }
    for (const py::handle arg : args) {
      if (!add_constant(call, arg) && !add_tensor(call, arg)) return launch(args);
    }
    const auto found = recordings_.find(call.signature);
    if (found == recordings_.end()) {  // a signature that never comes again is not worth recording
      if (recordings_.size() >= kMostSignatures) recordings_.clear();
      recordings_.emplace(call.signature, nullptr);
      return launch(args);
    }
    // Another thread may clear the table as soon as any Python runs, so the recording is held by value.
    const std::shared_ptr<const Recording> recording = found->second;
    if (!recording) return record(call, args);
    py::object results = recording->makers.empty() ? py::object() : replay(call, *recording);
    return results ? results : launch(args);
  }

 private:
  static constexpr std::size_t kMostSignatures = 1024, kMostArguments = 256;

  struct Call {
    std::string signature;
    std::vector<Address> addresses;  // of the arguments that are tensors, and then of the results

    std::size_t index_of(Address address) const {
      return std::find(addresses.begin(), addresses.end(), address) - addresses.begin();
    }

    template <class T>
    void add(const T& value) {
      add(&value, 1);
    }

    template <class T>
    void add(const T* values, std::size_t count) {
      signature.append(reinterpret_cast<const char*>(values), count * sizeof(T));
    }
  };

  // In its launches, address i + 1 stands for `Call::addresses[i]`. One with no makers cannot be replayed.
  struct Recording {
    std::vector<py::object> makers;
    Launches launches;
  };

  static py::object owned(PyObject* result) {
    if (!result) throw py::error_already_set();
    return py::reinterpret_steal<py::object>(result);
  }

  static bool holds(const py::object& predicate, py::handle tensor) {
    return owned(PyObject_CallOneArg(predicate.ptr(), tensor.ptr())).ptr() == Py_True;
  }

  py::object launch(const py::args& args) const {
    return owned(PyObject_Call(launcher_.ptr(), args.ptr(), {}));
  }

  // Adds the type of any argument, and the value of a constant. Returns whether it is one.
  static bool add_constant(Call& call, py::handle arg) {
    PyObject* const object = arg.ptr();
    call.add(Py_TYPE(object));
    if (object == Py_None || PyBool_Check(object)) {
      call.add(object == Py_True);
    } else if (PyLong_CheckExact(object)) {
      int overflow;
      call.add(PyLong_AsLongLongAndOverflow(object, &overflow));
      return !overflow;
    } else if (PyFloat_CheckExact(object)) {
      call.add(PyFloat_AS_DOUBLE(object));
    } else if (PyUnicode_CheckExact(object)) {
      const auto text = arg.cast<std::string_view>();
      call.add(text.size());
      call.add(text.data(), text.size());
    } else {
      return false;
    }
    return true;
  }

  // Whether it is a tensor on the CPU. Adds its address if so.
  bool add_address(Call& call, py::handle tensor, dlpack::View& view) const {
    if (exchange_->view(tensor.ptr(), &view)) return PyErr_Clear(), false;
    call.addresses.push_back(Address(view.data) + view.byte_offset);
    return view.device_type == dlpack::kCpu;
  }

  // Returns whether it is an ordinary tensor, whose memory means what it says.
  bool add_tensor(Call& call, py::handle arg) const {
    const py::handle type = py::type::handle_of(arg);
    dlpack::View view;
    if (std::none_of(tensor_types_.begin(), tensor_types_.end(), [&](py::handle x) { return x.is(type); }) ||
        !add_address(call, arg, view) ||
        (call.addresses.back() < usual_address_ && !holds(has_memory_, arg)) || holds(is_neg_, arg) ||
        (view.dtype.code == dlpack::kComplex && holds(is_conj_, arg))) {
      return false;
    }
    call.add(call.index_of(call.addresses.back()));  // arguments may share their memory
    call.add(view.dtype);
    call.add(view.rank);
    call.add(view.shape, view.rank);
    call.add(view.strides, view.rank);
    return true;
  }

  py::object record(Call& call, const py::args& args) {
    auto recording = std::make_shared<Recording>();
    const py::tuple results = [&] {
      const auto restore = [before = recorded_launches](Launches*) { recorded_launches = before; };
      const std::unique_ptr<Launches, decltype(restore)> scope(recorded_launches = &recording->launches,
                                                               restore);
      return launch(args);
    }();

    const std::size_t inputs = call.addresses.size();
    dlpack::View view;
    const bool complete =
        std::all_of(results.begin(), results.end(), [&](py::handle x) { return add_address(call, x, view); });
    std::vector<bool> used(call.addresses.size() + 1);  // the last stands for any other address
    const std::function<Address(Address)> number = [&](Address address) {
      used[call.index_of(address)] = true;
      return call.index_of(address) + 1;
    };
    for (const auto& each : recording->launches) each->rewrite({number});
    if (complete && !used.back() && !std::count(used.begin() + inputs, used.end() - 1, false)) {
      for (const py::handle result : results) recording->makers.push_back(maker_(result));
    }
    recordings_[call.signature] = recording;
    return results;
  }

  // Returns null if a kernel returns something new.
  py::object replay(Call& call, const Recording& recording) const {
    py::tuple results(recording.makers.size());
    dlpack::View view;
    for (std::size_t i = 0; i < recording.makers.size(); ++i) {
      PyObject* const result = owned(PyObject_CallNoArgs(recording.makers[i].ptr())).release().ptr();
      PyTuple_SET_ITEM(results.ptr(), i, result);
      if (!add_address(call, result, view)) return {};
    }
    const std::function<Address(Address)> address = [&](Address number) {
      return call.addresses[number - 1];
    };
    const bool alike = [&] {
      const py::gil_scoped_release no_gil;
      return std::all_of(recording.launches.begin(), recording.launches.end(),
                         [&](const auto& each) { return each->run({address}); });
    }();
    return alike ? results : py::object();
  }

  const py::object launcher_, context_, maker_, has_memory_;
  const Address usual_address_;
  const py::tuple tensor_types_;
  const py::object is_neg_, is_conj_;
  const dlpack::Exchange* const exchange_;
  std::unordered_map<std::string, std::shared_ptr<const Recording>> recordings_;
};

}  // namespace prl
