"""PyTorch at its best settings, or in the mode `default` with none.

Any other mode is a layout or `compile`, with `+graph` for a CUDA graph.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import cache, partial
from typing import Any

import numpy as np
import torch

from pycnn.bench import workloads
from pycnn.bench.cases import Kernel, Setup
from pycnn.bench.implementations import torch_ops
from pycnn.bench.implementations.trials import Trial, in_turn, wall_clock
from pycnn.dtypes import HALVES, Array, bfloat16, float32
from pycnn.problems import MaxPoolGrad, PoolIndices, Update
from pycnn.reference import Values, solve

_GRAPH_WARM_UP = 3


def flush_denormals() -> None:
    """They are slow on many processors. Threads inherit this, so it must come before any work."""
    torch.set_flush_denormal(True)


def empty_cache(device: str) -> None:
    torch.cuda.empty_cache()


def kernel(case: Kernel, values: Values, mode: str) -> Trial | None:
    if not torch_ops.has(case.problem):
        return None
    if mode == "default" and isinstance(case.problem, Update):  # the solver is a fused optimiser
        return None
    graphed = case.setup.on_gpu and mode != "default"
    library = Library(case.setup, f"{mode}+graph" if graphed else mode)
    miniatures = {name: library.miniature(array) for name, array in values.items()}
    if isinstance(case.miniature, MaxPoolGrad):
        indices = solve(PoolIndices(case.miniature.shape), values)["indices"]
        miniatures["mask"] = library.miniature(indices)

    def solver() -> Any:
        inputs = {
            name: library.laid_out(_repeated(each, case.copies if case.is_repeated(name) else 1))
            for name, each in miniatures.items()
        }
        return torch_ops.solver(case.problem, **inputs)

    solvers = [solver() for _ in range(case.sets)]
    results = {}
    for name, output in solvers[0]().items():
        stored = output.permute(0, 2, 3, 1) if output.ndim == 4 else output
        ends = case.ends(name, stored.reshape(case.shapes[name]))
        results[name] = [library.array(end).copy() for end in ends]
    return Trial(library.whole(in_turn(case, solvers)), library.seconds, results)


def _repeated(tensor: Any, copies: int) -> Any:
    return torch.cat([tensor] * copies) if copies > 1 else tensor.clone()


@cache
def _tune_gpu() -> None:
    # The default stream cannot be captured, and autograd returns to the stream on which a tensor
    # was made. So everything happens on one other stream.
    torch.cuda.set_stream(torch.cuda.Stream())
    torch.backends.cudnn.benchmark = True


class Library(workloads.Library):
    nn = torch.nn

    def __init__(self, setup: Setup, mode: str) -> None:
        super().__init__(setup, mode)
        self._tuned = mode != "default"
        nchw = mode.startswith(("nchw", "default"))
        self._format = torch.contiguous_format if nchw else torch.channels_last
        self._trained: tuple[Any, Any] | None = None
        if setup.on_gpu:
            torch.cuda.set_device(setup.device)
        if setup.on_gpu and self._tuned:
            _tune_gpu()
            # The newer fp32_precision settings make these flags raise, should anything read them.
            tf32 = setup.precision == "tf32"
            torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = tf32

    def miniature(self, array: Array) -> Any:
        """An operand on the device, with a stored (N, H, W, C) seen as (N, C, H, W)."""
        return self.tensor(array.transpose(0, 3, 1, 2) if array.ndim == 4 else array)

    def laid_out(self, tensor: Any) -> Any:
        # Unlike `contiguous`, this settles the strides of a tensor with one channel too.
        return tensor.clone(memory_format=self._format) if tensor.ndim == 4 else tensor

    def tensor(self, array: Array, requires_grad: bool = False) -> Any:
        if array.dtype in HALVES and not self._tuned:
            array = array.astype(float32)
        if array.dtype == bfloat16:
            host = torch.tensor(array.view(np.int16)).view(torch.bfloat16)
        else:
            host = torch.tensor(array)
        return self.laid_out(host.to(self.setup.device)).requires_grad_(requires_grad)

    def array(self, tensor: Any) -> Array:
        host = tensor.detach().cpu()
        if host.dtype == torch.bfloat16:
            return host.view(torch.int16).numpy().view(bfloat16)
        return host.numpy()

    def place(self, model: Any) -> Any:
        return model.to(self.setup.device, memory_format=self._format)

    def adam(self, model: Any, rate: float) -> Any:
        settings = {"fused": True, "capturable": self.mode.endswith("+graph")}
        optimiser = torch.optim.Adam(model.parameters(), rate, **(settings if self._tuned else {}))
        self._trained = model, optimiser
        return optimiser

    def precision(self) -> AbstractContextManager[Any]:
        if self.setup.dtype not in HALVES or not self._tuned:
            return nullcontext()
        kind, dtype = torch.device(self.setup.device).type, getattr(torch, self.setup.precision)
        return torch.autocast(kind, dtype, cache_enabled=False)  # a graph cannot use that cache

    def forward(self, function: Callable[..., Any]) -> Callable[..., Any]:
        if not self.mode.startswith("compile"):
            return function
        torch.compiler.reset()  # or, after eight cases, it would silently stop compiling
        return torch.compile(function, dynamic=False)

    def whole(self, workload: Callable[..., Any], *inputs: Any) -> Callable[[], Any]:
        run = partial(workload, *inputs)
        if not self.mode.endswith("+graph"):
            return run
        self._warm_up(run)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, stream=torch.cuda.current_stream()):
            outputs = run()

        def replay(keep_alive: object = run) -> Any:
            graph.replay()
            return outputs

        return replay

    def _warm_up(self, run: Callable[[], Any]) -> None:
        """Compiles and tunes before a capture, and then undoes any training, in place."""
        model, optimiser = self._trained or (torch.nn.Module(), None)
        before = {name: tensor.clone() for name, tensor in model.state_dict().items()}
        for _ in range(_GRAPH_WARM_UP):
            run()
        model.load_state_dict(before)
        for state in optimiser.state.values() if optimiser else ():
            for tensor in state.values():
                tensor.zero_()

    def seconds(self, work: Callable[[], object]) -> float:
        if not self.setup.on_gpu:
            return wall_clock(work)
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        work()
        end.record()
        end.synchronize()
        return start.elapsed_time(end) / 1000

    def gpu_bytes(self) -> int:
        return torch.cuda.memory_reserved()
