"""Maps over whole buffers of one type, rewritten as the activation of some other problem."""

from math import inf

from pycnn.compile.graph import Buffer, Step
from pycnn.dtypes import FLOATS, DType
from pycnn.problems import Map, View
from pycnn.problems.expression import Builder, is_number, name_of, number_of, parse

_RISING = ("relu", "relu6", "tanh", "sigmoid")


def is_dense(step: Step | None, dtype: DType | None = None) -> bool:
    """Whether this is such a Map."""
    if step is None or not isinstance(problem := step.problem, Map) or problem.checked:
        return False
    whole = View(problem.result.dtype if dtype is None else dtype, problem.shape[0], (1,))
    return whole.dtype in FLOATS and all(view == whole for view in problem.views.values())


def inputs_of(step: Step) -> list[Buffer]:
    return list(dict.fromkeys(b for operand, b in step.operands() if operand.access == "read"))


def results_of(step: Step) -> list[Buffer]:
    return [buffer for operand, buffer in step.operands() if operand.access != "read"]


class Activation:
    """An expression in the making, whose x0 is one buffer. Nothing in it is rounded to `dtype`."""

    def __init__(self, source: Buffer, dtype: DType) -> None:
        self._builder = Builder(skipped=f"round_{dtype}")
        self.values = {source: "x0"}
        self.tensors: dict[str, Buffer] = {}  # x1, x2 and so on

    def add(self, step: Step) -> list[str]:
        """Takes in a Map, and gives its results."""
        args = [
            step[f"x{at}"] if isinstance(arg, View) else arg
            for at, arg in enumerate(step.problem.args)
        ]
        results = self.inline(step.problem.op, *args)
        self.values |= zip(results_of(step), results, strict=True)
        return results

    def inline(self, text: str, *args: Buffer | float) -> list[str]:
        return self._builder.inline(text, *map(self._name, args))

    def text(self, *results: str) -> str:
        return self._builder.text(*results)

    def _name(self, arg: Buffer | float) -> str:
        if not isinstance(arg, Buffer):
            return name_of(arg)
        if arg not in self.values:
            self.values[arg] = name = f"x{len(self.tensors) + 1}"
            self.tensors[name] = arg
        return self.values[arg]


def text_of(step: Step, source: Buffer) -> str:
    """A Map's expression, with that input as x0."""
    activation = Activation(source, step.problem.result.dtype)
    return activation.text(*activation.add(step))


def is_rising(text: str) -> bool:
    """Whether a function of x0 is sure never to decrease."""
    return all(
        op in _RISING or (op == "leaky_relu" and is_number(args[1]) and number_of(args[1]) >= 0)
        for op, args in parse(text).nodes
    )


def is_linear(text: str) -> bool:
    """Whether it is x0 times something free of x0, as a gradient is of the one that it is given."""

    def degree(op: str, *degrees: float | None) -> float | None:
        """In x0. It is None for the number 0, and infinite for what is no polynomial."""
        first, *rest = degrees
        if op == "muladd":
            return degree("add", degree("mul", first, rest[0]), rest[1])
        if op == "mul":
            return None if None in degrees else sum(filter(None, degrees))
        if op in ("add", "sub") or (op == "where" and not first):
            found = set(degrees[-2:]) - {None}
            return inf if len(found) > 1 else next(iter(found), None)
        scales = op.endswith("_grad") or op in ("neg", "div", "round_float16", "round_bfloat16")
        if scales and not any(rest):
            return first
        return inf if any(degrees) else 0

    parsed = parse(text)
    inputs: list[float | None] = [int(at == 0) for at in range(parsed.arity)]
    return parsed.evaluate(degree, inputs, lambda number: 0 if number else None, 0) == [1]
