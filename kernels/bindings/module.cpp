// pycnn._native: host memory, and programs of CPU kernels.
#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <memory>
#include <optional>

#include "memory.h"
#include "program.h"

namespace py = pybind11;

// Before 3.13, Python's own header forgets that these are C functions.
namespace tracemalloc {
extern "C" int PyTraceMalloc_Track(unsigned domain, uintptr_t address, size_t size);
extern "C" int PyTraceMalloc_Untrack(unsigned domain, uintptr_t address);
}  // namespace tracemalloc

namespace {

// A block that tracemalloc counts, as it does NumPy's arrays.
struct TracedBlock : Block {
  static constexpr unsigned kDomain = 0x636e6e;  // "cnn"

  explicit TracedBlock(std::size_t size) : Block(size) {
    tracemalloc::PyTraceMalloc_Track(kDomain, uintptr_t(data()), size);
  }
  ~TracedBlock() { tracemalloc::PyTraceMalloc_Untrack(kDomain, uintptr_t(data())); }
};

// The instruction sets that this processor can run, best first.
std::vector<std::string> instruction_sets() {
  std::vector<std::string> sets;
#ifdef __x86_64__
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  const bool avx512 = avx2 && __builtin_cpu_supports("avx512bw") &&
                      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
  if (avx512 && __builtin_cpu_supports("avx512bf16") && __builtin_cpu_supports("avx512vnni"))
    sets.push_back("avx512_bf16");
  if (avx512) sets.push_back("avx512");
  if (avx2) sets.push_back("avx2");
#endif
  sets.push_back("baseline");
  return sets;
}

py::array allocate(py::handle wanted) {
  const Py_ssize_t size = PyNumber_AsSsize_t(wanted.ptr(), nullptr);  // clipped, if too large
  if (PyErr_Occurred()) throw py::error_already_set();
  std::unique_ptr<TracedBlock> block;
  try {
    block = std::make_unique<TracedBlock>(size);
  } catch (const std::bad_alloc&) {
    PyErr_Format(PyExc_MemoryError, "The CPU is out of memory: %S bytes were asked for.",
                 wanted.ptr());
    throw py::error_already_set();
  }
  const auto* data = reinterpret_cast<uint8_t*>(block->data());
  const py::capsule owner(block.release(),
                          [](void* owned) { delete static_cast<TracedBlock*>(owned); });
  return py::array_t<uint8_t>(size, data, owner);
}

void run(const CpuProgram& program, const py::args& arrays) {
  const auto& sizes = program.buffer_sizes();
  if (arrays.size() != sizes.size())
    throw py::type_error("Expected " + std::to_string(sizes.size()) + " buffers");
  std::vector<std::byte*> buffers;
  buffers.reserve(sizes.size() + 1);
  for (const py::handle item : arrays) {
    const auto array = py::reinterpret_borrow<py::array>(item);
    const std::size_t size = sizes[buffers.size()];
    if (!py::isinstance<py::array>(item) || !(array.flags() & py::array::c_style) ||
        std::size_t(array.nbytes()) < size) {
      throw py::value_error("Buffer " + std::to_string(buffers.size()) + " must be " +
                            std::to_string(size) + " contiguous bytes on the CPU");
    }
    buffers.push_back(static_cast<std::byte*>(const_cast<void*>(array.data())));
  }
  std::optional<TracedBlock> workspace;
  const std::size_t needed = program.workspace_size();
  buffers.push_back(needed ? workspace.emplace(needed).data() : nullptr);
  const py::gil_scoped_release released;
  program.run(buffers);
}

}  // namespace

void bind_cuda(py::module_& module);
void bind_snapshot(py::module_& module);

PYBIND11_MODULE(_native, module) {
#ifdef WITH_CUDA
  bind_cuda(module);
#endif
  bind_snapshot(module);
  module.def("instruction_sets", instruction_sets);
  module.def("allocate", allocate);
  module.def("signature", [](const std::string& name) { return find_kernel(name).parameters; });

  py::class_<CpuProgram>(module, "CpuProgram")
      .def(py::init<std::vector<std::size_t>, std::size_t, Index>())
      .def("add", &CpuProgram::add)
      .def("run", run);
}
