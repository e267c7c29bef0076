import fcntl
import json
import os
import shutil
import signal

import numpy as np
import pytest
from peers import optional
from sample_data import bars, same_weights, write_folders

import pycnn
from pycnn import nn
from pycnn.data import Dataset
from pycnn.data.loader import BatchLoader
from pycnn.data.preprocessing import Preprocessing
from pycnn.models import ARCHITECTURES, Recipe
from pycnn.train import Run, cross_validate, fit, summarise_folds, trainer
from pycnn.train.order import Order
from pycnn.train.step import TrainingStep

torch = optional("torch")

pytestmark = pytest.mark.filterwarnings("error:pycnn.compile has recorded")

DATA = (*bars(50), *bars(30, seed=1))
# Dropout, batch norm, every augmentation and a short last batch: all the state that a run has.
RICH = {"model": "mnist-bn", "data": DATA, "batch_size": 16, "steps": 11}
RICH |= {"flip": True, "shift": 1, "jitter": 0.2, "crop": 0.9, "rotate": 10, "colour": 0.2}


def linear(classes=3):
    pycnn.manual_seed(0)
    return nn.Sequential(nn.Flatten(), nn.Linear(144, classes))


def test_a_saved_run_is_the_run_that_was_trained(tmp_path):
    run = fit("lenet5", DATA, epochs=10, batch_size=10, shift=0, out=tmp_path)
    assert run.test_accuracy == 1
    assert run.history[-1]["loss"] < run.history[0]["loss"] / 5
    assert sorted(os.listdir(tmp_path)) == ["model.safetensors", "run.json"]
    loaded = Run.load(tmp_path)
    assert (loaded.settings, loaded.results) == (run.settings, run.results)
    assert same_weights(loaded.model, run.model) and not loaded.model.training
    np.testing.assert_array_equal(loaded.confusion, np.eye(3) * 10)


def test_training_follows_pytorch_step_by_step():
    recipe = {"optimiser": "sgd", "lr": 0.05, "batch_size": 16, "steps": 6, "label_smoothing": 0.1}
    model, twin = (ARCHITECTURES["lenet5"].build(each, 1, 3, 12) for each in (nn, torch.nn))
    model.load_state_dict({key: value.numpy() for key, value in twin.state_dict().items()})
    run = fit(model, DATA, **recipe, precision="float32")

    recipe, (x, y) = run.settings.recipe, map(torch.tensor, DATA[:2])
    optimiser = recipe.create_optimiser(torch.optim, twin.parameters())
    for step, rows in enumerate(Order(50, recipe, 0).batches(0)):
        optimiser.zero_grad()
        optimiser.param_groups[0]["lr"] = recipe.rate(step, 6)
        logits = twin(x[rows, None] / 255)
        loss = torch.nn.functional.cross_entropy(logits, y[rows], label_smoothing=0.1)
        loss.backward()
        optimiser.step()
        assert run.history[step]["loss"] == pytest.approx(loss.item(), rel=1e-5)
        assert run.history[step]["accuracy"] == (logits.argmax(1) == y[rows]).double().mean()
    for key, expected in twin.state_dict().items():
        np.testing.assert_allclose(model.state_dict()[key].numpy(), expected, atol=1e-5)


def test_the_seed_decides_the_result():
    first, again, other = (fit(**RICH, seed=seed).model for seed in (1, 1, 2))
    assert same_weights(first, again) and not same_weights(first, other)


@pytest.mark.parametrize("memory_limit", [0, 144 * 40])
def test_streaming_gives_the_same_bits(memory_limit, tmp_path):
    options = RICH | {"data": write_folders(tmp_path, *bars(56))}
    held, streamed = fit(**options), fit(**options, memory_limit=memory_limit)
    assert same_weights(held.model, streamed.model) and held.history == streamed.history


def test_a_stream_holds_one_chunk_and_reads_one_ahead(monkeypatch):
    split, sizes = Dataset.from_arrays(*DATA).train, []
    read = split.images.read
    monkeypatch.setattr(
        split.images, "read", lambda rows, form: sizes.append(len(rows)) or read(rows, form)
    )
    plain = Preprocessing.plain(split, (12, 12), 1)
    loader = BatchLoader(split, plain, pycnn.device("cpu"), largest_batch=5, memory_limit=144 * 10)
    batches = loader.load(np.split(np.arange(50), 10))
    x, _ = loader.gather(next(batches), plain.crops()[0])
    batches.close()
    np.testing.assert_allclose(x.numpy()[:, 0], DATA[0][:5] / 255, rtol=1e-6)
    assert sizes == [10, 10]


def test_held_images_reach_the_device_a_block_at_a_time(device, monkeypatch):
    monkeypatch.setattr("pycnn.data.loader.CHUNK_BYTES", 1)
    images, labels = bars(600, side=7)
    split = Dataset.from_arrays(images, labels).train
    plain, chosen = Preprocessing.plain(split, (7, 7), 1), np.array([0, 255, 256, 599])
    loader = BatchLoader(split, plain, device, largest_batch=4)
    x, y = loader.gather(next(loader.load([chosen])), plain.crops()[0])
    np.testing.assert_allclose(x.numpy()[:, 0], images[chosen] / 255, rtol=1e-6)
    np.testing.assert_array_equal(y.numpy(), split.labels[chosen])


def test_the_host_reads_only_now_and_then(monkeypatch):
    device, reads = pycnn.device("cpu"), []
    read = device.read
    monkeypatch.setattr(device, "read", lambda *args: reads.append(1) or read(*args))
    history = fit(linear(), DATA, steps=3000, batch_size=2).history
    assert 0 < len(reads) < 600
    assert np.diff([entry["step"] for entry in history]).min() >= 30


def at_step(monkeypatch, number, action):
    """Calls `action` just before that step, counted from 1."""
    call, calls = TrainingStep.take, iter(range(1, 10**9))

    def interrupted(self, *args):
        if next(calls) == number:
            action()
        call(self, *args)

    monkeypatch.setattr(TrainingStep, "take", interrupted)


def signal_at_step(request, step, number=signal.SIGINT, handler=signal.default_int_handler):
    """It sets the handler too, as a job in the background inherits one that ignores SIGINT."""
    inherited = signal.signal(number, handler)
    request.addfinalizer(lambda: signal.signal(number, inherited))
    at_step(request.getfixturevalue("monkeypatch"), step, lambda: signal.raise_signal(number))


def interrupt():
    raise KeyboardInterrupt


@pytest.mark.parametrize(
    ("stop", "options"),
    [
        (2, {}),
        (5, {"optimiser": "sgd"}),
        (8, {"precision": "float16"}),  # which the CPU records, and resumes, as float32
        (10, {"memory_limit": 0}),
        (11, {"steps": 300, "model": "lenet5"}),
        (10, {"balance": True, "keep_best": True, "patience": 2}),
    ],
    ids=["before_any", "sgd", "float16", "streaming", "between_records", "best"],
)
def test_a_resumed_run_has_the_same_bits(stop, options, tmp_path, monkeypatch):
    options = RICH | options
    unbroken = fit(**options)
    at_step(monkeypatch, stop, interrupt)
    with pytest.raises(KeyboardInterrupt):
        fit(**options, out=tmp_path, checkpoint_every=2)
    with pytest.raises(ValueError, match="has not finished"):
        Run.load(tmp_path)
    pycnn.manual_seed(99)
    resumed = fit(data=DATA, out=tmp_path, resume=True)
    assert same_weights(resumed.model, unbroken.model) and resumed.history == unbroken.history


@pytest.mark.parametrize(
    ("stop", "number", "handler", "raised"),
    [
        (5, signal.SIGINT, signal.default_int_handler, KeyboardInterrupt),
        (11, signal.SIGINT, signal.default_int_handler, KeyboardInterrupt),
        (5, signal.SIGTERM, signal.SIG_DFL, SystemExit),
    ],
)
def test_a_signal_saves_the_step_that_it_falls_in(
    stop, number, handler, raised, tmp_path, capsys, request
):
    unbroken = fit(**RICH)
    signal_at_step(request, stop, number, handler)
    with pytest.raises(raised):
        fit(**RICH, out=tmp_path)
    assert signal.getsignal(number) is handler
    resumed, said = fit(data=DATA, out=tmp_path, resume=True), capsys.readouterr().err
    assert f"--resume --out {tmp_path}" in said and f"Resuming after step {stop}." in said
    assert same_weights(resumed.model, unbroken.model) and resumed.history == unbroken.history


@pytest.mark.parametrize(
    "edit", [{"mean": [float("nan")]}, {"std": [1, 1]}, {"size": [12.0, 12]}, {"resample": "Cubic"}]
)
def test_a_bad_edit_of_the_preprocessing_is_named(edit, tmp_path):
    fit(linear(), DATA, steps=1, out=tmp_path)
    content = json.loads((tmp_path / "run.json").read_text())
    content["settings"]["preprocessing"] |= edit
    (tmp_path / "run.json").write_text(json.dumps(content))
    with pytest.raises(ValueError, match=f"run.json cannot be read: {min(edit)} must be"):
        Run.load(tmp_path, model=linear())


def test_checkpoints_are_written_unasked_and_removed_at_the_end(tmp_path, monkeypatch):
    monkeypatch.setattr(trainer, "_CHECKPOINT_SECONDS", -1)
    seen = []
    at_step(monkeypatch, 3, lambda: seen.extend(os.listdir(tmp_path)))
    fit(linear(), DATA, steps=4, out=tmp_path)
    assert set(seen) - set(os.listdir(tmp_path)) == {"checkpoint.safetensors"}


def test_a_run_is_never_overwritten(tmp_path):
    first = fit("lenet5", DATA, steps=2, out=tmp_path)
    with pytest.raises(FileExistsError, match="already holds a run"):
        fit("lenet5", DATA, steps=2, out=tmp_path)
    with pytest.raises(ValueError, match="has steps 2, and cannot resume with 3"):
        fit("lenet5", DATA, steps=3, out=tmp_path, resume=True)
    with pytest.raises(ValueError, match="not the data that this run began with"):
        fit("lenet5", bars(50, seed=7), out=tmp_path, resume=True)
    assert fit(data=DATA, out=tmp_path, resume=True).results == first.results
    assert [fit(linear(), DATA, steps=1, runs=tmp_path / "runs").path.name for _ in "ab"] == [
        "1",
        "2",
    ]


def test_resuming_never_starts_a_run(tmp_path):
    for start in (fit, cross_validate):
        with pytest.raises(FileNotFoundError, match=r"no run to resume|is not a run"):
            start("lenet5", DATA, out=tmp_path / "mistyped", resume=True)
    assert not os.listdir(tmp_path)


@pytest.mark.parametrize("array", range(4), ids=["image", "label", "test_image", "test_label"])
def test_resuming_notices_any_change_of_data(array, tmp_path):
    data = (*bars(300), *bars(300, seed=1))
    fit(linear(), data, steps=1, out=tmp_path)
    data[array][1:2].flat[0] ^= 1
    with pytest.raises(ValueError, match="not the data that this run began with"):
        fit(linear(), data, out=tmp_path, resume=True)


def test_fit_leaves_the_global_generators_alone():
    pycnn.manual_seed(5)
    before = pycnn.get_rng_state().tolist()
    fit(**RICH)
    assert pycnn.get_rng_state().tolist() == before


def test_only_the_device_that_is_named_is_opened(tmp_path, monkeypatch):
    monkeypatch.setenv("PYCNN_DEVICE", "one that fails to open")
    fit(**RICH, device="cpu", out=tmp_path, keep_best=True, checkpoint_every=3)
    fit(data=bars(30, classes=2, seed=5), weights=tmp_path, steps=1, head_epochs=1, device="cpu")
    assert len(pycnn.predict(tmp_path, DATA[2], device="cpu")) == 30


def test_two_processes_cannot_share_a_folder(tmp_path):
    handle = os.open(tmp_path, os.O_RDONLY)
    fcntl.flock(handle, fcntl.LOCK_EX)
    with pytest.raises(FileExistsError, match="Another process"):
        fit(linear(), DATA, out=tmp_path)
    os.close(handle)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda text: text.replace('"format": 2', '"format": 3'), "its format is 3"),
        (lambda text: text[:50], "cannot be read"),
        (lambda text: text.replace('"recipe"', '"other"'), "it has no 'recipe'"),
        (lambda text: json.dumps([]), "cannot be read"),
    ],
    ids=["newer", "cut_off", "incomplete", "other_json"],
)
def test_an_unreadable_description_is_named(damage, message, tmp_path):
    fit("lenet5", DATA, steps=1, out=tmp_path)
    (tmp_path / "run.json").write_text(damage((tmp_path / "run.json").read_text()))
    with pytest.raises(ValueError, match=rf"run\.json.*{message}"):
        Run.load(tmp_path)


def test_a_nan_loss_names_its_step_and_spares_the_checkpoint(tmp_path, monkeypatch):
    model = linear()
    at_step(monkeypatch, 14, lambda: model[1].bias.detach().fill_(np.nan))
    with pytest.raises(FloatingPointError, match=r"loss is NaN .* at step 14,.* last good check"):
        fit(model, DATA, steps=2000, out=tmp_path, checkpoint_every=6)
    checkpoint = pycnn.load(tmp_path / "checkpoint.safetensors")
    assert checkpoint["progress"]["step"] == 12
    assert checkpoint["model"]["1.bias"].isfinite().all()


@pytest.mark.parametrize(("steps", "what"), [(1, "test scores"), (500, "weights")])
def test_weights_that_overflow_are_never_saved(steps, what, tmp_path):
    options = {"lr": 1e300, "schedule": "constant", "checkpoint_every": 1}
    with pytest.raises(FloatingPointError, match=f"{what} are NaN or infinite at step 1,"):
        fit(linear(), DATA, steps=steps, out=tmp_path, **options)
    assert os.listdir(tmp_path) == ["run.json"]


def test_float16_skips_the_steps_that_overflow(tmp_path):
    # Large weights in the second layer make the scaled gradient of the first overflow.
    model = nn.Sequential(nn.Flatten(), nn.Linear(144, 8), nn.Linear(8, 3)).to("sim")
    model[2].weight.detach().mul_(100)
    options = {"steps": 3, "precision": "float16", "checkpoint_every": 2}
    before = model[1].weight.numpy()
    fit(model, DATA, batch_size=5, out=tmp_path, **options)
    assert pycnn.load(tmp_path / "checkpoint.safetensors")["step"]["scaler"]["scale"] == 2**14
    np.testing.assert_array_equal(model[1].weight.numpy(), before)


@pytest.mark.parametrize(("precision", "tolerance"), [("float32", 1e-5), ("float16", 1e-2)])
def test_the_cuda_kernels_train_as_the_cpu_does(precision, tolerance):
    options = {"steps": 3, "batch_size": 5, "shift": 1, "optimiser": "sgd", "lr": 0.05}
    cpu, sim = (
        fit(linear(), DATA, device=d, precision=precision, **options) for d in ("cpu", "sim")
    )
    assert sim.results["device"] == "sim:sm_80"
    for ours, theirs in zip(sim.history, cpu.history, strict=True):
        assert ours["loss"] == pytest.approx(theirs["loss"], rel=tolerance)


CPU_BFLOAT16 = "bfloat16" if "avx512_bf16" in pycnn._native.instruction_sets() else "float32"


@pytest.mark.parametrize(
    ("device", "asked", "used"),
    [
        ("cpu", None, CPU_BFLOAT16),
        ("cpu", "bfloat16", CPU_BFLOAT16),
        ("cpu", "float16", "float32"),
        ("sim:sm_75", None, "float16"),
        ("sim:sm_75", "tf32", "float32"),
        ("sim:sm_80", "auto", "bfloat16"),
        ("sim:sm_80", "tf32", "tf32"),
    ],
)
def test_a_run_prints_and_records_the_precision_really_used(device, asked, used, tmp_path, capsys):
    options = {"steps": 1, "batch_size": 5, "checkpoint_every": 1}
    run = fit(linear(), DATA, device=device, precision=asked, out=tmp_path, **options)
    assert f"({device}, {used})" in capsys.readouterr().err
    stored = json.loads((tmp_path / "run.json").read_text())
    assert stored["settings"]["precision"] == run.summary()["precision"] == used


def test_a_resumed_run_keeps_its_precision_where_the_device_has_it(tmp_path, monkeypatch):
    options = {"steps": 3, "batch_size": 5, "checkpoint_every": 1, "out": tmp_path / "a"}
    at_step(monkeypatch, 3, interrupt)
    with pytest.raises(KeyboardInterrupt):
        fit(linear(), DATA, device="sim", precision="float16", **options)
    shutil.copytree(tmp_path / "a", tmp_path / "b")

    def resumed(folder, **options):
        return fit(linear(), DATA, out=tmp_path / folder, resume=True, **options).settings.precision

    with pytest.raises(ValueError, match="has precision float16, and cannot resume with bfloat16"):
        resumed("a", device="sim", precision="bfloat16")
    assert resumed("a", device="sim", precision="auto") == "float16"
    assert resumed("b", device="cpu", precision="float16") == "float32"


def test_a_run_that_moves_to_a_t4_can_change_to_float16(tmp_path, monkeypatch):
    at_step(monkeypatch, 2, interrupt)
    with pytest.raises(KeyboardInterrupt):
        fit(linear(), DATA, device="sim", steps=2, batch_size=5, checkpoint_every=1, out=tmp_path)
    run = fit(linear(), DATA, device="sim:sm_75", precision="float16", out=tmp_path, resume=True)
    assert run.settings.precision == "float16"


@pytest.mark.parametrize(
    ("examples", "sizes"), [(9, [4, 5]), (10, [4, 4, 2]), (8, [4, 4]), (3, [3])]
)
def test_an_epoch_has_each_example_once_and_no_batch_of_one(examples, sizes):
    batches = list(Order(examples, Recipe(batch_size=4, epochs=2), seed=0, smallest=2).batches(0))
    assert list(map(len, batches)) == sizes * 2
    for epoch in np.concatenate(batches).reshape(2, examples):
        assert sorted(epoch) == list(range(examples))


def test_a_balanced_epoch_draws_each_class_equally_often():
    labels = np.repeat([0, 2, 3], [50, 7, 3])
    order = Order(60, Recipe(batch_size=60, epochs=30, balance=True), 0, labels=labels)
    epochs = np.array(list(order.batches(0)))
    for epoch in epochs:
        assert np.bincount(labels[epoch]).tolist() == [20, 0, 20, 20]
        assert np.bincount(epoch)[:50].max() == 1 and set(np.bincount(epoch)[50:57]) == {2, 3}
    assert set(epochs.flat) == set(range(60))


def test_balancing_removes_the_bias_towards_a_common_class(rng):
    data = rng.integers(0, 2, (400, 12, 12), np.uint8), np.arange(400) % 10 == 0
    shares = []
    for balance in (False, True):
        model = linear(2)
        model[1].weight.requires_grad_(False).zero_()
        fit(model, (data[0], data[1].astype(int)), steps=100, lr=0.1, balance=balance)
        shares.append(model[1].bias.softmax(0)[1].item())
    assert shares == pytest.approx([0.1, 0.5], abs=0.02)


@pytest.mark.parametrize("option", [{"rotate": 20}, {"colour": 0.5}])
def test_an_augmentation_changes_what_is_trained_on(option):
    plain, changed = (fit(linear(), DATA, steps=1, **each) for each in ({}, option))
    assert plain.history[0]["loss"] != changed.history[0]["loss"]


def test_batch_norm_never_gets_a_last_batch_of_one():
    model = nn.Sequential(nn.Flatten(), nn.BatchNorm1d(144), nn.Linear(144, 3))
    assert fit(model, DATA, batch_size=7, epochs=1).results["steps"] == 7


def test_data_without_a_test_part_has_one_held_out(capsys):
    run = fit(linear(), bars(60), steps=1)
    assert run.confusion.sum(axis=1).tolist() == [2, 2, 2]
    said = capsys.readouterr().err
    assert "6 of the training images are held out" in said and "54 training and 6 test" in said


def test_little_data_gets_enough_steps_unless_the_length_is_given():
    run = fit("mnist-bn", DATA, batch_size=13)
    assert (run.results["steps"], run.test_accuracy) == (200, 1)
    assert fit("lenet5", DATA, epochs=2).results["steps"] == 2


def test_cross_validation(tmp_path):
    runs = cross_validate("lenet5", DATA, 3, steps=2, runs=tmp_path)
    assert [run.results["test_images"] for run in runs] == [17, 17, 16]
    assert sorted(os.listdir(tmp_path / "1")) == ["fold-1", "fold-2", "fold-3"]
    summary = summarise_folds(runs)
    assert summary["test_accuracy"] == pytest.approx(np.mean([run.test_accuracy for run in runs]))


def test_resumed_folds_all_keep_the_options_that_the_first_began_with(tmp_path, monkeypatch):
    options = {"steps": 3, "lr": 0.01, "seed": 4, "checkpoint_every": 1}
    unbroken = cross_validate("lenet5", DATA, 3, **options)
    at_step(monkeypatch, 5, interrupt)
    with pytest.raises(KeyboardInterrupt):
        cross_validate("lenet5", DATA, 3, out=tmp_path, **options)
    resumed = cross_validate(None, DATA, 3, out=tmp_path, resume=True)
    assert all(same_weights(a.model, b.model) for a, b in zip(resumed, unbroken, strict=True))


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    return fit("mnist-bn", DATA, steps=20, batch_size=10, out=tmp_path_factory.mktemp("run"))


@pytest.mark.parametrize("shift", [0, 1], ids=["fixed_features", "augmented"])
def test_freezing_trains_only_a_new_head(shift, trained):
    data = (*bars(40, classes=2, seed=3), *bars(20, classes=2, seed=4))
    options = {"weights": trained.path, "freeze": True, "batch_size": 8, "epochs": 8, "lr": 0.02}
    run = fit(data=data, shift=shift, **options)
    assert run.settings.features_are_fixed == (shift == 0)
    assert same_weights(run.model[:-1], trained.model[:-1])
    assert run.preprocessing == trained.preprocessing
    assert run.test_accuracy == 1
    whole_model = pycnn.evaluate(run, data)
    assert whole_model.loss == pytest.approx(run.results["test_loss"], rel=1e-4)


def test_fine_tuning_on_the_same_classes_goes_on_from_the_head(trained):
    run = fit(data=DATA, weights=trained.path, steps=1, lr=1e-6)
    assert not same_weights(run.model, trained.model)
    np.testing.assert_allclose(run.model[-1].weight, trained.model[-1].weight, atol=1e-5)


def test_fine_tuning_starts_with_the_head_that_freezing_ends_with(trained):
    options = {"data": bars(40, classes=2, seed=3), "weights": trained.path}
    frozen, tuned = fit(**options, freeze=True), fit(**options, steps=1, lr=1e-6)
    np.testing.assert_allclose(tuned.model[-1].weight, frozen.model[-1].weight, atol=1e-5)
    assert not same_weights(tuned.model[:1], frozen.model[:1])
    skipped = fit(**options, steps=1, lr=1e-6, head_epochs=0)
    assert skipped.history[0]["loss"] > 10 * tuned.history[0]["loss"]


@pytest.mark.parametrize("stop", [2, 7], ids=["head", "all_layers"])
def test_a_resumed_fine_tuning_has_the_same_bits(stop, trained, tmp_path, monkeypatch):
    data = bars(40, classes=2, seed=3)
    options = {"weights": trained.path, "steps": 5, "head_epochs": 2, "freeze_norm": True}
    unbroken = fit(data=data, **options)
    for ours, theirs in zip(unbroken.model.buffers(), trained.model.buffers(), strict=True):
        np.testing.assert_array_equal(ours, theirs)
    at_step(monkeypatch, stop, interrupt)
    with pytest.raises(KeyboardInterrupt):
        fit(data=data, **options, out=tmp_path, checkpoint_every=1)
    assert same_weights(fit(data=data, out=tmp_path, resume=True).model, unbroken.model)


def test_published_weights_bring_their_model_and_preprocessing(tmp_path):
    pycnn.save(pycnn.models.create("mobilenetv2").state_dict(), tmp_path / "w.safetensors")
    run = fit(data=DATA, weights=tmp_path / "w.safetensors", freeze=True, image_size=32, steps=2)
    assert (run.settings.model, run.model[-1].out_features) == ("mobilenetv2", 3)
    assert (run.preprocessing.mean, run.preprocessing.stored) == ((0.485, 0.456, 0.406), (12, 12))


def test_a_modules_outputs_are_numbered_as_the_labels():
    images, labels = bars(30)
    run = fit(linear(10), (images, labels * 4), steps=60, lr=0.05)
    assert (
        run.model(pycnn.tensor(images[:, None] / 255).float()).argmax(1).numpy() == labels * 4
    ).all()
    with pytest.raises(ValueError, match=r"gives \(2,\) scores .* labels from 0 to 2"):
        fit(linear(2), DATA)


MISTAKES = {
    "epochs_and_steps": ({"epochs": 1, "steps": 1}, "not both"),
    "no_epochs": ({"epochs": 0}, "epochs must be 1 or more"),
    "nan_rate": ({"lr": np.nan}, "lr must be a positive number"),
    "precision": ({"precision": "fp16"}, "precision is one of"),
    "freeze_alone": ({"freeze": True}, "needs --weights"),
    "head_alone": ({"head_epochs": 1}, "is for fine-tuning"),
    "no_patience": ({"patience": 0}, "patience must be 1 or more"),
    "two_spellings": ({"optimizer": "sgd", "optimiser": "adam"}, "are one option"),
    "one_class": ({"data": bars(classes=1)}, "from 2 to 10000 classes, not 1"),
    "absurd_size": ({"image_size": 99_999}, "size must be two whole numbers from 1 to 16384"),
}


@pytest.mark.parametrize("mistake", MISTAKES)
def test_a_mistake_is_named_and_leaves_no_folder(mistake, tmp_path):
    options, message = MISTAKES[mistake]
    with pytest.raises(ValueError, match=message):
        fit(**{"model": "lenet5", "data": DATA} | options, runs=tmp_path)
    assert not os.listdir(tmp_path)
