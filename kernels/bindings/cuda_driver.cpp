#include "cuda_driver.h"

#include <dlfcn.h>

#include <cstring>
#include <stdexcept>

namespace cuda {
namespace {

// Functions are asked for as CUDA 12.0 had them: a later version may give one another signature.
constexpr int kInterfaceVersion = 12000;

class Library {
 public:
  explicit Library(const std::string& path) {
    void* library = dlopen(path.c_str(), RTLD_NOW);
    if (!library) throw std::runtime_error(std::string("No CUDA driver: ") + dlerror());
    look_up_ = reinterpret_cast<PFN_cuGetProcAddress_v12000>(dlsym(library, "cuGetProcAddress_v2"));
    if (!look_up_) throw std::runtime_error("The CUDA driver is older than CUDA 12.0.");
  }

  template <class Pointer>
  void find(Pointer& function, const std::string& name) const {
    void* address = nullptr;  // a name that the driver lacks still succeeds
    look_up_(name.c_str(), &address, kInterfaceVersion, CU_GET_PROC_ADDRESS_LEGACY_STREAM, nullptr);
    if (!address) throw std::runtime_error("The CUDA driver has no " + name + ".");
    function = reinterpret_cast<Pointer>(address);
  }

 private:
  PFN_cuGetProcAddress_v12000 look_up_;
};

}  // namespace

Context::Context(const std::string& library, int ordinal) {
  const Library driver(library);
  PFN_cuInit_v2000 initialise;
  PFN_cuDriverGetVersion_v2020 get_version;
  PFN_cuDeviceGet_v2000 get_device;
  PFN_cuDevicePrimaryCtxRetain_v7000 retain;
  driver.find(initialise, "cuInit");
  driver.find(get_version, "cuDriverGetVersion");
  driver.find(get_device, "cuDeviceGet");
  driver.find(retain, "cuDevicePrimaryCtxRetain");
  driver.find(error_name_, "cuGetErrorName");
  driver.find(get_current_, "cuCtxGetCurrent");
  driver.find(set_current_, "cuCtxSetCurrent");
  driver.find(load_module_, "cuModuleLoadData");
  driver.find(get_function_, "cuModuleGetFunction");
  driver.find(set_attribute_, "cuFuncSetAttribute");
  driver.find(launch_, "cuLaunchKernelEx");
  driver.find(capture_info_, "cuStreamGetCaptureInfo");
  driver.find(set_kernel_, "cuGraphExecKernelNodeSetParams");
  driver.find(encode_, "cuTensorMapEncodeTiled");

  CUdevice device;
  check(initialise(0), "starting the driver");
  check(get_version(&driver_version_), "reading the driver's version");
  check(get_device(&device, ordinal), "finding the GPU");
  check(retain(&handle_, device), "opening the GPU");
}

Context::Current::Current(const Context& context) : context_(context) {
  context.check(context.get_current_(&previous_), "reading the current context");
  if (previous_ != context.handle_) {
    context.check(context.set_current_(context.handle_), "selecting the GPU");
  }
}

Context::Current::~Current() {
  if (previous_ != context_.handle_) context_.set_current_(previous_);
}

Function& Context::function(const std::string& key, const std::string& cubin,
                            const std::string& entry) {
  if (const auto found = functions_.find(key); found != functions_.end()) return found->second;
  const Current current(*this);
  CUmodule module;
  CUfunction handle;
  check(load_module_(&module, cubin.data()), "loading a kernel");
  check(get_function_(&handle, module, entry.c_str()), "finding a kernel in its module");
  return functions_[key] = Function{handle, 0};
}

void Context::allow_shared(Function& function, int bytes) const {
  if (bytes <= function.shared_limit) return;
  const Current current(*this);
  check(set_attribute_(function.handle, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, bytes),
        "reserving shared memory");
  function.shared_limit = bytes;
}

void Context::launch(const CUlaunchConfig& config, const Function& function,
                     void** parameters) const {
  check(launch_(&config, function.handle, parameters, nullptr), "launching a kernel");
}

CUgraphNode Context::last_node(CUstream stream) const {
  CUstreamCaptureStatus status;
  const CUgraphNode* nodes = nullptr;
  std::size_t count = 0;
  check(capture_info_(stream, &status, nullptr, nullptr, &nodes, &count), "reading a capture");
  if (count != 1) throw std::runtime_error("The stream has not just captured a kernel.");
  return nodes[0];
}

void Context::replace(CUgraphExec graph, CUgraphNode node,
                      const CUDA_KERNEL_NODE_PARAMS& kernel) const {
  check(set_kernel_(graph, node, &kernel), "changing a kernel of a graph");
}

void Context::encode(const TensorLayout& layout, CUdeviceptr address, void* destination) const {
  alignas(128) cuuint64_t words[sizeof(CUtensorMap) / 8];
  // The driver wants a valid pointer even for the no strides of one dimension.
  const cuuint64_t* strides = layout.strides.empty() ? layout.dims.data() : layout.strides.data();
  check(encode_(reinterpret_cast<CUtensorMap*>(words), CUtensorMapDataType(layout.type),
                layout.dims.size(), reinterpret_cast<void*>(address), layout.dims.data(), strides,
                layout.box.data(), layout.steps.data(), CU_TENSOR_MAP_INTERLEAVE_NONE,
                CUtensorMapSwizzle(layout.swizzle), CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
                CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE),
        "encoding a tensor map");
  // Drivers up to 13.1 set this bit wrongly for small tensors; CUTLASS and Triton clear it too.
  if (driver_version_ <= 13010 && layout.span < 128 * 1024) words[1] &= ~(1ULL << 21);
  std::memcpy(destination, words, sizeof words);
}

void Context::check(CUresult result, const char* doing) const {
  if (result == CUDA_SUCCESS) return;
  const char* name = nullptr;
  error_name_(result, &name);
  throw std::runtime_error(std::string("The CUDA driver failed in ") + doing + ": " +
                           (name ? name : std::to_string(result)) + ".");
}

}  // namespace cuda
