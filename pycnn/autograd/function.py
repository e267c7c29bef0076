"""A user's own op, with its gradient."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from pycnn.core import Tensor, tape
from pycnn.core.context import context, no_grad
from pycnn.core.creation import zeros
from pycnn.core.primitives.views import ViewOf
from pycnn.problems import Shape


class Context:
    """What `forward` hands to `backward`. It takes any attribute."""

    def __init__(self, needs_input_grad: tuple[bool, ...]) -> None:
        self.needs_input_grad = needs_input_grad
        self.saved_tensors: tuple[Tensor | None, ...] = ()
        self._constants: tuple[Tensor, ...] = ()

    def save_for_backward(self, *tensors: Tensor | None) -> None:
        if not all(each is None or isinstance(each, Tensor) for each in tensors):
            raise TypeError("save_for_backward takes tensors. Keep other values as ctx.name = ...")
        self.saved_tensors = tensors

    def mark_non_differentiable(self, *outputs: Tensor) -> None:
        self._constants = outputs


class ByOutput(dict[int, Tensor]):
    """The gradients of some of an op's outputs, which the tape adds up like a single one."""

    def __add__(self, other: ByOutput) -> ByOutput:
        return ByOutput(self | other | {at: self[at] + other[at] for at in self if at in other})


class _FunctionNode(tape.Node):
    __slots__ = ("ctx", "input_forms", "output_forms")

    def __init__(
        self, function: Any, ctx: Context, sources: list[Any], args: Any, outputs: list[Any]
    ) -> None:
        # Each saved tensor, with its position if it is an output.
        positions = {id(y): at for at, y in enumerate(outputs) if not _among(y, args)}
        saved = [
            (None if x is None else tape.Saved(x), positions.get(id(x))) for x in ctx.saved_tensors
        ]
        super().__init__(function.__name__, sources, function.backward)
        self.ctx, self.saved, ctx.saved_tensors = ctx, saved, ()
        self.input_forms, self.output_forms = list(map(_form, args)), list(map(_form, outputs))

    def attached(self, output: Any, position: int) -> Any:
        if not isinstance(output, Tensor) or not output.is_floating_point():
            return output
        node = _OutputNode(self.name, [self], position)
        return tape.with_history(output, node)

    def pull(self, gradient: ByOutput, wanted: Sequence[bool], retain: bool) -> list[Any]:
        ctx, tensors = self.ctx, []
        for saved, position in self.take_saved(retain):
            x = None if saved is None else saved.load(self)
            rebuilt = context.grad_enabled and position is not None
            tensors.append(self.attached(x, position) if rebuilt else x)
        arriving = [
            # Copies, because the user's code may change them.
            gradient[at].clone() if at in gradient else form and zeros(form[0], **form[1])
            for at, form in enumerate(self.output_forms)
        ]
        ctx.saved_tensors = tuple(tensors)
        try:
            return _conformed(self.name, self.backward(ctx, *arriving), self.input_forms, ctx)
        finally:
            ctx.saved_tensors = ()


class _OutputNode(tape.Node):
    """Passes on the gradient of one output. Its `backward` is that output's position."""

    __slots__ = ()

    def pull(self, gradient: Tensor, wanted: Sequence[bool], retain: bool) -> list[ByOutput]:
        return [ByOutput({self.backward: gradient})]


class Function:
    """Subclass it with static `forward(ctx, *args)` and `backward(ctx, *gradients)`."""

    # If a subclass defines it, `forward` takes no ctx and this gets (ctx, inputs, output).
    setup_context: Any = None

    @staticmethod
    def forward(ctx: Any, *args: Any) -> Any:
        raise NotImplementedError("A Function needs a static method forward(ctx, ...).")

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        raise NotImplementedError("This Function needs a static method backward(ctx, ...).")

    @classmethod
    def apply(cls, *args: Any) -> Any:
        context.applied_function = True
        tracked = tape.tracks(*args)
        sources = [tape.source_of(each) if tracked else None for each in args]
        ctx = Context(tuple(source is not None for source in sources))
        with no_grad():
            if cls.setup_context is None:
                result = cls.forward(ctx, *args)
            else:
                cls.setup_context(ctx, args, result := cls.forward(*args))
        if not tracked:
            return result

        outputs = list(result) if isinstance(result, tuple) else [result]
        node = _FunctionNode(cls, ctx, sources, args, outputs)
        for at, output in enumerate(outputs):
            if not _among(output, ctx._constants):
                outputs[at] = _guarded(node.attached(output, at), args)
        ctx._constants = ()
        return tuple(outputs) if isinstance(result, tuple) else outputs[0]


def _among(value: Any, values: Sequence[Any]) -> bool:
    return any(value is each for each in values)


def _guarded(output: Any, args: Sequence[Any]) -> Any:
    """A write to an output that is a view of an input would bypass the function's gradient."""
    for arg in args:
        if isinstance(arg, Tensor) and isinstance(output, Tensor) and arg.root is output.root:
            base = arg._view.base if arg._view else arg
            output._view = ViewOf(base, base._node, tracked=False)
    return output


def _form(value: Any) -> Any:
    if not isinstance(value, Tensor):
        return None
    return value.shape, {"dtype": value.dtype, "device": value.device}


def _broadcasts(shape: Shape, to: Shape) -> bool:
    pairs = zip(reversed(shape), reversed(to), strict=False)
    return len(shape) <= len(to) and all(size in (1, other) for size, other in pairs)


def _conformed(name: str, returned: Any, forms: list[Any], ctx: Context) -> list[Tensor | None]:
    gradients = returned if isinstance(returned, tuple) else (returned,)
    if len(gradients) < len(forms) or any(each is not None for each in gradients[len(forms) :]):
        raise RuntimeError(
            f"{name}.backward returned {len(gradients)} values, but forward took {len(forms)}. "
            "Return None for an argument that has no gradient."
        )
    conformed: list[Tensor | None] = []
    for at, (gradient, form) in enumerate(zip(gradients, forms, strict=False)):
        if gradient is None or not ctx.needs_input_grad[at]:
            conformed.append(None)
        elif isinstance(gradient, Tensor) and _broadcasts(form[0], gradient.shape):
            # A copy, because a leaf adopts its gradient and the user's code may hold this one.
            conformed.append(gradient.sum_to_size(form[0]).to(**form[1], copy=True))
        else:
            raise RuntimeError(
                f"{name}.backward must return a tensor of shape {form[0]} for argument {at}, "
                f"not a {type(gradient).__name__} of shape {getattr(gradient, 'shape', None)}."
            )
    return conformed
