"""Plans for the three passes of a convolution, and so for dense layers too."""

from collections.abc import Callable, Iterable

from pycnn.backends.cuda import ops
from pycnn.backends.cuda.arch import Arch
from pycnn.backends.cuda.conv import depthwise, direct, gemm, thin, wgmma
from pycnn.backends.cuda.conv.offer import Offer
from pycnn.backends.cuda.conv.sweep import Sweep
from pycnn.backends.cuda.launch import Plan
from pycnn.backends.plan import composed
from pycnn.problems import ConvPass, Problem

# Below this, latency is all that counts.
_MIN_WGMMA_FLOPS = 2**29
# By how much the cost model may be wrong between two kinds of kernel.
_DOUBT = 1.25


def plans(
    problem: ConvPass, arch: Arch, trusts_wgmma: Callable[[], bool] = lambda: False
) -> list[Plan]:
    """Every plan of the problem's algorithm, likeliest best first.

    `auto` asks whether it may use wgmma only for a layer that would gain by it.
    """
    sweep = Sweep.of(problem, arch)
    if found := [offer.plan for offer in _offers(sweep, trusts_wgmma) if offer.fits(arch)]:
        return found

    def best_plan(part: Problem) -> Plan:
        if isinstance(part, ConvPass):
            return plans(part, arch, trusts_wgmma)[0]
        return ops.plan(part, arch)

    if problem.parts():  # such as statistics over more tiles than there are tickets for
        return [composed(problem, best_plan)]
    raise ValueError(
        f"conv2d: no {problem.algorithm!r} plan fits in {arch.max_workspace} bytes of workspace. "
        "Allow more, or use the algorithm 'implicit', which needs none."
    )


def _offers(sweep: Sweep, trusts_wgmma: Callable[[], bool]) -> Iterable[Offer]:
    match sweep.problem.algorithm:
        case "auto":
            return [*depthwise.offers(sweep), *_best_products(sweep, trusts_wgmma)]
        case "direct":
            return [*depthwise.offers(sweep), *direct.offers(sweep)]
        case "im2col":
            return _ranked(gemm.im2col(sweep))
        case "implicit":
            return _implicit(sweep)
        case "wgmma":
            if obstacle := wgmma.obstacle(sweep):
                raise ValueError(f"conv2d: the algorithm 'wgmma' {obstacle}. Use 'auto'.")
            # A tensor map cannot describe an empty batch, whose gradients are still due.
            return _ranked(wgmma.offers(sweep)) if sweep.shape.n else _implicit(sweep)
    raise ValueError(
        f"conv2d: the algorithm {sweep.problem.algorithm!r} runs only on the CPU. Use 'auto'."
    )


def _ranked(offers: Iterable[Offer]) -> list[Offer]:
    return sorted(offers, key=lambda offer: offer.cycles)


def _implicit(sweep: Sweep) -> list[Offer]:
    return _ranked([*gemm.implicit(sweep), *thin.offers(sweep)])


def _best_products(sweep: Sweep, trusts_wgmma: Callable[[], bool]) -> list[Offer]:
    implicit = _implicit(sweep)
    if sweep.problem.flops < _MIN_WGMMA_FLOPS or wgmma.obstacle(sweep):
        return implicit
    hopper = _ranked(wgmma.offers(sweep))
    if hopper[0].cycles > _DOUBT * implicit[0].cycles or not trusts_wgmma():
        return implicit
    # The model is least sure between the two kinds, so a short list must hold the best of each.
    return _ranked(hopper[:2] + implicit[:2]) + _ranked(hopper[2:] + implicit[2:])
