"""`torch.compile(model, backend="pycnn")`, which PyTorch finds through an entry point.

Dynamo gives the back end a graph of PyTorch's own calls. For each set of sizes that it meets:

1. `facts` works out every node's shape and strides, and `aliases` which share memory;
2. `ops` finds pycnn's form of each op, and `trial` checks that it fits;
3. `partition` gathers runs of those ops into regions, and leaves the rest to PyTorch;
4. `recording` traces and fuses both passes of a region, and `passes` runs them;
5. `region` makes them one node of PyTorch's autograd.
"""

from pycnn.interop.dynamo.graphs import backend
from pycnn.interop.dynamo.reports import report

__all__ = ["backend", "report"]
