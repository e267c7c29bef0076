"""Data sets and batches for a training loop of one's own, as in `torch.utils.data`."""

# ruff: noqa: F401  (every import is a public name)

from pycnn.utils.data.collate import default_collate, default_convert
from pycnn.utils.data.dataloader import DataLoader
from pycnn.utils.data.dataset import (
    ConcatDataset,
    Dataset,
    IterableDataset,
    Subset,
    TensorDataset,
    random_split,
)
from pycnn.utils.data.sampler import (
    BatchSampler,
    RandomSampler,
    Sampler,
    SequentialSampler,
    SubsetRandomSampler,
    WeightedRandomSampler,
)
from pycnn.utils.data.worker import get_worker_info
