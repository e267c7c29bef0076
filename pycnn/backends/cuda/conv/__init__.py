"""Plans for the three passes of a convolution, and so for dense layers too."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

from pycnn.backends.cuda import ops
from pycnn.backends.cuda.arch import Arch
from pycnn.backends.cuda.conv import depthwise, direct, gemm, halo, thin, wgmma
from pycnn.backends.cuda.conv.candidate import Candidate
from pycnn.backends.cuda.conv.cost import DOUBT, LEVEL_LATENCY
from pycnn.backends.cuda.conv.geometry import ConvGeometry
from pycnn.backends.cuda.launch import Plan
from pycnn.backends.plan import composed
from pycnn.problems import ConvPass, Problem

# Below this, latency is all that counts.
_MIN_WGMMA_FLOPS = 2**29
# A plan counts as this much slower for each one of its kind that comes before it.
_REPETITION = 1.1

Family = Callable[[ConvGeometry], Iterable[Candidate]]


def plans(
    problem: ConvPass, arch: Arch, trusts_wgmma: Callable[[], bool] = lambda: False
) -> list[Plan]:
    """Every plan of the problem's algorithm, likeliest best first.

    `auto` asks whether it may use wgmma only for a layer that would gain by it.
    """
    geometry = ConvGeometry.of(problem, arch)
    if found := [
        candidate.plan for candidate in _candidates(geometry, trusts_wgmma) if candidate.fits(arch)
    ]:
        return found

    def best_plan(part: Problem) -> Plan:
        if isinstance(part, ConvPass):
            return plans(part, arch, trusts_wgmma)[0]
        return ops.plan(part, arch)

    if problem.parts():  # such as statistics over more tiles than there are tickets for
        return [composed(problem, best_plan)]
    raise ValueError(
        f"conv2d: no {problem.algorithm!r} plan fits in {arch.max_workspace} bytes of workspace "
        "and keeps its sums accurate. Use the algorithm 'implicit', which needs no workspace."
    )


def _candidates(geometry: ConvGeometry, trusts_wgmma: Callable[[], bool]) -> Iterable[Candidate]:
    match geometry.problem.algorithm:
        case "auto":
            return [*depthwise.candidates(geometry), *_best_products(geometry, trusts_wgmma)]
        case "exact":
            return [*depthwise.candidates(geometry), *_implicit(geometry)]
        case "direct":
            return [*depthwise.candidates(geometry), *direct.candidates(geometry)]
        case "im2col":
            return _ranked(gemm.im2col(geometry))
        case "implicit":
            return _implicit(geometry)
        case "wgmma":
            if reason := wgmma.unsupported_reason(geometry):
                raise ValueError(f"conv2d: the algorithm 'wgmma' {reason}. Use 'auto'.")
            # A tensor map cannot describe an empty batch, whose gradients are still due.
            return (
                _of_families(geometry, wgmma.candidates)
                if geometry.shape.n
                else _implicit(geometry)
            )
    raise ValueError(
        f"conv2d: the algorithm {geometry.problem.algorithm!r} runs only on the CPU. Use 'auto'."
    )


def _ranked(candidates: Iterable[Candidate]) -> list[Candidate]:
    """The model is least sure between kinds of kernel, so the first few hold several kinds."""
    earlier: Counter[str] = Counter()

    def handicapped(candidate: Candidate) -> float:
        earlier[candidate.kind] += 1
        return candidate.cycles * _REPETITION ** earlier[candidate.kind]

    return sorted(sorted(candidates, key=lambda candidate: candidate.cycles), key=handicapped)


def _implicit(geometry: ConvGeometry) -> list[Candidate]:
    return _of_families(geometry, gemm.implicit, thin.candidates, halo.candidates)


def _of_families(geometry: ConvGeometry, *families: Family) -> list[Candidate]:
    found = [candidate for family in families for candidate in family(geometry)]
    # Only a timing may prefer a second launch to the best fused plan.
    fused = min((candidate.cycles for candidate in found), default=0)
    unfused = _unfused_statistics(geometry, families)
    return _ranked([*found, *(each._replace(cycles=max(each.cycles, fused)) for each in unfused)])


def _unfused_statistics(geometry: ConvGeometry, families: Iterable[Family]) -> Iterator[Candidate]:
    """The best plan that leaves them to a kernel of their own, in case fusing them loses."""
    if not geometry.fused.statistics:
        return
    parts = geometry.problem.parts()
    rest = next(part.problem for part in parts if isinstance(part.problem, ConvPass))
    plain = ConvGeometry.of(rest, geometry.arch)
    if plain.fused.statistics:  # something else would have to be peeled off first
        return
    for best in _of_families(plain, *families)[:1]:
        plan, tickets, cycles = best.among(geometry, parts, rest)
        plan = replace(plan, name=f"{plan.name} then statistics")
        yield Candidate(plan, tickets, cycles + 2 * LEVEL_LATENCY)  # that kernel has a tree too


def _best_products(geometry: ConvGeometry, trusts_wgmma: Callable[[], bool]) -> list[Candidate]:
    implicit = _implicit(geometry)
    if geometry.problem.flops < _MIN_WGMMA_FLOPS or wgmma.unsupported_reason(geometry):
        return implicit
    hopper = _of_families(geometry, wgmma.candidates)
    if not hopper or hopper[0].cycles > DOUBT * implicit[0].cycles or not trusts_wgmma():
        return implicit
    return _ranked(hopper + implicit)
