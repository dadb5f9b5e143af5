"""One verdict in the first line, the exit status, the JSON and the page; and its error rates."""

import functools
import json
import re
import types

import marked
import numpy as np
import pandas as pd
import pytest
import torch

import xbottleneck as xb
from xbottleneck.base.statistics import difference, ratio
from xbottleneck.confounds.groups import Answers, Groups
from xbottleneck.models.task import Task
from xbottleneck.swaps import balanced, cue, experiment

pytestmark = pytest.mark.filterwarnings("ignore::xbottleneck.XBottleneckWarning")
QUICK = {"names": False, "effects": False, "progress": False}
WORDS = {
    0: ("pass", "Pass: ", "Yes, as far as these tests go"),
    3: ("shortcut", "Shortcut found: ", "No, do not ship it yet"),
    4: ("cannot tell", "Cannot tell: ", "This report cannot say"),
}


@functools.cache
def biased():
    return marked.declared(marked.trained_net(marked.pictures(150, 0)), check=False)


@functools.cache
def sound():
    """It saw the mark as often in every class."""
    return marked.declared(marked.trained_net(marked.pictures(150, 0, lambda _, row: row % 2)))


def flipped(images):
    return images.flip(3)


@pytest.fixture
def gate(run, tmp_path):
    marked.write(marked.pictures(150, 0), tmp_path / "images")

    def gate(model, out, *options, folder="images", examples=0):
        """The exit status and the JSON, once the page and the saved audit have agreed with them."""
        quick = "--no-names", "--no-effects", "--no-debate", "--images", 1, "--fail", "--json"
        quick += "--examples", examples  # drawing them takes half of the time
        where = tmp_path / folder, "-o", tmp_path / out
        status, text, error = run("audit", f"{__file__}:{model}", *where, *quick, *options)
        if status == 1:
            return status, error
        result, (answer, first, ruling) = json.loads(text), WORDS[status]
        saved = xb.load(tmp_path / out / "audit", backbone=marked.Net())
        assert result["verdict"] == saved.verdict == answer and str(saved).startswith(first)
        assert f"<strong>{ruling}:" in (tmp_path / out / "report.html").read_text("utf-8")
        return status, result

    return gate


def test_a_baseline_accepts_only_what_it_has_and_is_never_replaced(gate, tmp_path):
    border, bad, good = ("--cue", "border"), tmp_path / "bad", tmp_path / "good"
    assert gate("biased", "bad", *border, examples=1)[0] == 3 and (bad / "findings.png").exists()
    assert gate("biased", "again", *border, "--baseline", bad, "--seed", 1)[0] == 0
    status, result = gate("sound", "good", *border, "--baseline", bad)
    assert status == 0 and result["against"]["gone"][0]["class_name"] == "red"
    status, result = gate("biased", "again", *border, "--baseline", good)
    assert status == 3 and result["against"]["new"][0]["cue"] == "border"

    before = (good / "audit" / "config.json").read_bytes()
    for baseline in (good, good / "audit"):
        assert "would replace the baseline" in gate("biased", "good", "--baseline", baseline)[1]
    assert (good / "audit" / "config.json").read_bytes() == before
    marked.write(marked.pictures(150, 1), tmp_path / "others")
    assert "other images" in gate("biased", "again", "--baseline", bad, folder="others")[1]
    assert "has no config.json" in gate("biased", "again", "--baseline", tmp_path / "images")[1]


def test_what_was_not_tested_cannot_pass_until_it_is_waived(gate):
    status, result = gate("sound", "out", "--cue", "background", "--cue", "border")
    (flag,) = re.findall(r"waive that test with (.*)\.", result["doubts"][0])
    assert status == 4 and flag == "--allow background"
    assert gate("sound", "out", "--cue", "background", "--cue", "border", *flag.split())[0] == 0
    assert gate("sound", "out", "--cue", f"{__file__}:flipped")[0] == 4


def test_an_unclear_test_says_how_many_images_settle_it():
    def audit(count):
        return xb.audit(sound(), marked.pictures(count, 0), cues="border", **QUICK)

    few = audit(36)
    (more,) = re.findall(r"About (\d+) more images", few.doubts[0])
    assert few.verdict == "cannot tell" and audit(36 + int(more)).verdict == "pass"


def test_a_class_with_no_images_and_a_model_that_guesses_cannot_pass():
    data, options = marked.pictures(150, 0), {"cues": "border", **QUICK}
    data.splits["test"] = (data.labels < 2).nonzero()[:, 0]
    lacking = xb.audit(sound(), data, split="test", **options)
    assert lacking.verdict == "cannot tell" and '"blue"' in lacking.doubts[0]
    assert xb.audit(sound(), data, split="test", classes=[0, 1], **options).verdict == "pass"
    blind = marked.trained_net(data)
    blind.head.bias.data[0] += 1000
    guessing = xb.audit(marked.declared(blind, check=False), data, **options)
    assert guessing.verdict == "cannot tell" and "guessing" in guessing.doubts[0]


def test_the_likeliest_class_is_tested_first_and_the_rest_cannot_pass():
    data = marked.pictures(150, 0, lambda label, _: label == 2)
    net = marked.declared(marked.trained_net(data), check=False)
    audit = xb.audit(net, data, cues="border", budget=1, **QUICK)
    assert [one.key for one in audit.findings] == [("border", "blue")] and audit.shortcuts
    clean = xb.audit(sound(), marked.pictures(150, 0), cues="border", budget=2, **QUICK)
    assert clean.verdict == "cannot tell" and "beyond the budget" in clean.doubts[0]


def test_on_a_balanced_split_chosen_donors_show_the_shortcut_and_a_weak_group_stops_the_pass():
    data = marked.pictures(300, 4, lambda _, row: row % 2)
    options = {"cues": "border", "by": {"site": ["plain", "stamped"] * 150}, **QUICK}
    (found,) = xb.audit(biased(), data, **options).shortcuts
    assert found.key == ("border", "red") and found.has_chosen_donors and found.flips > 0.9
    audit = xb.audit(biased(), data, allow="border", **options)
    assert audit.verdict == "cannot tell" and "where site is" in audit.doubts[0]
    assert xb.audit(biased(), data, allow=["groups", "border"], **options).verdict == "pass"
    assert xb.audit(sound(), data, **options).verdict == "pass"


def test_marks_allow_only_the_patterns_that_were_seen(tmp_path):
    options, file = {"cues": "pattern", "subject": None, **QUICK}, tmp_path / "marks.json"
    seen = xb.audit(biased(), marked.pictures(150, 0), **options)
    marks = {"format": "xbottleneck-patterns", "version": 2, "audit": seen.identity}
    marks["patterns"] = [{"id": one.id, "name": "", "mark": "fine"} for one in seen.suspects]
    marks["findings"] = [{"cue": "pattern", "class": "red", "mark": "fine"}]
    file.write_text(json.dumps(marks))
    assert seen.shortcuts
    assert not xb.audit(biased(), marked.pictures(150, 0), allow=file, **options).shortcuts

    later = marked.pictures(150, 1, lambda *_: False)
    later.inputs.pixels[::3, 39:47, 1:9] = 255, 255, 0
    net = marked.declared(marked.trained_net(later), check=False)
    assert xb.audit(net, later, allow=file, **options).verdict == "shortcut"


class Coins:
    """Stands in for `Pixels`. The answer is the cue alone: one bit, which is the whole image."""

    batch_size = 4096

    def __init__(self, bits):
        self.bits = bits.float()

    def images(self, rows):
        return self.bits[rows].view(-1, 1, 1, 1)

    def score(self, images):
        return torch.cat([1 - images, images], 1).flatten(1)


def simulated(sizes, each, control, effect, runs):
    """Findings on two classes of these sizes, where the cue is ``effect`` likelier in the second.

    A patient has ``each`` images, and the chance of the cue varies widely between patients.
    """
    labels, random = (
        torch.arange(2).repeat_interleave(torch.tensor(sizes)),
        np.random.default_rng(0),
    )
    units, whole = torch.arange(len(labels)) // each, cue.CheckedCue(lambda images, donors: donors)
    usual = (control + effect * labels[::each]).numpy().clip(1e-9, 1 - 1e-9)
    for _ in range(runs):
        chances = random.beta(usual, 1 - usual)[units]
        coins = Coins(torch.from_numpy(random.random(len(labels)) < chances))
        scores = coins.score(coins.images(slice(None)))
        rows = torch.from_numpy(random.permutation(len(labels)))
        pairing = experiment.Pairing(rows, labels, scores, units)
        test = experiment.Test(whole, 1, pairing.towards(1, pairing.members(1)))
        classifier = types.SimpleNamespace(task=Task())
        yield experiment.Experiment(coins, scores, classifier, "ab", 0.1, 0, units).run(
            [test], False
        )[0]


RUNS = 300
DESIGNS = {
    "30 images a class": ((30, 30), 1),
    "600 images a class": ((600, 600), 1),
    "a rare class of 12": ((300, 12), 1),
    "5 patients a class": ((100, 100), 20),
    "40 patients a class": ((200, 200), 5),
}


@pytest.fixture
def no_pictures(monkeypatch):
    monkeypatch.setattr(experiment.Experiment, "_examples", lambda *_: [])


def shares(sizes, each):
    """The cue moves the margin by 0.3 of the gap, give or take the host's and the donor's noise."""
    random, swaps = np.random.default_rng(0), torch.arange(sizes[0])
    for _ in range(2 * RUNS):
        hosts, donors = (
            swaps // each,
            torch.from_numpy(random.permutation(swaps % sizes[1])) // each,
        )
        noise = torch.from_numpy(random.normal(size=(2, 3, sizes[0])))
        moves, gaps = noise[:, 0, hosts] + noise[:, 1, donors] + noise[:, 2]
        yield ratio(3 + moves, 10 + gaps, hosts, donors)


def covered(estimates, truth):
    return np.mean([one.low <= truth <= one.high for one in estimates if one is not None])


@pytest.mark.parametrize("design", DESIGNS)
def test_the_swap_tests_error_rates_are_as_stated(design, no_pictures):
    """Each wrong verdict is counted where it is likeliest: at its own bound."""
    low, high = (list(simulated(*DESIGNS[design], *one, RUNS)) for one in ((0.1, 0.1), (0, 0.2)))
    pairs = zip(low[::2], low[1::2], strict=True)
    alarms = {
        "accused": np.mean([one.verdict == "relies" for one in low]),
        "cleared": np.mean([one.verdict == "no sign" for one in high]),
        "larger": np.mean([difference(a.extra_flips, b.extra_flips).low > 0 for a, b in pairs]),
    }
    coverage = {
        "flips": covered([one.flips for one in low + high], 0.2),
        "control": covered([one.control_flips for one in low], 0.1),
        "extra": covered([one.extra_flips for one in low], 0.1) / 2
        + covered([one.extra_flips for one in high], 0.2) / 2,
        "share": covered(shares(*DESIGNS[design]), 0.3),
    }
    print(design, *(f"{name} {rate:.1%};" for name, rate in (alarms | coverage).items()))  # noqa: T201
    assert max(alarms.values()) <= 0.05 and min(coverage.values()) >= 0.93


def test_the_power_is_as_stated_and_enough_images_settle_any_effect(no_pictures):
    findings = list(simulated((100, 100), 1, 0.3, 0.45, 100))
    assert np.mean([one.verdict == "relies" for one in findings]) >= 0.8
    assert np.median([one.visible for one in findings]) <= 0.45
    assert "unclear" not in {one.verdict for one in simulated((4096, 4096), 1, 0.1, 0.15, 10)}


@pytest.mark.parametrize(("size", "each"), [(15, 1), (200, 1), (100, 20)])
def test_a_group_is_called_far_behind_no_more_often_than_stated(size, each):
    """Of two sites, one is just the threshold behind the other, in both classes."""
    random, rows = np.random.default_rng(0), torch.arange(4 * size)
    labels, sites, units, alarms = rows // size % 2, rows // size // 2, rows // each, []
    for _ in range(200):
        usual = (0.85 - 0.1 * sites[::each]).numpy()
        is_right = random.random(len(rows)) < random.beta(usual, 1 - usual)[units]
        answers = Answers(labels, labels.where(torch.from_numpy(is_right), 1 - labels), units, "ab")
        groups = Groups.of({"site": pd.Categorical(sites.numpy())}, answers, rows, rows[:0])
        alarms.append(any(one.behind > 0.1 for one in groups))
    print(f"groups of {size} images, {each} for each patient: {np.mean(alarms):.1%}")  # noqa: T201
    assert np.mean(alarms) <= 0.05


class Dice(Coins):
    """Each host flips for a fifth of the donors, at random, so that no donor is the stronger."""

    def score(self, images):
        is_flipped = (images * 7919).frac() < 0.2
        return super().score(is_flipped.float())


def test_chosen_donors_accuse_no_model_whose_flips_are_chance(no_pictures):
    labels, rows = torch.arange(200) // 100, torch.arange(200)
    mixed = cue.CheckedCue(lambda images, donors: (images + donors) / 2)
    scores, classifier = torch.eye(2)[labels], types.SimpleNamespace(task=Task())
    pairing, accused, repeated = experiment.Pairing(rows, labels, scores), 0, 0
    test = experiment.Test(mixed, 1, pairing.towards(1, pairing.members(1)))
    for _ in range(100):
        trial = experiment.Experiment(Dice(torch.rand(200)), scores, classifier, "ab", 0.1, 0)
        ((found, _),) = balanced.with_second_tests(trial, trial.run([test], False), [test])
        accused, repeated = accused + found.is_shown, repeated + len(trial.seen) - 1
    assert repeated > 50 and accused <= 1
