"""A user's own op, with its gradient."""

from __future__ import annotations

from typing import Any

from pycnn.core import Tensor, tape
from pycnn.core.context import no_grad
from pycnn.core.creation import zeros


class Context:
    """What `forward` hands to `backward`. It takes any attribute."""

    def __init__(self, needs_input_grad: tuple[bool, ...]) -> None:
        self.needs_input_grad = needs_input_grad
        self.saved_tensors: tuple[Tensor | None, ...] = ()

    def save_for_backward(self, *tensors: Tensor | None) -> None:
        self.saved_tensors = tuple(None if each is None else each.detach() for each in tensors)


class _ByOutput(dict[int, Tensor]):
    """The gradients of some of an op's outputs, which the tape adds up like a single one."""

    def __add__(self, other: _ByOutput) -> _ByOutput:
        return _ByOutput(self | other)


class Function:
    """Subclass it with static `forward(ctx, *args)` and `backward(ctx, *gradients)`."""

    @staticmethod
    def forward(ctx: Any, *args: Any) -> Any:
        raise NotImplementedError("A Function needs a static method forward(ctx, ...).")

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        raise NotImplementedError("This Function needs a static method backward(ctx, ...).")

    @classmethod
    def apply(cls, *args: Any) -> Any:
        inputs = [arg if isinstance(arg, Tensor) else None for arg in args]
        tracked = tape.tracks(*inputs)
        sources = [tape.source_of(each) if tracked else None for each in inputs]
        ctx = Context(tuple(source is not None for source in sources))
        with no_grad():
            result = cls.forward(ctx, *args)
        if not tracked:
            return result

        outputs = list(result) if isinstance(result, tuple) else [result]
        input_forms, output_forms = list(map(_form, inputs)), list(map(_form, outputs))

        def backward(found: _ByOutput) -> list[Tensor | None]:
            arriving = [
                found[at] if at in found else form and zeros(form[0], **form[1])
                for at, form in enumerate(output_forms)
            ]
            return _conformed(cls.__name__, cls.backward(ctx, *arriving), input_forms, ctx)

        saved = [each.storage for each in ctx.saved_tensors if each is not None]
        node = tape.Node(cls.__name__, sources, backward, saved)
        outputs = [_attached(output, at, node) for at, output in enumerate(outputs)]
        return tuple(outputs) if isinstance(result, tuple) else outputs[0]


def _form(value: Any) -> Any:
    if not isinstance(value, Tensor):
        return None
    return value.shape, {"dtype": value.dtype, "device": value.device}


def _attached(output: Any, position: int, node: tape.Node) -> Any:
    if not isinstance(output, Tensor) or not output.is_floating_point():
        return output
    output = output.detach()
    output.grad_fn = tape.Node(node.name, [node], lambda dy: [_ByOutput({position: dy})])
    return output.requires_grad_()


def _conformed(name: str, returned: Any, forms: list[Any], ctx: Context) -> list[Tensor | None]:
    gradients = returned if isinstance(returned, tuple) else (returned,)
    if len(gradients) != len(forms):
        raise RuntimeError(
            f"{name}.backward returned {len(gradients)} values, but forward took {len(forms)}. "
            "Return None for an argument that has no gradient."
        )
    conformed: list[Tensor | None] = []
    for at, (gradient, form) in enumerate(zip(gradients, forms, strict=True)):
        if gradient is None or not ctx.needs_input_grad[at]:
            conformed.append(None)
        elif isinstance(gradient, Tensor) and gradient.shape == form[0]:
            # A copy, because a leaf adopts its gradient and the user's code may hold this one.
            conformed.append(gradient.detach().to(**form[1], copy=True))
        else:
            raise RuntimeError(
                f"{name}.backward must return a tensor of shape {form[0]} for argument {at}, "
                f"not a {type(gradient).__name__} of shape {getattr(gradient, 'shape', None)}."
            )
    return conformed
