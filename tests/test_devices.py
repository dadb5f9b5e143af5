"""Every command on a pretend GPU with TF32. Pretend MPS has all of CUDA's rules and some more.

With XBOTTLENECK_TEST_DEVICE=cuda or mps, they run on the real thing instead.
"""

import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from types import SimpleNamespace
from unittest import mock

import marked
import pandas as pd
import pytest
import timm
import torch
from accelerate import Accelerator
from accelerate.state import AcceleratorState
from pretend_device import pretend
from tiny_siglip import write_siglip
from toys import pixel_net, same_weights, vector_data, vector_model, vectors

import xbottleneck as xb
from xbottleneck.base import parallel
from xbottleneck.base.devices import choose_device
from xbottleneck.data import workers
from xbottleneck.features import runner
from xbottleneck.swaps.cue import DEFAULT_CUES
from xbottleneck.swaps.experiment import Experiment

REAL = os.environ.get("XBOTTLENECK_TEST_DEVICE")
pytestmark = pytest.mark.filterwarnings("ignore::xbottleneck.XBottleneckWarning")

# The slowest tests run only under the stricter rules.
strictest = pytest.mark.parametrize("device", [REAL or "mps"], indirect=True)


@pytest.fixture(params=[REAL] if REAL else ["cuda", "mps"])
def device(request):
    """Its name, and its counts of what ran where; None for a real one."""
    name = request.param
    with nullcontext() if REAL else pretend(name, tf32=True) as counts:
        yield name, counts


@pytest.fixture
def command(run, device):
    def command(*arguments):
        counts = device[1]
        if counts:
            counts.convolutions.clear()
        status, _, error = run(*arguments)
        assert status == 0, error
        # Probing a model, before it is moved, takes a few single images.
        assert not counts or counts.convolutions[device[0]] > 0 or arguments[0] == "export"
        return counts and counts.convolutions

    return command


@strictest
def test_the_commands_of_concept_models(command, device, shapes_folder, shapes_data, tmp_path):
    model, data = tmp_path / "model", (shapes_folder, "--table", "labels.csv")
    names = [path.relative_to(shapes_folder).as_posix() for path in shapes_data.paths]
    points = pd.DataFrame({"image": names[:20], "place": "middle", "x": 30, "y": 30})
    points.to_csv(tmp_path / "points.csv", index=False)
    small = "--backbone", "test_resnet", "--no-pretrained", "--input-size", 48, "--epochs", 1
    command("fit", *data, *small, "--finetune", "-o", model)
    ran = command("evaluate", model, *data, "--split", "all", "--no-cache")
    assert not ran or ran[device[0]] > 10 * ran["cpu"]
    command("explain", model, shapes_data.paths[0], "--plot", tmp_path / "a.png", "-i", "large=no")
    command("explain", model, *shapes_data.paths[:3], "--plot", tmp_path / "pictures")
    command("report", model, *data, "--images", 2, "-o", tmp_path / "a.html")
    place = "--points", tmp_path / "points.csv", "--place", "middle=colour"
    command("fit", *data, "--backbone", model, "--mimic", "--epochs", 1, "-o", tmp_path / "mimic")
    command("fit", *data, *small, *place, "-o", tmp_path / "placed")
    metrics = "localisation", "leakage", "oracle_impurity", "cas", "shifted_accuracy"
    loaded, placed = (
        xb.load(tmp_path / "placed"),
        xb.load_images(shapes_folder, "labels.csv", points=points),
    )
    assert len(xb.evaluate(loaded, placed, metrics, split="train")) == 5
    command("label", *data, "--backbone", model, "--images", 3, "-o", tmp_path / "label.html")
    siglip = write_siglip(tmp_path / "siglip")
    command(
        "annotate",
        shapes_folder,
        "--concept",
        "a dot",
        "--annotator",
        siglip,
        "-o",
        tmp_path / "w.csv",
    )


@strictest
@pytest.mark.parametrize("finetune", [False, True])
def test_a_repair(device, finetune):
    data = marked.pictures(90, 0)
    net = marked.declared(marked.trained_net(data), check=False)
    audit = xb.audit(net, data, subject=None, names=False, effects=False)
    how = {"finetune": True, "epochs": 1} if finetune else {}
    repaired, x = audit.remove(audit.shortcuts, **how), marked.batch(data)[:4]
    assert not same_weights(repaired.model, net.model) and repaired(x).device == x.device
    assert audit.swaps(audit.shortcuts)(x.to(device[0])).device.type == device[0]


@strictest
def test_the_commands_of_audits_and_debates(command, shapes_folder, shapes_data, tmp_path):
    model = xb.wrap_classifier(pixel_net(), input_size=64)
    xb.fit(model, shapes_data, epochs=3)
    model, debate = xb.save(model, tmp_path / "model"), tmp_path / "debate"
    brief = "--no-names", "--images", 2, "--only", shapes_data.classes[0]
    command("audit", model, shapes_folder, *brief, "-o", tmp_path / "audit")
    command(
        "remove", tmp_path / "audit", shapes_folder, "--pattern", 0, "-o", tmp_path / "repaired"
    )
    command("debate", tmp_path / "audit/debate", shapes_data.paths[0], "--plot", tmp_path / "a.png")
    for options in (("--recipe", "published"), ("--pro", "learned")):
        command(
            "debate", model, shapes_folder, *options, "--epochs", 1, "--rounds", 1, "-o", debate
        )


def test_every_explainer(command, trained, shapes_folder, tmp_path):
    methods = "gradcam deeplift deepshap libragrad concepts random integrated_gradients:steps=2"
    methods += " gradientshap:samples=2 lime:samples=8"
    chosen = [part for method in methods.split() for part in ("--explainer", method)]
    model = xb.save(trained, tmp_path / "model")
    command("compare", model, shapes_folder, "--images", 1, *chosen, "-o", tmp_path / "out")
    assert "fail" not in (tmp_path / "out/comparison.json").read_text()
    net = timm.create_model("test_vit", num_classes=3)
    result = xb.compare(
        net, shapes_folder, ["libragrad", "integrated_gradients"], ["deletion"], images=1
    )
    assert not [row.failure for row in result.rows if row.failure]


def test_a_model_ends_where_it_began(device, trained, shapes_data):
    x = torch.zeros(1, 3, 64, 64)
    for home in ("cpu", device[0]):
        trained.to(home)
        xb.fit(trained, shapes_data, epochs=1)
        xb.intervention_curves(trained, shapes_data)
        assert xb.attribute(trained, x, "gradcam", relu=False).maps.device.type == home
        assert {weight.device.type for weight in trained.parameters()} == {home}
    if counts := device[1]:
        counts.convolutions.clear()
        xb.evaluate(trained, shapes_data, "accuracy", device="cpu", cache=False)
        assert not counts.convolutions[device[0]]


def test_a_training_step_reads_and_sends_nothing_and_a_run_repeats(device):
    reads, models = [], []
    for batch_size in (64, 16, 16):
        models.append(vector_model())
        before = device[1] and device[1].syncs + device[1].sends
        xb.fit(models[-1], vector_data(), epochs=2, batch_size=batch_size, dropout=0.2)
        reads.append(device[1] and device[1].syncs + device[1].sends - before)
    assert reads[0] == reads[1] and same_weights(*models[1:])


@strictest
@pytest.mark.parametrize("name", [*DEFAULT_CUES, "own"])
def test_a_batch_of_swaps_is_made_on_the_device_and_waited_for_once(device, name):
    def own(images, donors):
        return torch.from_numpy(0.9 * images.numpy() + 0.1 * donors.numpy())

    data, counts, batches, scored = marked.pictures(96, 0), device[1], [], Experiment._scored

    def counted(*arguments):
        scored(*arguments)  # this reads the images, which are then kept
        before = counts and (counts.syncs.total(), counts.sends.total())
        result = scored(*arguments)
        batches.append(
            counts and (counts.syncs.total() - before[0], counts.sends.total() - before[1])
        )
        return result

    net, boxes = marked.declared(marked.Net(), check=False), [[12, 12, 38, 38]] * 96
    options = {"cues": [own if name == "own" else name], "subject": boxes, "names": False}
    with mock.patch.object(Experiment, "_scored", counted):
        found = xb.audit(net, data, effects=False, **options).findings
    on_cpu = xb.audit(net, data, effects=False, device="cpu", **options).findings
    assert [one.flips for one in found] == pytest.approx([one.flips for one in on_cpu], abs=0.05)
    if counts and name != "own":
        # The grain also reads which donors are blocky, since Pillow compresses their hosts.
        assert set(batches) == {(1 + (name == "grain"), 0)}


def test_numpys_own_type_and_split_indices_on_the_device(device):
    x, labels, concepts = vectors()
    split = {"train": torch.arange(300).to(device[0]), "test": torch.arange(300, 400).to(device[0])}
    data = xb.load_tensors(x.double().numpy(), labels, concepts, split=split)
    model = xb.wrap_with_cem(torch.nn.Identity(), data.concepts)
    xb.fit(model, data, epochs=1, finetune=True)
    assert xb.evaluate(model, data, "accuracy").size == 100


def test_a_wrong_device_and_the_users_own_accelerator():
    with pytest.raises(xb.UsageError, match="device='gpu' cannot be used"):
        xb.fit(vector_model(), vector_data(), device="gpu")
    xb.fit(vector_model(), vector_data(), epochs=1)
    try:
        assert Accelerator(mixed_precision="bf16").mixed_precision == "bf16"
    finally:
        AcceleratorState._reset_state(True)


def test_cuda_means_each_launched_process_own_card(monkeypatch):
    """accelerate's state stands in for a launch on four cards, of which this has the third."""
    monkeypatch.setenv("RANK", "2")
    monkeypatch.setenv("WORLD_SIZE", "4")
    monkeypatch.setattr(parallel, "state", lambda: SimpleNamespace(device=torch.device("cuda:2")))
    monkeypatch.setattr(torch, "empty", lambda _, device: SimpleNamespace(device=device))
    asked = ("cuda", torch.device("cuda"), "auto", "cuda:1", "cpu")
    chosen = [str(choose_device(one)) for one in asked]
    assert chosen == ["cuda:2", "cuda:2", "cuda:2", "cuda:1", "cpu"]


def test_the_pretend_device_refuses_a_move_from_a_second_thread():
    with pretend("mps"), ThreadPoolExecutor() as pool:
        moving = pool.submit(lambda: torch.zeros(1).to("mps"))
        assert "a second thread" in str(moving.exception())


@strictest
def test_threads_that_read_ahead_leave_the_device_alone(device, trained, shapes_data, monkeypatch):
    """As on a Mac, where no worker is forked."""
    monkeypatch.setattr(workers, "sys", SimpleNamespace(platform="darwin"))
    monkeypatch.setattr(workers, "_SECONDS_FOR_A_WORKER", 1e-9)
    monkeypatch.setattr(workers, "core_count", lambda: 4)
    monkeypatch.setattr(runner, "batch_size", lambda *_: 8)
    threads = mock.Mock(wraps=workers.in_threads)
    monkeypatch.setattr(workers, "in_threads", threads)
    assert xb.audit(trained, shapes_data, classes=[0], names=False, cache=False).patterns
    xb.fit(trained, shapes_data, finetune=True, epochs=1, batch_size=8, cache=False)
    assert threads.call_count >= 2
