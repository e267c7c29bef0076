"""ONNX's own node tests, for the forms of each op that PyTorch's arguments can express."""

import functools
import importlib
import warnings

import numpy as np
import onnx
import onnx.backend.test.case.node as node_cases
import pytest

import pycnn
import pycnn.nn.functional as F


class Inexpressible(Exception):
    pass


def require(condition):
    if not condition:
        raise Inexpressible


def window(x, auto_pad=b"NOTSET", pads=(0,) * 4, strides=(1, 1)):
    require(x.ndim == 4 and auto_pad == b"NOTSET" and pads[:2] == pads[2:])
    return {"stride": strides, "padding": pads[:2]}


def pads_fit(kernel_shape, pads=(0,), **_):
    return 2 * max(pads) <= min(kernel_shape)


def global_pool(pool):
    return lambda x: require(x.ndim == 4) or pool(x, 1)


def conv(x, w, b=None, *, kernel_shape=None, dilations=1, group=1, **rest):
    if rest.get("auto_pad") == b"SAME_UPPER":
        return F.conv2d(x, w, b, rest["strides"], "same", dilations, group)
    return F.conv2d(x, w, b, dilation=dilations, groups=group, **window(x, **rest))


def conv_transpose(x, w, *, kernel_shape=None, dilations=1, group=1, output_padding=0, **rest):
    require("output_shape" not in rest)
    options = {"output_padding": output_padding, "groups": group, "dilation": dilations}
    return F.conv_transpose2d(x, w, **options, **window(x, **rest))


def max_pool(x, *, kernel_shape, dilations=1, ceil_mode=0, storage_order=0, **rest):
    require(not storage_order and x.is_floating_point() and pads_fit(kernel_shape, **rest))
    options = {"dilation": dilations, "ceil_mode": bool(ceil_mode), "return_indices": True}
    return F.max_pool2d(x, kernel_shape, **options, **window(x, **rest))


def average_pool(x, *, kernel_shape, dilations=(1, 1), ceil_mode=0, count_include_pad=0, **rest):
    require(set(dilations) == {1} and pads_fit(kernel_shape, **rest))
    options = {"ceil_mode": bool(ceil_mode), "count_include_pad": bool(count_include_pad)}
    return F.avg_pool2d(x, kernel_shape, **options, **window(x, **rest))


def max_unpool(x, indices, output_shape=None, *, kernel_shape, strides):
    # For an output_shape, ONNX pads the result where PyTorch widens the plane.
    require(output_shape is None and x.ndim == 4)
    return F.max_unpool2d(x, indices, kernel_shape, strides)


def batch_norm(x, scale, bias, mean, var, *, epsilon=1e-5, training_mode=0):
    """ONNX tracks the biased variance and PyTorch the unbiased, so that output is left out."""
    return F.batch_norm(x, mean, var, scale, bias, bool(training_mode), 0.1, epsilon), mean


def gemm(a, b, c=0.0, *, alpha=1.0, beta=1.0, transA=0, transB=0):
    require(a.ndim == 2)
    a = a.T if transA else a
    return alpha * (F.linear(a, b) if transB else a @ b) + beta * c


def loss(function):
    def translated(x, labels, weight=None, *, reduction=b"mean", ignore_index=-100):
        return function(x, labels, weight, reduction=reduction.decode(), ignore_index=ignore_index)

    return translated


def lrn(x, *, size, alpha=1e-4, beta=0.75, bias=1.0):
    require(size % 2)
    return F.local_response_norm(x, size, alpha, beta, bias)


def flatten(x, axis=1):
    return x.reshape(int(np.prod(x.shape[:axis])), -1)


OPS = {
    "Add": pycnn.add,
    "AveragePool": average_pool,
    "BatchNormalization": batch_norm,
    "Concat": lambda *tensors, axis: pycnn.cat(tensors, axis),
    "Conv": conv,
    "ConvTranspose": conv_transpose,
    "Flatten": flatten,
    "Gelu": lambda x, approximate=b"none": F.gelu(x, approximate.decode()),
    "Gemm": gemm,
    "GlobalAveragePool": global_pool(F.adaptive_avg_pool2d),
    "GlobalMaxPool": global_pool(F.adaptive_max_pool2d),
    "LeakyRelu": lambda x, alpha=0.01: F.leaky_relu(x, alpha),
    "LogSoftmax": lambda x, axis=-1: F.log_softmax(x, axis),
    "LRN": lrn,
    "MatMul": pycnn.matmul,
    "MaxPool": max_pool,
    "MaxUnpool": max_unpool,
    "NegativeLogLikelihoodLoss": loss(F.nll_loss),
    "Relu": F.relu,
    "Sigmoid": F.sigmoid,
    "Softmax": lambda x, axis=-1: F.softmax(x, axis),
    "SoftmaxCrossEntropyLoss": loss(F.cross_entropy),
    "Tanh": F.tanh,
}
MODULES = {
    "BatchNormalization": "batch_normalization",
    "SoftmaxCrossEntropyLoss": "softmax_cross_entropy_loss",
}


@functools.cache
def cases_of(op):
    """Importing an op's module adds its cases; collect_testcases would build those of all ops."""
    with warnings.catch_warnings(action="ignore"):
        importlib.import_module(f"{node_cases.__name__}.{MODULES.get(op, op.lower())}")
    single = [case for case in node_cases._NodeTestCases if len(case.model.graph.node) == 1]
    return [case for case in single if case.model.graph.node[0].op_type == op]


def check(case, op, device):
    """Whether the case can be expressed. If so, it must pass within its own tolerances."""
    ((inputs, outputs),), (node,) = case.data_sets, case.model.graph.node
    attributes = {each.name: onnx.helper.get_attribute_value(each) for each in node.attribute}
    try:
        require(all(each.dtype in pycnn.dtypes.ALL for each in inputs))
        results = OPS[op](*(pycnn.tensor(each, device=device) for each in inputs), **attributes)
    except Inexpressible:
        return False
    results = results if isinstance(results, tuple) else [results]
    for got, expected in zip(results, outputs, strict=False):
        np.testing.assert_allclose(got.numpy(), expected, case.rtol, case.atol, strict=True)
    return True


@pytest.mark.parametrize("op", OPS)
def test_onnx_node_cases(op, device):
    assert sum(check(case, op, device) for case in cases_of(op))
