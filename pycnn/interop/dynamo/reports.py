"""What was lowered, and what was left to PyTorch."""

from collections import Counter
from dataclasses import dataclass, field

from torch.fx import Node

from pycnn.interop.dynamo.facts import subgraphs, tensors_of
from pycnn.interop.dynamo.ops import name_of


@dataclass
class Report:
    """Counts of the ops in the graphs that have run, but for views that cost nothing."""

    graphs: int = 0
    regions: int = 0
    lowered: Counter[str] = field(default_factory=Counter)
    left: Counter[tuple[str, str]] = field(default_factory=Counter)  # by name and reason

    def note(self, node: Node, reason: str) -> None:
        """A node that is left, with the ops of any graphs that it is given."""
        if tensors_of(node):
            self.left[name_of(node), reason] += 1
        for graph in subgraphs(node):
            for inner in graph.graph.nodes:
                if inner.op.startswith("call"):
                    self.note(inner, f"it is inside {name_of(node)}")

    def __str__(self) -> str:
        lines = [f"Graphs: {self.graphs}. Regions lowered: {self.regions}."]
        if self.lowered:
            lines.append("Lowered to pycnn:")
            lines += [f"{count:6} {name}" for name, count in self.lowered.most_common()]
        if self.left:
            lines.append("Left to PyTorch:")
            lines += [f"{n:6} {name}: {reason}" for (name, reason), n in self.left.most_common()]
        return "\n".join(lines)


latest: dict[object, Report] = {}  # of each graph's latest partition


def report() -> Report:
    """What has been lowered, and what left to PyTorch and why, since `torch.compiler.reset()`."""
    total = Report()
    for each in list(latest.values()):
        total.graphs += each.graphs
        total.regions += each.regions
        total.lowered += each.lowered
        total.left += each.left
    return total
