"""Problems: frozen descriptions of work, which the reference and every back end can carry out."""

from pycnn.problems.base import Operand, Part, Problem, Shape
from pycnn.problems.conv import (
    ActivationGrad,
    Conv,
    ConvDgrad,
    ConvPass,
    ConvShape,
    ConvWgrad,
    Epilogue,
)
from pycnn.problems.elementwise import Map, View
from pycnn.problems.group_norm import GroupNorm, GroupNormGrad
from pycnn.problems.indexing import Scatter, Take
from pycnn.problems.normalisation import (
    BatchNorm,
    BatchNormGrad,
    BatchNormSums,
    LocalResponse,
    LocalResponseGrad,
    Moments,
)
from pycnn.problems.optimiser import Settings, Update
from pycnn.problems.pooling import (
    AvgPool,
    AvgPoolGrad,
    MaxPool,
    MaxPoolGrad,
    PoolIndices,
    PoolShape,
)
from pycnn.problems.random import Draw, Dropout, Random, RandomIntegers
from pycnn.problems.resampling import Resample
from pycnn.problems.rows import CrossEntropy, Reduce, Softmax, SoftmaxGrad, Sort
from pycnn.problems.sampling import Augment, GatherBatch
from pycnn.problems.window import Axis, Window

__all__ = [
    "ActivationGrad",
    "Augment",
    "AvgPool",
    "AvgPoolGrad",
    "Axis",
    "BatchNorm",
    "BatchNormGrad",
    "BatchNormSums",
    "Conv",
    "ConvDgrad",
    "ConvPass",
    "ConvShape",
    "ConvWgrad",
    "CrossEntropy",
    "Draw",
    "Dropout",
    "Epilogue",
    "GatherBatch",
    "GroupNorm",
    "GroupNormGrad",
    "LocalResponse",
    "LocalResponseGrad",
    "Map",
    "MaxPool",
    "MaxPoolGrad",
    "Moments",
    "Operand",
    "Part",
    "PoolIndices",
    "PoolShape",
    "Problem",
    "Random",
    "RandomIntegers",
    "Reduce",
    "Resample",
    "Scatter",
    "Settings",
    "Shape",
    "Softmax",
    "SoftmaxGrad",
    "Sort",
    "Take",
    "Update",
    "View",
    "Window",
]
