"""Elementwise expressions. A problem holds one as text, in Python's syntax.

The inputs are x0, x1 and so on, and a comma separates results: `s = sigmoid(x0); x0 * s, s`.
An op's bare name stands for that op of the inputs in order. Behind a batch norm's gradient there
is one more input, z, which is what that batch norm gave.
"""

import ast
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any, NamedTuple, TypeVar

# kernels/cpu/expression.cpp lists them in the same order.
_OPS_BY_ARITY = {
    1: "copy neg abs sign floor rint round_float16 round_bfloat16 exp expm1 log log1p sqrt sin cos "
    "erf relu relu6 tanh sigmoid silu gelu gelu_tanh hardsigmoid hardswish",
    2: "add sub mul div fmod pow maximum minimum eq ne lt le leaky_relu bce "
    "relu_grad relu6_grad tanh_grad sigmoid_grad silu_grad gelu_grad gelu_tanh_grad "
    "hardsigmoid_grad hardswish_grad",
    3: "muladd where leaky_relu_grad bce_grad",
}
ARITY = {op: arity for arity, ops in _OPS_BY_ARITY.items() for op in ops.split()}
COMPARISONS = ("eq", "ne", "lt", "le")
_EXACT = "copy neg abs sign relu add sub mul fmod maximum minimum muladd where"
INTEGER_OPS = frozenset((*_EXACT.split(), *COMPARISONS))
# Of ops and numbers together. The CPU's kernels have room for so many.
MAX_SIZE = 56

_OPERATORS: dict[type, str] = {
    **{ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul", ast.Div: "div"},
    **{ast.Eq: "eq", ast.NotEq: "ne", ast.Lt: "lt", ast.LtE: "le", ast.Gt: "lt", ast.GtE: "le"},
}

V = TypeVar("V")


class Node(NamedTuple):
    """A value is named by a string: an input, an earlier node such as t0, or a number."""

    op: str
    args: tuple[str, ...]


def is_number(name: str) -> bool:
    return name[0] not in "txz"


def number_of(name: str) -> float:
    return int(name) if name.lstrip("-").isdigit() else float(name)


def name_of(number: float) -> str:
    """An integer that a float cannot hold stays exact."""
    return repr(number if float(number) != number else float(number))


@dataclass(frozen=True)
class Expression:
    nodes: tuple[Node, ...]  # t0, t1 and so on
    results: tuple[str, ...]

    @cached_property
    def names(self) -> set[str]:
        return {*self.results, *(arg for node in self.nodes for arg in node.args)}

    @cached_property
    def arity(self) -> int:
        return max((int(name[1:]) + 1 for name in self.names if name[0] == "x"), default=0)

    @cached_property
    def numbers(self) -> list[float]:
        return [number_of(name) for name in self.names if is_number(name)]

    @cached_property
    def size(self) -> int:
        return len(self.nodes) + len(self.numbers)

    def evaluate(
        self,
        apply: Callable[..., V],
        inputs: Sequence[V],
        number: Callable[[float], V],
        z: V | None = None,
    ) -> list[V]:
        """The results in any kind of value, given `apply(op, *values)` and what a number is."""
        values: dict[str, Any] = {f"x{at}": value for at, value in enumerate(inputs)} | {"z": z}

        def value(name: str) -> V:
            if name not in values:
                values[name] = number(number_of(name))
            return values[name]

        for at, (op, args) in enumerate(self.nodes):
            values[f"t{at}"] = apply(op, *map(value, args))
        return [value(name) for name in self.results]


class Builder:
    """Gathers nodes, each once."""

    def __init__(self, skipped: str = "") -> None:
        self._names: dict[Node, str] = {}
        self._nodes: dict[str, Node] = {}
        self._identities = "copy", skipped

    def apply(self, op: str, *args: str) -> str:
        if ARITY.get(op) != len(args):
            raise ValueError(f"There is no elementwise op {op!r} of {len(args)} values.")
        if op in self._identities:
            return args[0]
        if op in ("relu_grad", "relu6_grad") and f"{self.op_of(args[1])}_grad" == op:
            args = args[0], *self._nodes[args[1]].args  # the input is clipped where the result is
        name = self._names.setdefault(node := Node(op, args), f"t{len(self._names)}")
        self._nodes[name] = node
        return name

    def op_of(self, name: str) -> str | None:
        return self._nodes[name].op if name in self._nodes else None

    def without(self, op: str, name: str) -> str:
        """The value before that op, if the op made it."""
        return self._nodes[name].args[0] if self.op_of(name) == op else name

    def inline(self, text: str, *inputs: str, z: str = "z") -> list[str]:
        return parse(text).evaluate(self.apply, inputs, name_of, z)

    def finish(self, results: Sequence[str]) -> Expression:
        return Expression(tuple(self._names), tuple(results))

    def text(self, *results: str) -> str:
        """Of the nodes that these results need. Those used twice get a name."""
        uses = Counter(results)
        for name, node in reversed(self._nodes.items()):
            uses.update(node.args if uses[name] else ())
        spelt: dict[str, str] = {}
        statements: list[str] = []
        for name, (op, args) in self._nodes.items():
            if uses[name]:
                spelt[name] = f"{op}({', '.join(spelt.get(arg, arg) for arg in args)})"
            if uses[name] > 1:
                statements.append(f"t{len(statements)} = {spelt[name]}")
                spelt[name] = f"t{len(statements) - 1}"
        text = "; ".join([*statements, ", ".join(spelt.get(name, name) for name in results)])
        return _BARE.get(text, text)


_CALLS = {op: f"{op}({', '.join(f'x{at}' for at in range(n))})" for op, n in ARITY.items()}
_BARE = {call: op for op, call in _CALLS.items()} | {"x0": "copy"}


@lru_cache(4096)
def parse(text: str) -> Expression:
    builder = Builder()
    named: dict[str, str] = {}
    match ast.parse(_CALLS.get(text, text)).body:
        case [*statements, ast.Expr(last)]:
            for statement in statements:
                match statement:
                    case ast.Assign([ast.Name(name)], value):
                        named[name] = _term(value, builder, named)
                    case _:
                        raise ValueError(f"{ast.unparse(statement)!r} does not name a value.")
            results = last.elts if isinstance(last, ast.Tuple) else [last]
            return builder.finish([_term(each, builder, named) for each in results])
    raise ValueError(f"The expression {text!r} does not end in a value.")


def _term(tree: ast.expr, builder: Builder, named: Mapping[str, str]) -> str:
    def apply(op: str, *args: ast.expr) -> str:
        return builder.apply(op, *(_term(arg, builder, named) for arg in args))

    match tree:
        case ast.Constant(int() | float() as number):
            return name_of(number)
        case ast.Name(name) if name in named:
            return named[name]
        case ast.Name(name) if name in ("z", "inf", "nan") or name.removeprefix("x").isdigit():
            return name
        case ast.Call(ast.Name(op), args, []):
            return apply(op, *args)
        case ast.UnaryOp(ast.USub(), operand):
            value = _term(operand, builder, named)
            return name_of(-number_of(value)) if is_number(value) else builder.apply("neg", value)
        case ast.Compare(a, [ast.Gt() | ast.GtE() as sign], [b]):
            return apply(_OPERATORS[type(sign)], b, a)
        case ast.BinOp(a, sign, b) | ast.Compare(a, [sign], [b]) if type(sign) in _OPERATORS:
            return apply(_OPERATORS[type(sign)], a, b)
    raise ValueError(f"There is no elementwise op {ast.unparse(tree)!r}.")
