"""A shortcut is planted, so what a repair should do, and say, is known."""

import dataclasses

import marked
import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn
from torch.nn import functional
from toys import same_weights

import xbottleneck as xb
from xbottleneck.confounds.data_check import Duplicates
from xbottleneck.repair import judging, preparation, verdict
from xbottleneck.repair.last_layer import LastLayer
from xbottleneck.training import checkpoints, loop

pytestmark = pytest.mark.filterwarnings("ignore:The backbone cannot be rebuilt")
QUICK = {"names": False, "effects": False, "subject": None}


def declared(net):
    return marked.declared(net, check=False)


def is_marked(label, row):
    """As in training for the first 240 rows; then on half of every class."""
    return (label == 0 and row % 10) if row < 240 else row % 2


@pytest.fixture(scope="module")
def data():
    splits = {"train": torch.arange(240), "test": torch.arange(240, 420)}
    return dataclasses.replace(marked.pictures(420, 0, is_marked), splits=splits)


@pytest.fixture(scope="module")
def net():
    return marked.trained_net(marked.pictures(240, 0))


@pytest.fixture(scope="module")
def audit(net, data):
    return xb.audit(declared(net), data, split="train", **QUICK)


def worst_group(model):
    """Of new images of each class, all with the mark or all without."""
    each = [marked.pictures(90, 5, lambda *_, has=has: has) for has in (True, False)]
    hits = [model(marked.batch(one)).argmax(1) == one.labels for one in each]
    return float(torch.stack(hits).view(2, 30, 3).float().mean(1).min())


@pytest.mark.parametrize("how", ["findings", "patterns", "by", "finetune"])
def test_a_repair_mends_the_true_worst_group_and_says_so(audit, net, data, how):
    before = {name: weight.clone() for name, weight in net.state_dict().items()}
    has_mark = [bool(is_marked(row % 3, row)) for row in range(420)]
    more = {"by": {"by": {"mark": has_mark}}, "finetune": {"finetune": True, "learning_rate": 0.01}}
    what = audit.suspects if how == "patterns" else audit.shortcuts
    repaired = audit.remove(what, **more.get(how, {}))
    assert worst_group(net) < 0.2 and worst_group(repaired) > 0.8
    assert repaired.verdict == "mended" and str(repaired).startswith("Fixed. On real images")
    assert all(torch.equal(before[name], weight) for name, weight in net.state_dict().items())
    assert torch.equal(repaired.model.body[0].weight, net.body[0].weight) == (how != "finetune")
    assert not any(weight.requires_grad for weight in repaired.parameters())
    if how == "by":
        (shown,) = (c for c in repaired.changes if c.what == "Accuracy on red where mark is False")
        x = marked.batch(data)[240::6]
        rates = [float((one(x).argmax(1) == 0).float().mean()) for one in (net, repaired)]
        assert list(shown[1:]) == pytest.approx([*rates, 30])


def test_with_no_counter_example_it_cannot_tell(net):
    data = marked.pictures(240, 0, lambda label, _: label == 0)
    audit = xb.audit(declared(net), data, **QUICK)
    repaired = audit.remove(audit.shortcuts)
    assert repaired.changes[0].before > 0.8 and repaired.changes[0].after < 0.2
    assert repaired.verdict == "cannot tell" and "no real image can confirm" in repaired.reason


def test_without_labels_it_keeps_the_models_decisions(audit, net, data):
    bare = dataclasses.replace(data, labels=torch.full_like(data.labels, -1), classes=[])
    repaired, x = audit.remove(audit.shortcuts, bare), marked.batch(data)[:240]
    assert (repaired(x).argmax(1) == net(x).argmax(1)).float().mean() > 0.9
    assert worst_group(repaired) > 0.5 and "no held-out image has a label" in repaired.reason


def test_what_is_not_used_is_left_alone(audit, net):
    repaired = audit.remove([one for one in audit.findings if one.cue == "grain"])
    assert repaired.verdict == "no better" and "not shown to use the grain" in repaired.reason
    assert same_weights(repaired.model, net)


def test_a_model_with_nothing_else_to_go_by_is_not_mended(data):
    def corner(images, donors):
        return xb.Region(0.8, 0, 1, 0.2).swap(images, donors)

    class Blind(marked.Net):
        """It sees only the top edge."""

        def forward(self, x):
            return self.head(self.body(x)[..., :1, :].sum((2, 3)) / 36)

    net = Blind()
    net.load_state_dict(marked.trained_net(marked.pictures(240, 0)).state_dict())
    audit = xb.audit(declared(net), data, cues=corner, split="train", **QUICK)
    assert audit.remove(audit.shortcuts).verdict != "mended"


class Convolution(marked.Net):
    def __init__(self):
        super().__init__()
        self.head = nn.Conv2d(32, 3, 1)

    def forward(self, x):
        return self.head(self.body(x)).mean((2, 3))


class ConvolutionAndMaximum(Convolution):
    def forward(self, x):
        return self.head(self.body(x)).amax((2, 3))


class Cosine(marked.Net):
    def forward(self, x):
        features = functional.normalize(self.body(x).mean((2, 3)))
        return 30 * features @ functional.normalize(self.head.weight).T


class LogSoftmax(marked.Net):
    def forward(self, x):
        return super().forward(x).view(x.size(0), -1).log_softmax(1)


class WeightNorm(marked.Net):
    def __init__(self):
        super().__init__()
        nn.utils.parametrizations.weight_norm(self.head)


@pytest.mark.parametrize(
    "kind", [Convolution, ConvolutionAndMaximum, Cosine, LogSoftmax, WeightNorm]
)
def test_other_heads(kind, net, data):
    body, net, x = net.body, kind(), marked.batch(data)[:240]
    net.body.requires_grad_(False).load_state_dict(body.state_dict())
    optimizer = torch.optim.Adam(net.head.parameters(), 0.02)
    for _ in range(60):
        optimizer.zero_grad()
        functional.cross_entropy(net(x), data.labels[:240]).backward()
        optimizer.step()
    audit = xb.audit(declared(net.eval()), data, cues="border", split="train", **QUICK)
    repaired = audit.remove(audit.shortcuts)
    assert worst_group(net) < 0.4 and worst_group(repaired.model) > 0.7
    assert same_weights(repaired.model.body, net.body)


def test_it_is_judged_on_images_that_it_did_not_learn_from(audit, data):
    copies = xb.check_data(data)
    copies.copies.extend(Duplicates(rows, [], []) for rows in ([0, 3, 6, 9], [12, 240]))
    for seed in range(5):
        parts = preparation.parts_of(data, data.labels, data.labels, copies, [0], seed)
        learned, tested, judged = (set(rows.tolist()) for rows in parts)
        assert learned | tested == set(range(240)) and not learned & tested
        assert judged == set(range(241, 420)) and len({0, 3, 6, 9} & learned) in (0, 4)


def test_the_swaps_in_your_own_loop(audit, data):
    swaps, x, labels = audit.swaps(audit.shortcuts), marked.batch(data)[:240], data.labels[:240]
    swapped = swaps(x)
    has_mark = swapped[:, :, 2:6, 41:45].mean((1, 2, 3)) > 1.5
    assert abs(has_mark[labels == 0].float().mean() - has_mark[labels > 0].float().mean()) < 0.2
    assert torch.allclose(swapped[..., 18:30, 18:30], x[..., 18:30, 18:30], atol=1e-4)
    net = marked.Net()
    optimizer = torch.optim.Adam(net.parameters(), 0.02)
    for rows in torch.randint(240, (100, 32)):
        optimizer.zero_grad()
        functional.cross_entropy(net(swaps(x[rows])), labels[rows]).backward()
        optimizer.step()
    assert worst_group(net) > 0.8
    with pytest.raises(xb.DataError, match="B×3×48×48; got 3×48×48"):
        swaps(x[0])


def test_your_own_masks_and_cues_are_needed_again(net, data, tmp_path):
    boxes, corner = np.tile([12.0, 12, 38, 38], (420, 1)), xb.Region(0.8, 0, 1, 0.2, "corner")
    asked = {"cues": ["background", corner], "subject": boxes}
    audit = xb.audit(declared(net), data, split="train", **QUICK | asked)
    with pytest.raises(xb.UsageError, match="masks="):
        audit.swaps(audit.shortcuts)(marked.batch(data)[:4])
    loaded = xb.load(xb.save(audit, tmp_path / "audit"), backbone=marked.Net())
    with pytest.raises(xb.UsageError, match="subject="):
        loaded.remove(audit.shortcuts, data)
    with pytest.raises(xb.UsageError, match='"corner".*cues='):
        loaded.remove(audit.shortcuts, data, subject=boxes)
    again = loaded.remove(audit.shortcuts, data, subject=boxes, cues=corner)
    assert same_weights(again, audit.remove(audit.shortcuts)) and again.verdict == "mended"


def test_bad_arguments(audit, net, data):
    with pytest.raises(xb.UsageError, match='"epochs" only with finetune'):
        audit.remove(audit.shortcuts, epochs=2)
    with pytest.raises(xb.UsageError, match="No shortcut or pattern"):
        audit.remove([])
    other = xb.audit(declared(net), data, cues="border", split="test", **QUICK)
    with pytest.raises(xb.UsageError, match="from another audit"):
        audit.remove(other.findings[0])


def test_fine_tuning_resumes(audit, monkeypatch):
    real, run = loop._train_epoch, []

    def counted(*arguments):
        run.append(arguments[-1])
        if len(run) == 5:
            raise KeyboardInterrupt
        return real(*arguments)

    monkeypatch.setattr(checkpoints, "_SECONDS_BETWEEN", 0)
    monkeypatch.setattr(loop, "_train_epoch", counted)
    whole = audit.remove(audit.shortcuts, finetune=True, epochs=3)
    with pytest.raises(KeyboardInterrupt):
        audit.remove(audit.shortcuts, finetune=True, epochs=3)
    assert same_weights(audit.remove(audit.shortcuts, finetune=True, epochs=3), whole)
    assert run == [1, 2, 3, 1, 2, 2, 3]


def judged(before, after, count=100):
    """From each model's mean margin in four groups: two classes on each of two devices."""
    labels, devices = (torch.arange(4 * count) // step % 2 for step in (2 * count, count))
    noise = torch.randn(4 * count, generator=torch.Generator().manual_seed(0))
    margins = torch.tensor([before, after]).repeat_interleave(count, 1) + noise
    answers = judging.HeldOutAnswers(
        labels, functional.pad(margins[..., None], (1, 0)), ["no", "yes"]
    )
    column = judging.Grouping("devices", 1, {"a": devices == 0, "b": devices == 1})
    real = judging.evidence_of(answers, [column])
    return verdict.judge([], real, "", 0.1)


@pytest.mark.parametrize(
    ("before", "after", "said", "is_worse"),
    [
        ([-3, 1, -1, 3], [-2, -2, 2, 2], "mended", False),
        ([-3, 2, -2, 3], [-3, 0.5, -0.5, 3], "partly", False),
        ([-2, 0.7, 2, 2.5], [-3, -0.3, 1, 1.5], "no better", False),  # only the threshold moved
        ([-3, 0, 0, 3], [-3, 0, 0, 3], "no better", False),
        ([-3, 0, 0, 3], [-3, 1, -1, 3], "no better", True),
        ([-4, -4, 4, 4], [-1, -1, 1, 1], "cannot tell", False),  # as if it knew them by heart
        ([-3, -3, 3, 3], [-4, -4, 4, 4], "cannot tell", False),
    ],
)
def test_verdicts(before, after, said, is_worse):
    found = judged(before, after)
    assert (found.verdict, found.is_worse) == (said, is_worse)


def test_a_large_effect_on_few_images_is_not_called_gone():
    def finding(said, flips):
        rates = [xb.metrics.Estimate(one, 0, 1) for one in (flips, 0.17, flips - 0.17)]
        return xb.Finding("border", "a", said, *rates, None, 18, 1.0)

    def reason(flips):
        test = verdict.Retest("the border", finding("relies", 1), finding("unclear", flips), True)
        return verdict.judge([test], verdict.RealImageResults([], [], []), "", 0.1).reason

    assert reason(0.5).startswith("It may still rely on the border of a, which flips up to 33%")
    assert reason(0.2).startswith("The repeated tests do not show")


def test_where_source_equals_class_a_fall_is_not_called_worse():
    labels = torch.arange(400) % 2
    margins = torch.tensor([[8.0], [2.0]]) * (labels - 0.5) + torch.randn(400)
    answers = judging.HeldOutAnswers(
        labels, functional.pad(margins[..., None], (1, 0)), ["no", "yes"]
    )
    column = judging.Grouping("hospitals", 1, {"a": labels == 0, "b": labels == 1})
    found = verdict.judge([], judging.evidence_of(answers, [column]), "", 0.1)
    assert (found.verdict, found.is_worse, answers.has_lost_all) == ("cannot tell", False, False)
    assert answers._replace(
        logits=answers.logits * torch.tensor([1, 0])[:, None, None]
    ).has_lost_all


def test_an_equal_model_is_seldom_called_better():
    labels, said = torch.arange(160) % 2, []
    column = judging.Grouping(
        "devices", 1, {"a": torch.arange(160) < 80, "b": torch.arange(160) >= 80}
    )
    for _ in range(40):
        margins = labels - 0.5 + 0.3 * torch.randn(2, 160) + torch.randn(160)
        answers = judging.HeldOutAnswers(
            labels, functional.pad(margins[..., None], (1, 0)), ["a", "b"]
        )
        said.append(verdict.judge([], judging.evidence_of(answers, [column]), "", 0.1).verdict)
    assert said.count("mended") + said.count("partly") <= 1


@pytest.fixture
def folder(data, tmp_path):
    for split, rows in data.splits.items():
        for row in rows.tolist():
            place = tmp_path / "images" / split / marked.CLASSES[row % 3]
            place.mkdir(parents=True, exist_ok=True)
            data.inputs[row].save(place / f"{row}.png")
    (tmp_path / "classes.txt").write_text("\n".join(marked.CLASSES))
    return tmp_path / "images"


@pytest.mark.parametrize("name", ["best.ckpt", "best.safetensors"])
def test_the_command_writes_the_checkpoints_own_keys(net, folder, run, name, tmp_path, monkeypatch):
    flat = {f"module.{key}": weight for key, weight in net.state_dict().items()}
    file, out, is_nested = tmp_path / name, tmp_path / "new", name == "best.ckpt"
    torch.save({"state_dict": flat, "epoch": 3}, file) if is_nested else save_file(flat, file)
    setup = "--checkpoint", file, "--classes", tmp_path / "classes.txt", "--input-size", 48
    setup += "--crop-pct", 1
    quick = "--no-names", "--no-effects", "--no-debate", "--images", 1, "--cue", "border"
    quick += "--examples", 0
    assert run("audit", "marked:Net", folder, *setup, *quick, "-o", tmp_path / "audit")[0] == 0
    command = "remove", tmp_path / "audit", folder, "--backbone", "marked:Net", "-o"
    status, text, error = run(*command, out, *["--only", "border:red"] * is_nested)
    assert status == 0 and text.startswith("Fixed. "), error
    weights = (
        torch.load(out / "weights.pt")["state_dict"]
        if is_nested
        else load_file(out / "weights.safetensors")
    )
    own = nn.DataParallel(marked.Net())
    own.load_state_dict(weights)
    assert worst_group(own.module) > 0.8

    if is_nested:
        return
    monkeypatch.setattr(LastLayer, "refit", lambda layer, *_: layer.weights[0].neg_())
    worse = (*command, tmp_path / "worse")
    status, text, error = run(*worse)
    assert status == 1 and "--force" in error and not (tmp_path / "worse").exists(), text
    assert run(*worse, "--force")[0] == 0
    assert xb.load(tmp_path / "worse", backbone=marked.Net()).is_worse
