// The Python bindings. ggnb/_native.pyi describes them.
#include <pthread.h>
#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "core/agreement.h"
#include "core/program.h"
#include "core/routines.h"
#include "core/stats.h"
#include "recorder/crc32.h"

namespace py = pybind11;

namespace ggnb {
namespace {

// Holds contiguous memory that Python owns, and keeps it from being resized or freed.
class Borrowed {
 public:
  explicit Borrowed(py::handle object) {
    if (PyObject_GetBuffer(object.ptr(), &view_, PyBUF_SIMPLE)) throw py::error_already_set();
  }
  Borrowed(Borrowed&& other) noexcept : view_(other.view_) { other.view_.obj = nullptr; }
  ~Borrowed() {
    if (Py_IsInitialized()) PyBuffer_Release(&view_);  // a daemon thread may unwind without the GIL
  }
  Span span() const { return {static_cast<const uint8_t*>(view_.buf), view_.len}; }

 private:
  Py_buffer view_;
};

unsigned long main_thread;  // the only one that Python delivers signals to

// Calls `work(team)` without the GIL. A signal handler that raises, as Ctrl-C's does, ends it.
// The GIL is not taken back in a destructor, because Python ends daemon threads there at exit.
template <class Work>
void without_gil(int threads, const Work& work) {
  const auto poll = [] {
    py::gil_scoped_acquire gil;
    if (PyErr_CheckSignals()) throw py::error_already_set();
  };
  const bool polls = PyThread_get_thread_ident() == main_thread;
  std::exception_ptr failure;
  PyThreadState* state = PyEval_SaveThread();
  try {
    Team team(threads, polls ? std::function<void()>(poll) : nullptr);
    work(team);
  } catch (...) {
    failure = std::current_exception();
  }
  PyEval_RestoreThread(state);
  if (failure) std::rethrow_exception(failure);
}

py::array decode_buffer(const std::string& name, py::handle buffer) {
  const Type type = type_named(name);
  const Borrowed borrowed(buffer);
  const Span bytes = borrowed.span();
  require(bytes.size % info(type).size == 0, "the bytes are not a whole number of blocks");
  const int64_t count = bytes.size / info(type).size * info(type).block;
  require_memory(count * sizeof(float));
  py::array_t<float> values(count);
  float* to = values.mutable_data();
  without_gil(0, [&](Team& team) { decode(type, bytes.data, to, count, team); });
  return std::move(values);
}

py::tuple buffer_stats(const std::string& type, py::handle buffer, Four ne, Four nb,
                       int64_t offset) {
  const Layout layout{type_named(type), ne, nb, offset};
  const Borrowed borrowed(buffer);
  layout.check(borrowed.span().size);
  Stats s;
  without_gil(0, [&](Team& team) { s = stats(layout.over(borrowed.span().data), team); });
  return py::make_tuple(s.min, s.max, s.mean, s.deviation, s.sum, s.nan, s.pos_inf, s.neg_inf,
                        s.zero);
}

using PyValues = std::tuple<py::object, std::string, Four, Four, int64_t>;

py::tuple buffer_agreement(const PyValues& actual, const PyValues& expected,
                           std::array<double, 5> shares) {
  std::vector<Borrowed> borrowed;
  const auto tensor = [&](const PyValues& values) {
    const auto& [buffer, type, ne, nb, offset] = values;
    const Layout layout{type_named(type), ne, nb, offset};
    const Span bytes = borrowed.emplace_back(buffer).span();
    layout.check(bytes.size);
    return layout.over(bytes.data);
  };
  const Tensor ours = tensor(expected), theirs = tensor(actual);
  const Bound bound{shares[0], shares[1], shares[2], shares[3], shares[4]};
  Agreement a;
  without_gil(0, [&](Team& team) { a = agreement(theirs, ours, bound, team); });
  return py::make_tuple(a.excess, a.error, a.energy, a.pull, a.weight, a.degenerate);
}

uint32_t buffer_crc32(py::handle buffer) {
  const Borrowed borrowed(buffer);
  return crc32(borrowed.span().data, borrowed.span().size);
}

using PyOperand = std::tuple<int64_t, std::string, Four, Four, int64_t>;
using PyStep = std::tuple<std::string, std::string, std::vector<std::optional<PyOperand>>,
                          PyOperand, int64_t, bool>;

Operand to_operand(const PyOperand& operand) {
  const auto& [buffer, type, ne, nb, offset] = operand;
  return {buffer, {type_named(type), ne, nb, offset}};
}

Program make_program(std::vector<int64_t> given, const std::vector<PyStep>& described) {
  std::vector<Step> steps;
  for (const auto& [op, params, sources, result, capacity, kept] : described) {
    try {
      const auto [over, layout] = to_operand(result);
      Step step{op, {}, {}, layout, capacity, over, kept};
      require(params.size() == sizeof step.params, "op_params has 64 bytes");
      std::memcpy(step.params.data(), params.data(), params.size());
      for (const auto& source : sources) {
        step.sources.push_back(source ? std::optional(to_operand(*source)) : std::nullopt);
      }
      steps.push_back(std::move(step));
    } catch (const Failure& failure) {
      throw StepFailure{static_cast<int64_t>(steps.size()), failure.what(), std::nullopt};
    }
  }
  return Program(std::move(given), std::move(steps));
}

struct Results {
  std::vector<Result> steps;

  // An array that keeps only its own buffer alive.
  py::array buffer(size_t step) const {
    using Owner = std::shared_ptr<uint8_t>;
    const Result& result = steps.at(step);
    require(result.buffer != nullptr, "this step was not kept");
    const py::capsule owner(new Owner(result.buffer),
                            [](void* held) { delete static_cast<Owner*>(held); });
    py::array_t<uint8_t> bytes(result.size, result.buffer.get(), owner);
    bytes.attr("setflags")(false);
    return std::move(bytes);
  }
};

Results run_program(const Program& program, const py::sequence& buffers, bool rounding,
                    int threads) {
  std::vector<Borrowed> borrowed;
  std::vector<Span> given;
  for (const py::object buffer : buffers) given.push_back(borrowed.emplace_back(buffer).span());
  Results results;
  without_gil(threads, [&](Team& team) { results.steps = program.run(given, rounding, team); });
  return results;
}

PyObject* step_error;

void translate(std::exception_ptr thrown) {
  try {
    if (thrown) std::rethrow_exception(thrown);
  } catch (const Failure& failure) {
    PyErr_SetString(PyExc_ValueError, failure.what());
  } catch (const StepFailure& failure) {
    py::object index = py::none();
    if (const auto& bad = failure.index) index = py::make_tuple(bad->slot, bad->index, bad->bound);
    PyErr_SetObject(step_error, py::make_tuple(failure.step, failure.message, index).ptr());
  }
}

}  // namespace
}  // namespace ggnb

PYBIND11_MODULE(_native, module) {
  using namespace ggnb;
  main_thread =
      py::module_::import("threading").attr("main_thread")().attr("ident").cast<unsigned long>();
  pthread_atfork(nullptr, nullptr, [] { main_thread = PyThread_get_thread_ident(); });
  step_error = PyErr_NewException("ggnb._native.StepError", PyExc_ValueError, nullptr);
  module.add_object("StepError", step_error);
  py::register_local_exception_translator(translate);

  module.def("decode", decode_buffer);
  module.def("stats", buffer_stats);
  module.def("agreement", buffer_agreement);
  module.def("crc32", buffer_crc32);
  module.def("kernels", Kernel::names);
  module.def("targets", targets);
  module.def("use_target", use_target);
  py::class_<Results>(module, "Results", py::module_local())
      .def("buffer", &Results::buffer)
      .def("seconds", [](const Results& all, size_t step) { return all.steps.at(step).seconds; });
  py::class_<Program>(module, "Program", py::module_local())
      .def(py::init(&make_program))
      .def("run", run_program);
}
