"""Each interval covers the truth and each verdict is seldom a false alarm, exactly or in runs."""

import dataclasses
import itertools

import numpy as np
import pytest
import simulations
import torch
from scipy import stats
from sklearn.metrics import roc_auc_score
from torch.nn import functional

import xbottleneck as xb
from xbottleneck.base import statistics
from xbottleneck.evaluation.confusion import Confusion
from xbottleneck.evaluation.section import _BEYOND_CHANCE
from xbottleneck.repair import judging, verdict

SHARES = np.linspace(0.005, 0.995, 100)


@pytest.mark.parametrize("one", simulations.SIMULATIONS, ids=lambda one: one.is_wrong.__name__)
def test_it_is_wrong_no_more_often_than_it_says(one):
    errors = [one.errors(setting) for setting in simulations.SETTINGS]
    # A slow simulation has too few runs to measure each setting alone.
    assert (max if one.runs >= 100 else np.mean)(errors) <= one.most


@pytest.mark.parametrize("size", [3, 16, 100])
@pytest.mark.parametrize("scale", [1, 2])
def test_a_share_is_covered_whatever_it_is(scale, size):
    """On a scale of 1 it is a rate, and on another it is a mean as skewed as any can be."""
    samples = (scale * (np.arange(size) < hits) for hits in range(size + 1))
    found = [statistics.skewed_mean(one, limits=(0, scale)) for one in samples]
    covers = np.array([(one.low / scale <= SHARES) & (one.high / scale >= SHARES) for one in found])
    chances = stats.binom.pmf(np.arange(size + 1)[:, None], size, SHARES)
    assert (chances * covers).sum(0).min() >= 0.94


@pytest.mark.parametrize("size", [6, 16])
def test_a_difference_of_hits_is_covered_whatever_it_is(size):
    counts = [(a, b, size - a - b) for a in range(size + 1) for b in range(size + 1 - a)]
    found = [statistics.mean_difference(np.repeat([1, -1, 0], own), most=1) for own in counts]
    for won, lost in itertools.combinations_with_replacement(SHARES[::4], 2):
        if won + lost < 1:
            chances = stats.multinomial.pmf(counts, size, [won, lost, 1 - won - lost])
            assert chances @ [one.low <= won - lost <= one.high for one in found] >= 0.93


@pytest.mark.parametrize("count", [5, 30])
def test_the_sign_flip_test_is_scipys(count):
    gaps = np.random.default_rng(0).normal(0.3, size=count)
    peer = stats.permutation_test((gaps,), np.mean, permutation_type="samples", rng=0).pvalue
    assert statistics.sign_flip_test(gaps) == pytest.approx(peer, abs=0.02 if count > 14 else 0)
    twice = statistics.sign_flip_test(gaps.repeat(2), torch.arange(2 * count) // 2)
    assert twice == statistics.sign_flip_test(gaps)


def test_a_mean_has_students_interval_over_its_units():
    values = np.random.default_rng(0).normal(size=(7, 3))
    peer = stats.ttest_1samp(values.mean(1), 0).confidence_interval()
    for found in (
        statistics.mean(values.mean(1)),
        statistics.mean(values.flatten(), torch.arange(21) // 3),
    ):
        assert (found.low, found.high) == pytest.approx(peer)


@pytest.mark.parametrize("size", [20, 200])
def test_luck_on_a_rare_class_is_seldom_called_skill(size):
    for true, given in itertools.product([1, 2, 3, 5, 10], repeat=2):
        chance = 0
        for both in range(min(true, given) + 1):
            cells = [("a", "a", both), ("a", "b", true - both), ("b", "a", given - both)]
            confusion = Confusion(["a", "b"], [*cells, ("b", "b", size - true - given + both)])
            is_skill = confusion.beyond_chance() >= _BEYOND_CHANCE
            chance += is_skill * stats.hypergeom.pmf(both, size, true, given)
        assert chance <= 0.01


def test_the_aucs_are_scikit_learns():
    scores, labels = torch.randint(8, (2, 200)).float(), torch.rand(200) < 0.3
    groups = (torch.rand(200) < 0.2).long()
    cells = 2 * groups + labels
    theirs = [
        roc_auc_score(labels, one, sample_weight=1 / cells.bincount()[cells]) for one in scores
    ]
    ours = statistics.Ranking("", scores, labels, groups).measured()[0]
    assert ours.tolist() == pytest.approx(theirs)
    plain = statistics.least_auc([(scores[0], labels)], torch.arange(200))
    assert plain == pytest.approx(roc_auc_score(labels, scores[0]))


def verdict_on(right_before, right_after, units=None):
    """Four groups of 30, of which the first has so many right, and the others all."""
    labels, sites = torch.arange(120) // 60, torch.arange(120) // 30 % 2
    counts = torch.tensor([[right_before], [right_after]])
    is_wrong = (torch.arange(120) >= counts) & (torch.arange(120) < 30)
    margins = (2 * labels - 1) * (1.0 - 3 * is_wrong)
    answers = judging.HeldOutAnswers(
        labels, functional.pad(margins[..., None], (1, 0)), "ab", units
    )
    column = judging.Grouping("sites", 1, {"a": sites == 0, "b": sites == 1})
    return verdict.judge([], judging.evidence_of(answers, [column]), "", 0.1)


def test_one_image_of_30_makes_a_repair_neither_worse_nor_better():
    assert not verdict_on(20, 19).is_worse and verdict_on(20, 21).verdict == "cannot tell"
    assert verdict_on(20, 5).is_worse and verdict_on(5, 28).verdict == "mended"


def test_two_patients_cannot_show_a_repair_to_be_better_or_worse():
    units = torch.arange(120) // 15
    assert verdict_on(5, 28, units).verdict == "cannot tell"
    assert not verdict_on(20, 5, units).is_worse


@pytest.mark.parametrize("kind", ["patch_classifier", "trained", "debater"])
def test_evaluate_counts_a_patients_images_together(kind, request):
    fixtures = {"trained": "shapes_data", "debater": "planted", "patch_classifier": "planted"}
    model, data = map(request.getfixturevalue, (kind, fixtures[kind]))
    names = ["accuracy", *{"debater": ["faithfulness", "pro_advantage"]}.get(kind, [])]
    apart, together = (
        xb.evaluate(model, dataclasses.replace(data, groups=groups), names, progress=False)
        for groups in (None, torch.zeros(len(data), dtype=torch.long))
    )
    for name in names:
        assert apart[name] == together[name]
        assert np.ptp(apart.intervals[name]) < np.ptp(together.intervals[name])
