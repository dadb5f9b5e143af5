"""Runs that are killed, interrupted or short of disk."""

import copy
import json

import killing
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from toys import pixel_net, same_weights, vector_data, vector_model

import xbottleneck as xb
from xbottleneck.training import checkpoints, loop


@pytest.fixture
def epochs(monkeypatch):
    """Checkpoints every epoch, counts the epochs, and presses Ctrl-C in the one at ``stop``."""
    real, state = loop._train_epoch, {"run": 0, "stop": None}

    def counted(*arguments):
        loss = real(*arguments)
        state["run"] += 1
        if state["run"] == state["stop"]:
            raise KeyboardInterrupt
        return loss

    monkeypatch.setattr(checkpoints, "_SECONDS_BETWEEN", 0)
    monkeypatch.setattr(loop, "_train_epoch", counted)
    return state


def interrupt(epochs, stop, model, data, /, **settings):
    epochs.update(run=0, stop=stop)
    with pytest.raises(KeyboardInterrupt):
        xb.fit(model, data, **settings)
    epochs.update(run=0, stop=None)
    return model


def test_killed_runs_resume_and_damage_nothing(tmp_path):
    found = list(killing.trials(tmp_path, kills=3))
    assert [(one["left"] != "DAMAGED", one["same"]) for one in found] == [(True, True)] * 3
    assert found[1]["shards"].startswith("0/")


@pytest.mark.filterwarnings("ignore::xbottleneck.XBottleneckWarning")
@pytest.mark.parametrize(
    ("kind", "settings", "stop"),
    [
        ("cem", {"epochs": 12, "patience": 3, "learning_rate": 0.3}, 3),
        ("cem", {"epochs": 3, "schedule": "sequential"}, 5),
        ("cem", {"epochs": 3, "finetune": True}, 2),
        ("debate", {"epochs": 2, "batch_size": 4}, 4),
    ],
)
def test_a_resumed_run_equals_an_undisturbed_one(
    kind, settings, stop, epochs, shapes_data, tmp_path
):
    net = pixel_net()
    if kind == "cem":
        start = xb.wrap_with_cem(net, shapes_data.concepts, input_size=32)
    else:
        start = xb.wrap_with_debate(net, rounds=1, input_size=64, recipe="published")
    whole, resumed = copy.deepcopy(start), copy.deepcopy(start)
    history = xb.fit(whole, shapes_data, **settings)
    assert interrupt(epochs, stop, start, shapes_data, **settings).is_trained
    assert xb.fit(resumed, shapes_data, **settings).epochs == history.epochs
    assert epochs["run"] == len(history) - (stop - 1)
    assert same_weights(resumed, whole) and resumed.validation == whole.validation
    assert not list((tmp_path / "cache" / "checkpoints").iterdir())


@pytest.mark.parametrize("change", [{"seed": 1}, {"swap": 0}, {"resume": False}, {"noise": 0.2}])
def test_another_run_does_not_take_the_checkpoint(change, epochs):
    interrupt(epochs, 3, vector_model(), vector_data(), epochs=4)
    settings = dict(change)
    xb.fit(vector_model(), vector_data(noise=settings.pop("noise", 0.15)), epochs=4, **settings)
    assert epochs["run"] == 4


def test_a_damaged_checkpoint_is_reported_and_passed_over(epochs, tmp_path):
    interrupt(epochs, 3, vector_model(), vector_data(), epochs=4)
    (file,) = (tmp_path / "cache").rglob("*.safetensors")
    file.write_bytes(file.read_bytes()[:-40] + b"x" * 40)
    with pytest.warns(xb.XBottleneckWarning, match="damaged"):
        xb.fit(vector_model(), vector_data(), epochs=4)
    assert epochs["run"] == 4


def test_checkpoints_that_cannot_be_written_only_warn(epochs, tmp_path):
    (tmp_path / "file").touch()
    with pytest.warns(xb.XBottleneckWarning, match="Checkpoints cannot be written"):
        assert len(xb.fit(vector_model(), vector_data(), epochs=2, resume=tmp_path / "file")) == 2


@pytest.mark.filterwarnings("ignore::xbottleneck.XBottleneckWarning")
def test_ctrl_c_saves_the_best_so_far_but_not_over_a_model(run, epochs, shapes_folder, tmp_path):
    tiny = "--backbone", "test_resnet", "--no-pretrained", "--input-size", 32, "--epochs", 5
    command = "fit", shapes_folder, "--table", "labels.csv", *tiny, "--out", tmp_path / "model"
    for place in ("model", "model-interrupted"):
        epochs.update(run=0, stop=2)
        status, _, error = run(*command)
        assert status == 130 and error.endswith(f"{place}\n")
        assert xb.load(tmp_path / place).is_trained
    epochs.update(run=0, stop=None)
    status, text, error = run(*command, "--json")
    assert status == 0 and "Resuming (joint) after epoch 2" in error
    assert len(json.loads(text)["history"]["epochs"]) == 5 and epochs["run"] == 3


def test_tensorboard_gets_each_epoch(tmp_path):
    history = xb.fit(vector_model(), vector_data(), epochs=3, log_dir=tmp_path / "logs")
    logged = EventAccumulator(str(tmp_path / "logs")).Reload().Scalars("joint/val_loss")
    expected = torch.tensor([epoch.val_loss for epoch in history])
    assert [event.value for event in logged] == expected.tolist()
