"""The cases, the shapes that name them, and the check that comes before any timing."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import pycnn
from pycnn import problems
from pycnn.bench import cases, catalogue, implementations
from pycnn.bench.cases import Chain, Kernel, Setup
from pycnn.bench.implementations import Implementation
from pycnn.bench.nets import CLASSICS, NETS, UNTUNED, TrainingStep
from pycnn.bench.runner import Standard
from pycnn.bench.suites import SUITES, label, layer
from pycnn.dtypes import bfloat16

CPU = Setup("cpu")
RAGGED = "n=6,c=6,h=11,w=9,k=10,r=3,s=2,stride=2,pad=1,groups=2"
KERNEL_KINDS = [kind for kind in catalogue.KINDS if kind != "step"]
OURS = Implementation("pycnn")


@pytest.fixture
def repeated(monkeypatch):
    """Even a small batch is made of copies of a miniature."""
    monkeypatch.setattr(cases, "_REFERENCE_BYTES", 4000)


def mismatches(kind, library, setup=CPU):
    """For each case and mode that the library has, what is wrong with its results."""
    if library == "torch":
        pytest.importorskip("torch")
    found = {}
    for case in catalogue.cases(kind, setup, shape=RAGGED):
        values, expected = case.prepare()
        for each in implementations.lineup(
            case, implementations.PEERS, ("nchw", "channels-last", "default")
        ):
            if each.library == library and (trial := implementations.trial(each, case, values)):
                trial.run()
                mismatch = Standard("it", expected).mismatch(case, each, trial.results)
                found[case.pass_name, each.mode] = mismatch
    return found


@pytest.mark.parametrize("library", ["pycnn", "torch"])
@pytest.mark.parametrize("kind", KERNEL_KINDS)
def test_both_libraries_pass_every_case(kind, library, repeated):
    found = mismatches(kind, library)
    assert len(found) >= 2
    assert found == dict.fromkeys(found)


@pytest.mark.parametrize("library", ["numpy", pytest.param("numba", marks=pytest.mark.exhaustive)])
@pytest.mark.parametrize("kind", ["conv", "gemm", "pool", "relu", "softmax"])
def test_host_peers_pass_their_cases(kind, library, repeated):
    found = mismatches(kind, library)
    assert len(found) >= 2
    assert found == dict.fromkeys(found)


@pytest.mark.parametrize("kind", ["conv", "block", "pool", "softmax"])
def test_torch_passes_in_bfloat16_as_a_gpu_would_run_it(kind, repeated):
    found = mismatches(kind, "torch", Setup("cpu", "bfloat16"))
    assert set(found.values()) == {None}


def test_the_loop_nest_convolves():
    assert list(mismatches("conv", "numba").values()) == [None] * 3


def test_every_problem_has_a_row():
    kinds = {getattr(problems, name) for name in problems.__all__}
    concrete = {k for k in kinds if issubclass(k, problems.Problem) and not k.__subclasses__()}
    found = [case for kind in KERNEL_KINDS for case in catalogue.cases(kind, CPU, "tiny")]
    assert {type(case.problem) for case in found if isinstance(case, Kernel)} == concrete


@pytest.mark.parametrize("wrong", [np.nan, 1e3])
@pytest.mark.parametrize("place", [0, -1])
def test_one_wrong_element_at_either_end_of_the_batch_is_refused(place, wrong, repeated):
    [case] = catalogue.cases("conv", CPU, shape=RAGGED, passes=["forward"])
    _, expected = case.prepare()
    y = case.enlarged("y", expected["y"])
    standard = Standard("the reference", expected)
    assert case.copies > 1
    assert standard.mismatch(case, OURS, {"y": case.ends("y", y)}) is None
    y.flat[place] = wrong
    assert "y differs from the reference" in standard.mismatch(case, OURS, {"y": case.ends("y", y)})


def test_a_peer_that_gives_nothing_is_refused():
    [case] = catalogue.cases("relu", CPU, "tiny", passes=["forward"])
    assert Standard("it", case.prepare()[1]).mismatch(case, Implementation("torch"), {})


@pytest.mark.parametrize(
    "name", [*UNTUNED, *(pytest.param(name, marks=pytest.mark.exhaustive) for name in CLASSICS)]
)
def test_steps_agree_with_torch(name):
    pytest.importorskip("torch")
    case = TrainingStep(name, "step", CPU, batch_size=3)
    values, _ = case.prepare()
    peer, *ours = implementations.lineup(case, ["torch"], ["channels-last"])
    standard = Standard.set_by(peer, implementations.trial(peer, case, values).results)
    assert [each.mode for each in ours] == ["eager", "compiled"]
    for each in ours:
        assert (
            standard.mismatch(case, each, implementations.trial(each, case, values).results) is None
        )


def test_warming_up_for_a_graph_leaves_torch_untrained(monkeypatch):
    """The capture itself needs a GPU, so here a replay is a plain call."""
    pytest.importorskip("torch")
    case, peer = (
        TrainingStep("mnist-bn", "step", CPU, batch_size=4),
        Implementation("torch", "nchw"),
    )
    values, _ = case.prepare()
    plain = implementations.trial(peer, case, values).results["loss"]

    def warmed(library, workload, *inputs):
        library._warm_up(lambda: workload(*inputs))
        return lambda: workload(*inputs)

    monkeypatch.setattr(peer.module().Library, "whole", warmed)
    np.testing.assert_array_equal(implementations.trial(peer, case, values).results["loss"], plain)


@pytest.mark.parametrize("mode", ["default", "channels-last"])
def test_only_the_default_row_leaves_pytorch_as_it_comes_on_a_gpu(mode, monkeypatch, request):
    torch = pytest.importorskip("torch")
    for function in ("set_device", "set_stream", "Stream"):
        monkeypatch.setattr(torch.cuda, function, lambda *_: None)
    cudnn, matmul = torch.backends.cudnn, torch.backends.cuda.matmul
    settings = (cudnn, "benchmark"), (cudnn, "allow_tf32"), (matmul, "allow_tf32")
    for owner, name in settings:
        request.addfinalizer(partial(setattr, owner, name, getattr(owner, name)))
    library = Implementation("torch").module().Library(Setup("cuda:0", "bfloat16"), mode)
    library.setup = Setup("cpu", "bfloat16")
    model = library.place(torch.nn.Conv2d(2, 2, 3))
    with library.precision():
        y = model(library.tensor(np.ones((1, 2, 5, 5), bfloat16)))
    fused = library.adam(model, 0.1).defaults["fused"]
    assert [*(getattr(*each) for each in settings), y.dtype, y.is_contiguous(), fused] == {
        "default": [False, True, False, torch.float32, True, None],
        "channels-last": [True, False, False, torch.bfloat16, False, True],
    }[mode]


def test_the_default_row_alone_may_round_as_tf32_does():
    [case] = catalogue.cases("conv", Setup("cuda:0"), shape=RAGGED, passes=["forward"])
    standard = Standard("it", case.prepare()[1])
    results = {"y": [standard.values["y"] * 1.001]}
    lineup = implementations.lineup(case, ["torch"], ["nchw", "default"])
    assert [each.name for each in lineup if not standard.mismatch(case, each, results)] == [
        "torch-default"
    ]


def test_pycnn_takes_the_probes_on_a_gpu(machine):
    """The simulator's small shapes, by a GPU's path: tuned, in graphs and between events."""
    for case in catalogue.cases("probes", Setup("sim", "bfloat16")):
        case = replace(case, setup=Setup("cuda:0", "bfloat16"))
        values, expected = case.prepare()
        results = implementations.start(OURS, case, values)
        assert Standard("it", expected).mismatch(case, OURS, results) is None
        facts = implementations.facts(OURS, case)
        if isinstance(case, Chain):
            assert implementations.seconds(OURS, 1) > 0
            graph = [(each.overlap, each.runs) for each in machine.launches[-20:]]
            assert graph == [(case.pass_name == "overlap", 1)] * 20
        else:
            assert facts["plan"] in facts["candidates"]
        implementations.finish(case)


def test_a_step_that_leaves_a_layer_untrained_is_refused(monkeypatch):
    case, eager = (
        TrainingStep("lenet5", "step", CPU, batch_size=4),
        Implementation("pycnn", "eager"),
    )
    values, _ = case.prepare()
    standard = Standard.set_by(eager, implementations.trial(eager, case, values).results)
    adam = pycnn.optim.Adam
    monkeypatch.setattr(pycnn.optim, "Adam", lambda every, rate: adam([*every][2:], rate))
    lazy = implementations.trial(eager, case, values)
    assert "progress differs" in standard.mismatch(case, eager, lazy.results)


@pytest.mark.parametrize("name", ["lenet5", "deep-mnist", "shapes", "cifar-vgg", "speedrun"])
def test_a_model_suite_has_the_model_layers(name):
    n, *image = NETS[name].batch_shape
    x, found = pycnn.zeros(2, *image), set()
    for module in NETS[name].build(pycnn.nn):
        if isinstance(module, pycnn.nn.Conv2d):
            sizes = module.out_channels, module.kernel_size, module.stride, module.padding
            found.add(layer(n, x.shape[1], x.shape[2:], *sizes))
        x = module(x)
    assert found == set(SUITES[name].values())


def test_published_suites_have_their_distinct_layers():
    assert [len(SUITES[name]) for name in ("resnet50", "vgg16", "deepbench")] == [23, 9, 90]


@pytest.mark.parametrize(
    ("kind", "shape", "name"),
    [
        ("conv", "n=6,c=21,h=19,w=23,k=35,r=3,s=5", "6x21x19x23 k35 3x5"),
        ("conv", " N=2, c=4,h=9,k=6,r=3,pad=2,dilation=2,groups=2", "2x4x9x9 k6 3x3 p2 d2 g2"),
        ("gemm", "m=5,n=7,k=3", "5x3 k7"),
        ("gemm", "n=2,c=3,h=5,k=7,r=2", "32x12 k7"),
        ("pool", "n=2,c=3,h=9,w=8,r=3,stride=2", "2x3x9x8 3x3"),
        ("softmax", "n=2,c=30", "2x30"),
    ],
)
def test_shapes(kind, shape, name):
    assert {case.name for case in catalogue.cases(kind, CPU, shape=shape)} == {name}


@pytest.mark.parametrize(
    ("kind", "options", "message"),
    [
        ("conv", {"shape": "n=2,c=3"}, "lacks k"),
        ("conv", {"shape": "n=2,n=3"}, "n twice"),
        ("conv", {"shape": "n=0,c=1,k=1"}, "n must be positive"),
        ("conv", {"shape": "n=-1"}, "'n=-1' is not NAME=SIZE"),
        ("conv", {"shape": "n=1,c=1,h=2,k=1,r=3"}, "kernel spans 3x3"),
        ("conv", {"shape": "n=1,c=3,k=2,groups=2"}, "3 channels do not form 2 groups"),
        ("conv", {"shape": "n=999999999,c=999,h=999,k=1"}, "this machine has"),
        ("pool", {"shape": "n=9,c=999,h=999999999"}, "this machine has"),
        ("conv", {"suite": "large"}, "no suite 'large'. Choose from lenet5"),
        ("conv", {"suite": "small", "shape": RAGGED}, "only one of"),
        ("conv", {"passes": ["backward"]}, "Choose from forward, dgrad, wgrad, eager"),
        ("conv", {"models": ["lenet5"]}, "are for `step`"),
        ("step", {"models": ["lenet"]}, "no model 'lenet'"),
        ("step", {"shape": RAGGED}, "no --shape"),
        ("convs", {}, "no benchmark 'convs'"),
    ],
)
def test_mistakes_are_named(kind, options, message):
    with pytest.raises(ValueError, match=message):
        catalogue.cases(kind, CPU, **options)


_KEYS = st.sampled_from([*"nchwkrsm", "stride", "pad", "dilation", "groups"])
_SIZES = st.dictionaries(_KEYS, st.integers(0, 9) | st.just(999_999_937))
_NEARLY_VALID = _SIZES.map(
    lambda sizes: ",".join(f"{k}={v}" for k, v in (dict.fromkeys("nchk", 4) | sizes).items())
)


@settings(max_examples=200, derandomize=True, database=None, deadline=None)
@given(st.sampled_from(KERNEL_KINDS), st.text(max_size=12) | _NEARLY_VALID)
def test_any_shape_gives_cases_or_a_value_error(kind, text):
    try:
        found = catalogue.cases(kind, CPU, shape=text)
    except ValueError as error:
        assert str(error)
    else:
        assert all(problem.traffic > 0 for case in found for problem in case.problems)


def test_cold_kernels_rotate_through_more_than_any_cache_and_a_gpu_replays_many_calls():
    [warm] = catalogue.cases("relu", CPU, shape="n=128,c=1024", passes=["forward"])
    cold, on_gpu = (replace(warm, setup=s) for s in (Setup("cpu", cold=True), Setup("cuda:0")))
    assert [(case.sets, case.burst, case.cold) for case in (warm, cold, on_gpu)] == [
        (1, 1, False),
        (256, 256, True),
        (1, 64, False),
    ]


def test_labels_tell_layers_apart():
    assert label(layer(4, 1, (161, 700), 32, (5, 20), (2, 1))) == "4x1x161x700 k32 5x20 s2x1 p2x10"
