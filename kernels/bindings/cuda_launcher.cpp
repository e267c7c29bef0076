// pycnn._native.cuda: launches lists of kernels that pycnn/backends/cuda/binding.py has checked.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <array>
#include <cstring>
#include <memory>
#include <tuple>

#include "cuda_driver.h"

namespace py = pybind11;

namespace cuda {
namespace {

constexpr std::size_t kMaxParameterBytes = 4096;

using Addresses = std::vector<CUdeviceptr>;
using Extent = std::array<unsigned, 3>;
// The parameter bytes from the first number on stand for an address in the buffer of the second,
// at the offset of the third.
using Patch = std::tuple<std::size_t, std::size_t, CUdeviceptr>;

struct Launch {
  const Function* function;
  Extent grid, block;
  unsigned shared;
  bool overlap;
  std::string packed;
  std::vector<std::size_t> offsets;  // of each parameter in `packed`
  std::vector<Patch> pointers;
  std::vector<std::pair<Patch, TensorLayout>> tensor_maps;
};

// A launch's parameters, with the addresses of its buffers filled in.
struct Parameters {
  alignas(128) char packed[kMaxParameterBytes];
  // The driver places each parameter itself, as their offsets depend on the architecture.
  std::vector<void*> each;

  Parameters(const Context& context, const Launch& launch, const Addresses& addresses) {
    std::memcpy(packed, launch.packed.data(), launch.packed.size());
    for (const auto& [at, buffer, offset] : launch.pointers) {
      const CUdeviceptr address = addresses.at(buffer) + offset;
      std::memcpy(packed + at, &address, sizeof address);
    }
    for (const auto& [patch, layout] : launch.tensor_maps) {
      const auto& [at, buffer, offset] = patch;
      context.encode(layout, addresses.at(buffer) + offset, packed + at);
    }
    each.reserve(launch.offsets.size());
    for (const std::size_t offset : launch.offsets) each.push_back(packed + offset);
  }
};

class LaunchList {
 public:
  explicit LaunchList(std::shared_ptr<Context> context) : context_(std::move(context)) {}

  void add(Function& function, Extent grid, Extent block, unsigned shared, bool overlap,
           std::string packed, std::vector<std::size_t> offsets, std::vector<Patch> pointers,
           std::vector<std::pair<Patch, TensorLayout>> tensor_maps) {
    if (packed.size() > kMaxParameterBytes) throw py::value_error("Too many parameter bytes.");
    context_->allow_shared(function, shared);
    overlap &= context_->overlaps_kernels();
    launches_.push_back({&function, grid, block, shared, overlap, std::move(packed),
                         std::move(offsets), std::move(pointers), std::move(tensor_maps)});
  }

  void run(const Addresses& addresses, std::uintptr_t stream) const {
    const Context::Current current(*context_);
    for (const Launch& launch : launches_) start(launch, addresses, CUstream(stream));
  }

  // As `run`, on a stream that is capturing a graph. Gives the node of each launch.
  std::vector<std::uintptr_t> capture(const Addresses& addresses, std::uintptr_t stream) const {
    const Context::Current current(*context_);
    std::vector<std::uintptr_t> nodes;
    for (const Launch& launch : launches_) {
      start(launch, addresses, CUstream(stream));
      nodes.push_back(std::uintptr_t(context_->last_node(CUstream(stream))));
    }
    return nodes;
  }

  // Points those nodes to other buffers.
  void readdress(const Addresses& addresses, std::uintptr_t graph,
                 const std::vector<std::uintptr_t>& nodes) const {
    const Context::Current current(*context_);
    for (std::size_t i = 0; i < launches_.size(); ++i) {
      const Launch& launch = launches_[i];
      Parameters parameters(*context_, launch, addresses);
      const auto &grid = launch.grid, &block = launch.block;
      context_->replace(
          CUgraphExec(graph), CUgraphNode(nodes.at(i)),
          {launch.function->handle, grid[0], grid[1], grid[2], block[0], block[1], block[2],
           launch.shared, parameters.each.data(), nullptr, nullptr, nullptr});
    }
  }

 private:
  void start(const Launch& launch, const Addresses& addresses, CUstream stream) const {
    Parameters parameters(*context_, launch, addresses);
    CUlaunchAttribute early{};
    early.id = CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
    early.value.programmaticStreamSerializationAllowed = 1;
    const auto &grid = launch.grid, &block = launch.block;
    const CUlaunchConfig config{grid[0],  grid[1],       grid[2], block[0], block[1],
                                block[2], launch.shared, stream,  &early,   launch.overlap};
    context_->launch(config, *launch.function, parameters.each.data());
  }

  std::shared_ptr<Context> context_;
  std::vector<Launch> launches_;
};

py::bytes encode(const Context& context, const TensorLayout& layout, CUdeviceptr address) {
  const Context::Current current(context);
  char map[sizeof(CUtensorMap)];
  context.encode(layout, address, map);
  return {map, sizeof map};
}

}  // namespace
}  // namespace cuda

void bind_cuda(py::module_& parent) {
  using namespace cuda;
  using namespace py::literals;
  py::module_ module = parent.def_submodule("cuda");
  py::class_<Function>(module, "Function");
  py::class_<TensorLayout>(module, "TensorLayout")
      .def(py::init<int, std::vector<cuuint64_t>, std::vector<cuuint64_t>, std::vector<cuuint32_t>,
                    std::vector<cuuint32_t>, int, std::size_t>());
  py::class_<Context, std::shared_ptr<Context>>(module, "Context")
      .def(py::init<const std::string&, int>())
      .def("function", &Context::function, py::return_value_policy::reference_internal)
      .def("encode", encode);
  py::class_<LaunchList>(module, "LaunchList")
      .def(py::init<std::shared_ptr<Context>>())
      .def("add", &LaunchList::add, "function"_a, "grid"_a, "block"_a, "shared"_a, "overlap"_a,
           "packed"_a, "offsets"_a, "pointers"_a, "tensor_maps"_a)
      .def("__call__", &LaunchList::run, py::call_guard<py::gil_scoped_release>())
      .def("capture", &LaunchList::capture)
      .def("readdress", &LaunchList::readdress);
}
