"""A repair harms no class that it could not measure, and none whose cue is allowed."""

import dataclasses

import marked
import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

import xbottleneck as xb
from xbottleneck.data.inputs import ImageArrays
from xbottleneck.repair.last_layer import LastLayer

QUICK = {"names": False, "effects": False, "subject": None, "cues": "border"}


def pictures(count, seed, most_blue=None):
    """Red has a mark, which is a shortcut. Blue is like green, but for a mark of another colour."""
    random, labels = np.random.default_rng(seed), np.arange(count) % 3
    pixels = random.normal(90, 8, (count, 48, 48, 3))
    for row, label in enumerate(labels):
        pixels[row, 16:30, 16:30, min(label, 1)] += 45
        pixels[row, :6, 40:] = (255, 90, (255, 255, 120))[label]
    kept = (labels != 2) | (np.arange(count) < 3 * (count if most_blue is None else most_blue))
    data = xb.load_tensors(torch.zeros(kept.sum(), 1), labels[kept], classes=marked.CLASSES)
    inputs = ImageArrays(pixels[kept].clip(0, 255).astype(np.uint8))
    return dataclasses.replace(data, inputs=inputs, splits={"train": torch.arange(len(data))})


def accuracies(model):
    new = pictures(90, 9)
    return (model(marked.batch(new)).argmax(1) == new.labels).view(30, 3).float().mean(0).tolist()


def audited(net, **more):
    return xb.audit(marked.declared(net, check=False), pictures(120, 1), **QUICK | more)


def of_red(audit):
    return [one for one in audit.findings if one.class_name == "red"]


@pytest.fixture(scope="module")
def net():
    net = marked.trained_net(pictures(60, 0))
    assert accuracies(net) == [1, 1, 1]
    return net


@pytest.fixture(scope="module")
def audit(net):
    return audited(net)


@pytest.mark.parametrize("most_blue", [0, 2])
def test_a_class_with_too_few_images_loses_none_whatever_they_show(audit, net, most_blue):
    repaired = audit.remove(of_red(audit), pictures(120, 1, most_blue))
    assert accuracies(repaired)[2] == 1
    assert repaired.changes[0].after < repaired.changes[0].before
    x = 3 * torch.randn(200, 3, 1, 1) + torch.randn(200, 3, 48, 48)
    before, after = (logits[:, 2:] - logits[:, :2] for logits in (net(x), repaired(x)))
    assert (after >= before - 1e-4).all()


def test_where_that_cannot_be_guaranteed_it_is_refused(audit, net):
    class Centred(marked.Net):
        """The same function, from features that can be negative."""

        def forward(self, x):
            return self.head(self.body(x).mean((2, 3)) - 1) + self.shift

    centred = Centred()
    centred.load_state_dict(net.state_dict())
    centred.register_buffer("shift", net.head.weight.detach().sum(1))
    signed, few = audited(centred), pictures(120, 1, 0)
    with pytest.raises(xb.DataError, match='class "blue" has no training image'):
        signed.remove(of_red(signed), few)
    with pytest.raises(xb.DataError, match="protect_missing=False"):
        audit.remove(of_red(audit), pictures(120, 1, 2), finetune=True)
    waived = signed.remove(of_red(signed), few, protect_missing=False)
    assert "may have harmed" in str(waived) and accuracies(waived)[2] < 0.5


def test_a_label_that_no_image_has_keeps_its_logit():
    def labelled(data):
        labels = functional.one_hot(data.labels, 3)
        return dataclasses.replace(data, labels=labels, task=task)

    task = xb.load_tensors(torch.zeros(3, 1), torch.eye(3), many_labels=True).task
    data = labelled(pictures(120, 1))
    net = marked.trained_net(data, loss=lambda x, y: nn.BCEWithLogitsLoss()(x, y.float()))
    audit = xb.audit(marked.declared(net, many_labels=True, check=False), data, **QUICK)
    repaired = audit.remove(of_red(audit), labelled(pictures(120, 1, 0)))
    x = marked.batch(data)
    assert torch.allclose(repaired(x)[:, 2], net(x)[:, 2], atol=1e-5)
    assert not torch.allclose(repaired(x)[:, 0], net(x)[:, 0], atol=0.1)


@pytest.mark.parametrize("allow", [["border:blue"], ["border:blue", "border:green"]])
def test_a_class_whose_cue_is_allowed_is_left_alone(net, allow):
    audit = audited(net, allow=allow)
    repaired = audit.remove(of_red(audit))
    assert accuracies(repaired) == [1, 1, 1] and not repaired.is_worse
    assert repaired.changes[0].after < 0.2 < repaired.changes[0].before

    # In the user's own loop, blue's mark never goes to green, nor green's to blue.
    x = marked.batch(pictures(90, 5))
    corners = audit.swaps(of_red(audit))(x)[:, :, :2, 44:].mean((2, 3)).view(30, 3, 1, 3)
    donors = (corners - x[:3, :, 0, 47]).abs().sum(3).argmin(2)
    assert 2 not in donors[:, 1] and 1 not in donors[:, 2] and 0 in donors[:, 1]


def test_a_repair_that_harms_such_a_class_is_not_saved(net, monkeypatch, tmp_path):
    monkeypatch.setattr(LastLayer, "refit", lambda layer, *_: layer.weights[1][2].sub_(1e3))
    audit = audited(net, allow="border:blue")
    with pytest.raises(xb.UsageError, match="allowed for blue.* fell from 100% to 0%"):
        xb.save(audit.remove(of_red(audit)), tmp_path / "repaired")
