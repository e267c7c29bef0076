"""Batch norm with fixed statistics, folded into the weights of the convolution before it."""

from collections.abc import Mapping
from dataclasses import replace
from weakref import WeakValueDictionary

from pycnn.compile.graph import Buffer, Graph, Step
from pycnn.core import Tensor
from pycnn.core.creation import empty, empty_like
from pycnn.core.mapping import compute
from pycnn.core.storage import Storage
from pycnn.dtypes import DType
from pycnn.problems import BatchNorm, Conv, Epilogue, Shape


class Folded:
    """The folded weights and bias, worked out again only when one of their sources changes."""

    def __init__(self, sources: dict[str, Tensor], eps: float) -> None:
        self.sources, self.eps = sources, eps
        self.storages = [source.storage for source in sources.values()]
        self.versions: list[int] = []
        mean = sources["mean"]
        self.w = empty_like(sources["w"])
        self.bias = empty(mean.shape, dtype=mean.dtype, device=mean.device)

    def refresh(self) -> None:
        versions = [storage.version for storage in self.storages]
        if versions != self.versions or any(storage.is_shared for storage in self.storages):
            given = self.sources
            scale = given["gamma"] / (given["var"] + self.eps).sqrt()
            compute("mul", given["w"], scale, out=self.w)
            centred = given.get("bias", 0.0) - given["mean"]
            compute("muladd", centred, scale, given["beta"], out=self.bias)
            self.versions = versions


# Programs for several batch sizes share one copy.
_made: WeakValueDictionary[object, Folded] = WeakValueDictionary()


class Folding:
    """Two buffers of a graph, `w` and `bias`, and the buffers that they are worked out from."""

    def __init__(self, sources: Mapping[str, tuple[Buffer, Shape, DType]], eps: float) -> None:
        self.sources, self.eps = sources, eps
        self.w, self.bias = (Buffer(sources[name][0].nbytes, True) for name in ("w", "mean"))
        self._latest: Folded | None = None

    def of(self, storages: Mapping[Buffer, Storage]) -> Folded:
        given = {
            name: (storages[at], shape, dtype) for name, (at, shape, dtype) in self.sources.items()
        }
        key = self.eps, *given.items()
        self._latest = _made[key] = _made.get(key) or Folded(
            {name: Tensor(*source) for name, source in given.items()}, self.eps
        )
        return self._latest


def fold_batch_norm(graph: Graph, norm: Step) -> None:
    problem = norm.problem
    if not isinstance(problem, BatchNorm) or problem.momentum is not None:
        return
    if problem.pool and not problem.pool_shape(problem.pool).is_two_by_two:
        return
    conv = graph.sole_maker(norm["x"], norm)
    if [*norm.buffers.values()].count(norm["x"]) > 1:  # its activation reads the unnormalised too
        return
    if conv is None or not isinstance(conv.problem, Conv) or conv.problem.shape.y != problem.shape:
        return
    if conv.problem.epilogue._replace(bias=False) != Epilogue() or not graph.can_delay(conv, norm):
        return
    sources = {}
    for operand, buffer in (*conv.operands(), *norm.operands()):
        if operand.name in ("w", "bias", "mean", "var", "gamma", "beta"):
            if not buffer.outside or buffer.writers:
                return
            rows = problem.channels, operand.size // problem.channels
            sources[operand.name] = buffer, rows, operand.dtype

    graph.foldings.append(folding := Folding(sources, problem.eps))
    buffers = norm.buffers | {"x": conv["x"], "w": folding.w, "bias": folding.bias}
    epilogue = Epilogue(True, bool(problem.pool), problem.activation, pool_key=problem.pool_key)
    graph.remove(conv)
    graph.replace(norm, replace(conv.problem, epilogue=epilogue), buffers)
