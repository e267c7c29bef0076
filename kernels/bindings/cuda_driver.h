// The CUDA driver, loaded at run time so that the extension imports on machines without one.
#pragma once

#include <cuda.h>
#include <cudaTypedefs.h>

#include <string>
#include <unordered_map>
#include <vector>

namespace cuda {

// A tensor map, but for its address.
struct TensorLayout {
  int type;
  std::vector<cuuint64_t> dims, strides;
  std::vector<cuuint32_t> box, steps;
  int swizzle;
  std::size_t span;  // of the tensor, in bytes
};

struct Function {
  CUfunction handle;
  int shared_limit;  // the dynamic shared memory that a launch may ask for so far
};

// A GPU's primary context, which CuPy and PyTorch use too. It and its modules are never released,
// as a CUDA graph may refer to them until the process ends.
class Context {
 public:
  Context(const std::string& library, int ordinal);

  // Makes the context current on this thread, and afterwards restores the one that was.
  class Current {
   public:
    explicit Current(const Context& context);
    Current(const Current&) = delete;
    ~Current();

   private:
    const Context& context_;
    CUcontext previous_ = nullptr;
  };

  // Loads a cubin, once for each key.
  Function& function(const std::string& key, const std::string& cubin, const std::string& entry);
  void allow_shared(Function& function, int bytes) const;

  // Older drivers cannot capture such launches in a graph.
  bool overlaps_kernels() const { return driver_version_ >= 12030; }

  // These need the context to be current.
  void launch(const CUlaunchConfig& config, const Function& function, void** parameters) const;
  // The node that a capturing stream has just gained.
  CUgraphNode last_node(CUstream stream) const;
  // For the graph's later launches; those that are queued stay as they are.
  void replace(CUgraphExec graph, CUgraphNode node, const CUDA_KERNEL_NODE_PARAMS& kernel) const;
  void encode(const TensorLayout& layout, CUdeviceptr address, void* destination) const;

 private:
  void check(CUresult result, const char* doing) const;

  PFN_cuGetErrorName_v6000 error_name_;
  PFN_cuCtxGetCurrent_v4000 get_current_;
  PFN_cuCtxSetCurrent_v4000 set_current_;
  PFN_cuModuleLoadData_v2000 load_module_;
  PFN_cuModuleGetFunction_v2000 get_function_;
  PFN_cuFuncSetAttribute_v9000 set_attribute_;
  PFN_cuLaunchKernelEx_v11060 launch_;
  PFN_cuStreamGetCaptureInfo_v11030 capture_info_;
  PFN_cuGraphExecKernelNodeSetParams_v12000 set_kernel_;
  PFN_cuTensorMapEncodeTiled_v12000 encode_;
  int driver_version_ = 0;
  CUcontext handle_ = nullptr;
  std::unordered_map<std::string, Function> functions_;
};

}  // namespace cuda
