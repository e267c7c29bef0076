"""An op of one's own, swish(x) = x * sigmoid(x): two CUDA kernels, checked by finite differences.

python examples/custom_op.py

On a GPU the kernels are CuPy RawKernels. Without one, the same source runs on the simulator.
"""

import numpy as np

import pycnn

SOURCE = r"""
__device__ double sigmoid(double x) { return 1 / (1 + exp(-x)); }

extern "C" __global__ void swish(const double* x, double* y, int size) {
  const int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < size) y[i] = x[i] * sigmoid(x[i]);
}

extern "C" __global__ void swish_grad(const double* dy, const double* x, double* dx, int size) {
  const int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < size) dx[i] = dy[i] * sigmoid(x[i]) * (1 + x[i] * (1 - sigmoid(x[i])));
}
"""
THREADS = 128
DEVICE = "cuda" if pycnn.cuda.is_available() else "sim"


def simulated_kernel(source, name):
    """Called like a RawKernel, but every access is checked for bounds and races."""
    from cuda.bindings import nvrtc

    _, program = nvrtc.nvrtcCreateProgram(source.encode(), b"swish.cu", 0, [], [])
    (status,) = nvrtc.nvrtcCompileProgram(program, 2, [b"-arch=compute_80", b"-lineinfo"])
    if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
        log = bytearray(nvrtc.nvrtcGetProgramLogSize(program)[1])
        nvrtc.nvrtcGetProgramLog(program, log)
        raise RuntimeError(log[:-1].decode())
    ptx = bytearray(nvrtc.nvrtcGetPTXSize(program)[1])
    nvrtc.nvrtcGetPTX(program, ptx)
    return lambda grid, block, args: pycnn.sim.launch(ptx[:-1].decode(), name, grid, block, args)


def elementwise(name):
    """A kernel of SOURCE as a function of float64 tensors that all have one shape."""
    if DEVICE == "cuda":
        import cupy

        kernel = cupy.RawKernel(SOURCE, name)
    else:
        kernel = simulated_kernel(SOURCE, name)

    def run(*inputs):
        output, size = pycnn.empty_like(inputs[0]), inputs[0].numel()
        # A RawKernel checks nothing, so each argument is given exactly its parameter's type.
        pointers = [np.uint64(tensor.memory.address) for tensor in (*inputs, output)]
        kernel((-(-size // THREADS),), (THREADS,), (*pointers, np.int32(size)))
        return output

    return run


swish, swish_grad = elementwise("swish"), elementwise("swish_grad")


class Swish(pycnn.Function):
    @staticmethod
    def forward(ctx, x):
        y = swish(x)
        ctx.save_for_backward(x)
        return y

    @staticmethod
    def backward(ctx, dy):
        return swish_grad(dy, *ctx.saved_tensors)


x = pycnn.tensor(np.linspace(-3, 3, 7), device=DEVICE, requires_grad=True)
print(f"swish on {DEVICE}:", Swish.apply(x).numpy().round(4))
print("gradcheck passes:", pycnn.gradcheck(Swish.apply, [x]))
