"""Plans for the three passes of a convolution, and so for dense layers too."""

from collections.abc import Callable, Iterable

from pycnn.backends.cuda import ops
from pycnn.backends.cuda.arch import Arch
from pycnn.backends.cuda.conv import depthwise, direct, gemm
from pycnn.backends.cuda.conv.sweep import Offer, Sweep
from pycnn.backends.cuda.launch import Plan
from pycnn.backends.plan import composed
from pycnn.problems import ConvPass, Problem

# Where each algorithm finds its plans. Those of an earlier family come first.
_FAMILIES: dict[str, tuple[Callable[[Sweep], Iterable[Offer]], ...]] = {
    "auto": (depthwise.offers, gemm.implicit),
    "direct": (depthwise.offers, direct.offers),
    "im2col": (gemm.im2col,),
    "implicit": (gemm.implicit,),
}


def plans(problem: ConvPass, arch: Arch) -> list[Plan]:
    """Every plan of the problem's algorithm, likeliest best first."""
    if problem.algorithm not in _FAMILIES:
        raise ValueError(
            f"conv2d: the algorithm {problem.algorithm!r} runs only on the CPU. On a GPU, use one "
            f"of {tuple(_FAMILIES)}."
        )
    sweep = Sweep.of(problem, arch)
    found = [
        offer.plan
        for family in _FAMILIES[problem.algorithm]
        for offer in sorted(family(sweep), key=lambda offer: offer.cycles)
        if offer.fits(arch)
    ]
    if found:
        return found
    if problem.parts():  # such as statistics over more tiles than there are tickets for
        return [composed(problem, lambda part: _best_plan(part, arch))]
    raise ValueError(
        f"conv2d: no {problem.algorithm!r} plan fits in {arch.max_workspace} bytes of workspace. "
        "Allow more, or use the algorithm 'implicit', which needs none."
    )


def _best_plan(problem: Problem, arch: Arch) -> Plan:
    return plans(problem, arch)[0] if isinstance(problem, ConvPass) else ops.plan(problem, arch)
