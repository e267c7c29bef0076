import json

import numpy as np
import pytest
from peers import optional

import pycnn
import pycnn.nn.functional as F
from pycnn.models import ARCHITECTURES, Recipe, create
from pycnn.models.weights import Weights
from pycnn.reference import relative_error

torch = optional("torch")

# The classic nets' counts are those of their papers, and the rest are timm's.
PARAMETERS = {
    "lenet5": 61_706,
    "deep-mnist": 3_274_634,
    "alexnet": 60_965_224,
    "zfnet": 62_357_608,
    "vgg16": 138_357_544,
    "resnet18": 11_689_512,
    "resnet34": 21_797_672,
    "resnet50": 25_557_032,
    "mobilenetv2": 3_504_872,
    "mobilenetv3_small": 2_542_856,
    "mobilenetv3_large": 5_483_032,
    "efficientnet_b0": 5_288_548,
    "convnext_atto": 3_695_520,
    "convnext_tiny": 28_589_128,
}
heavy = pytest.mark.exhaustive


@pytest.mark.parametrize("name", PARAMETERS)
def test_parameter_counts(name):
    with torch.device("meta"):
        model = ARCHITECTURES[name].build(torch.nn)
    assert sum(each.numel() for each in model.parameters()) == PARAMETERS[name]


def twins(name, **sizes):
    """A model and its float64 PyTorch twin, with the same weights and without dropout."""
    pycnn.manual_seed(0)
    model = create(name, **sizes)
    with torch.device("meta"):
        twin = ARCHITECTURES[name].build(torch.nn, **sizes)
    state = {key: torch.from_numpy(value.numpy()) for key, value in model.state_dict().items()}
    twin.load_state_dict(state, assign=True)
    for layer in (*model, *twin):
        if type(layer).__name__ == "Dropout":
            layer.p = 0.0
    return model, twin.double()


@pytest.mark.parametrize(
    ("name", "size"),
    [
        *((name, None) for name in ("lenet5", "deep-mnist", "shapes", "mnist-bn", "cifar-vgg")),
        ("speedrun", None),
        ("alexnet", 67),
        ("resnet18", 40),
        ("mobilenetv2", 40),
        ("mobilenetv3_small", 40),
        ("convnext_atto", 40),
        *(pytest.param(name, None, marks=heavy) for name in ("alexnet", "zfnet", "vgg16")),
    ],
)
def test_a_step_matches_pytorch(name, size, rng):
    model, twin = twins(name, image_size=size)
    _, channels, side, _ = ARCHITECTURES[name].batch_shape
    x = rng.standard_normal((2, channels, size or side, size or side), np.float32)
    y = np.array([0, 2])
    # In float32, one ReLU that rounds to the other side of zero changes whole gradients.
    model = model.to(pycnn.float64)
    losses = (
        F.cross_entropy(model(pycnn.tensor(x).double()), pycnn.tensor(y)),
        torch.nn.functional.cross_entropy(twin(torch.tensor(x).double()), torch.tensor(y)),
    )
    for loss, net, optim in zip(losses, (model, twin), (pycnn.optim, torch.optim), strict=True):
        loss.backward()
        optim.SGD(net.parameters(), lr=1.0).step()
    assert losses[0].item() == pytest.approx(losses[1].item(), rel=1e-8)
    for key, expected in twin.state_dict().items():
        np.testing.assert_allclose(
            model.state_dict()[key].numpy(), expected, 1e-6, 1e-8, err_msg=key
        )


@pytest.mark.parametrize("name", ["resnet18", "mobilenetv2"])
def test_weights_saved_by_pytorch_give_its_logits(name, tmp_path, rng):
    save_file = pytest.importorskip("safetensors.torch").save_file
    torch.manual_seed(0)
    twin = ARCHITECTURES[name].build(torch.nn, num_classes=7)
    x = rng.standard_normal((4, 3, 64, 64), np.float32)
    for layer in twin.modules():
        layer.momentum = 1.0
    with torch.no_grad():
        twin(torch.tensor(x))  # gives batch norm statistics that keep the signal alive
        expected = twin.eval()(torch.tensor(x)).numpy()
    save_file(twin.state_dict(), tmp_path / "w.safetensors")
    logits = create(name, weights=tmp_path / "w.safetensors").eval()(pycnn.tensor(x)).numpy()
    assert np.abs(logits - expected).max() < 1e-3 < expected.std(axis=0).min()


@heavy
@pytest.mark.parametrize("source", ["timm/resnet18.a1_in1k", "timm/mobilenetv2_100.ra_in1k"])
def test_published_weights_give_pytorchs_logits(source, rng):
    from safetensors.torch import load_file

    weights = Weights.open(source)
    twin = ARCHITECTURES[weights.model_name].build(torch.nn).eval()
    twin.load_state_dict(load_file(weights.path))
    x = rng.standard_normal((2, 3, 224, 224), np.float32)
    logits = create(weights.model_name, weights=source).eval()(pycnn.tensor(x)).numpy()
    assert np.abs(logits - twin(torch.tensor(x)).detach().numpy()).max() < 1e-3


@heavy
def test_alexnet_overfits_a_small_batch(rng):
    images, labels = rng.integers(0, 256, (8, 227, 227, 3), np.uint8), np.arange(8)
    options = {"steps": 40, "flip": False, "crop": 1.0, "jitter": 0.0}
    assert pycnn.fit("alexnet", (images, labels, images, labels), **options).test_accuracy == 1


@heavy
@pytest.mark.parametrize("name", ["zfnet", "vgg16"])
def test_the_largest_nets_take_a_step(name, rng):
    pycnn.manual_seed(0)
    model, y = create(name).eval(), pycnn.tensor([1, 2])
    x = pycnn.tensor(rng.standard_normal((2, 3, 224, 224), np.float32))
    before = F.cross_entropy(model(x), y)
    before.backward()
    pycnn.optim.SGD(model.parameters(), lr=1e-5).step()
    assert F.cross_entropy(model(x), y).item() < before.item()


@pytest.fixture
def saved(tmp_path):
    model = create("cifar-vgg", image_size=8).eval()
    pycnn.save(model.state_dict(), tmp_path / "model.safetensors")
    return model, tmp_path


def test_other_classes_get_a_new_head_and_grey_images_the_same_features(saved, rng):
    original, folder = saved
    model = create("cifar-vgg", in_channels=1, num_classes=4, image_size=8, weights=folder).eval()
    grey = rng.standard_normal((2, 1, 8, 8), np.float32)
    expected = original[:-1](pycnn.tensor(grey.repeat(3, 1))).numpy()
    assert relative_error(model[:-1](pycnn.tensor(grey)).numpy(), expected) < 1e-5
    assert model(pycnn.tensor(grey)).shape == (2, 4)


def test_a_hub_name_brings_weights_and_preprocessing(saved, monkeypatch):
    pytest.importorskip("huggingface_hub")
    original, folder = saved
    config = {"pretrained_cfg": {"mean": [0.1, 0.2, 0.3], "crop_pct": 0.95}}
    (folder / "config.json").write_text(json.dumps(config))
    hub = {("some/model", path.name): str(path) for path in folder.iterdir()}
    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda *request: hub[request])
    model = create("cifar-vgg", image_size=8, weights="some/model")
    assert pycnn.equal(model[-1].weight, original[-1].weight)
    preprocessing = Weights.open("some/model").preprocessing()
    assert (preprocessing["mean"], preprocessing["crop"]) == ((0.1, 0.2, 0.3), 0.95)
    with pytest.raises(OSError, match="some/other is not a file, and the hub did not give it"):
        create("cifar-vgg", weights="some/other")


def test_mistakes_are_named(saved):
    with pytest.raises(ValueError, match=r"no model 'lenet'\. Choose from lenet5"):
        create("lenet")
    with pytest.raises(ValueError, match="lenet5 needs a larger image size than 8x8"):
        create("lenet5", image_size=8)
    with pytest.raises(ValueError, match="does not fit this model"):
        create("lenet5", weights=saved[1])
    with pytest.raises(FileNotFoundError, match=r"missing/w\.safetensors"):
        create("lenet5", weights="missing/w.safetensors")


def test_the_configuration_names_the_model(tmp_path):
    model = create("convnext_atto", num_classes=3)
    state = {
        ("head." * key.startswith(("norm", "fc"))) + key: x for key, x in model.state_dict().items()
    }
    pycnn.save(state, tmp_path / "model.safetensors")
    with pytest.raises(ValueError, match="Say which model"):
        create(weights=tmp_path)
    (tmp_path / "config.json").write_text('{"architecture": "convnext_atto"}')
    assert pycnn.equal(create(weights=tmp_path)[-1].weight, model[-1].weight)
    with pytest.raises(ValueError, match="weights of convnext_atto, not of resnet18"):
        create("resnet18", weights=tmp_path)


@pytest.mark.parametrize(
    ("config", "named"),
    [
        ({"architecture": "tf_efficientnet_b0"}, "timm's tf_efficientnet_b0"),
        ({"architecture": "resnet18", "model_args": {"act_layer": "gelu"}}, "with act_layer=gelu"),
        ({"architecture": "resnet18", "global_pool": "max"}, "with global_pool=max"),
        ({"model_type": "resnet"}, "Transformers' resnet"),
        ({"architecture": "resnet18"}, "it has no conv1.weight"),
    ],
)
def test_another_model_is_refused_in_one_line(saved, config, named):
    (saved[1] / "config.json").write_text(json.dumps(config))
    with pytest.raises(ValueError, match=f"^[^\n]*{named}[^\n]*resnet50[^\n]*torch.compile[^\n]*$"):
        create(weights=saved[1])


def test_a_file_of_pytorchs_is_named_as_one(tmp_path):
    for zipped in (True, False):
        torch.save({}, tmp_path / "w.pth", _use_new_zipfile_serialization=zipped)
        with pytest.raises(ValueError, match=r"is a pickle of PyTorch's.*save_file"):
            create("resnet18", weights=tmp_path / "w.pth")


def test_deep_mnist_starts_as_published():
    model = create("deep-mnist")
    weights = model[7].weight.numpy()
    assert np.abs(weights).max() <= 0.2
    assert weights.std() == pytest.approx(0.08796, rel=0.01)  # of a normal cut at two deviations
    assert (model[7].bias.numpy() == np.float32(0.1)).all()


@pytest.mark.parametrize(
    ("schedule", "rates"),
    [
        ("constant", [1, 1, 1, 1]),
        ("step", [1, 1, 0.1, 0.01]),
        ("cosine", [1, 0.9045, 0.3455, 0.0002]),
        ("one-cycle", [0.05, 1, 0.5, 0.0004]),
    ],
)
def test_schedules(schedule, rates):
    recipe = Recipe(lr=1.0, schedule=schedule)
    assert [recipe.rate(step, 100) for step in (0, 20, 60, 99)] == pytest.approx(rates, abs=1e-4)
