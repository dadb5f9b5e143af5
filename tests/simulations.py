"""How often each interval misses the truth, and each verdict is a false alarm.

`python tests/simulations.py` prints the table of docs/statistics.md. The tests make a tenth of its
runs. Each simulation draws one sample, and says whether the library's answer about it is wrong.
"""

# ruff: noqa: T201

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from scipy import stats
from torch.nn import functional

import xbottleneck as xb
from xbottleneck.base import statistics
from xbottleneck.confounds.data_check import DataCheck, _predictors, one_of_each_case
from xbottleneck.evaluation.confusion import Confusion
from xbottleneck.evaluation.section import _BEYOND_CHANCE
from xbottleneck.labelling.checks import check_concepts
from xbottleneck.repair import judging, verdict
from xbottleneck.saliency.comparison import Comparison, Row

SETTINGS = ("small", "large", "rare", "patients")


class Sample:
    """16 images; 400; 200, of which one in 20 is rare; or 16 patients with 2 to 16 images each.

    Args:
        times: So many times as many, if there would be only 16.
    """

    def __init__(self, setting, random, times=1):
        count = {"large": 400, "rare": 200}.get(setting, 16 * times)
        sizes = 2 + 2 * (np.arange(count) // 2 % 8) if setting == "patients" else 1
        self.units = torch.from_numpy(np.repeat(np.arange(count), sizes))
        self.is_rare, self.random = setting == "rare", random
        self.labels = (self.units % (20 if self.is_rare else 2) == 1).long()

    def normal(self):
        """Half of its variance is the patient's."""
        patients, images = torch.from_numpy(self.random.normal(size=(2, len(self.units))))
        return (patients[self.units] + images) / 2**0.5

    def hits(self, share):
        return torch.special.ndtr(self.normal()) < share

    def scores(self):
        """From 0 to 1, mostly near 0, with their true mean."""
        even = torch.special.ndtr(self.normal()).numpy()
        return (0.1 * even + 0.9 * (even > 0.95), 0.095) if self.is_rare else (even**4, 0.2)


def misses(estimate, truth):
    return not estimate.low <= truth <= estimate.high


def a_rate(draw):
    share = 0.03 if (s := draw()).is_rare else 0.8
    return misses(statistics.rate(s.hits(share), units=s.units), share)


def a_balanced_accuracy(draw):
    s = draw()
    hits = s.hits(torch.tensor([0.95, 0.75])[s.labels])
    return misses(statistics.balanced_rate(hits, s.labels, s.units), 0.85)


def over_seeds(draw):
    s = draw()
    return misses(statistics.mean(s.normal(), s.units), 0)


def compared(s, values, limits=(0, 1)):
    about = {"units": s.units, "limits": {"score": limits}}
    rows = [Row("net", str(at), {"score": own}, **about) for at, own in enumerate(values)]
    return Comparison(rows, {"score": True}, s.units.tolist(), "0")


def a_bounded_mean(draw):
    values, truth = (s := draw()).scores()
    return misses(compared(s, [values]).rows[0].summary("score"), truth)


def an_unbounded_mean(draw):
    values, truth = (s := draw()).scores()
    if not s.is_rare:
        values, truth = -torch.special.ndtr(s.normal()).log().numpy(), 1
    return misses(compared(s, [values], statistics.UNLIMITED).rows[0].summary("score"), truth)


def a_difference(draw):
    (first, truth), (second, _) = (s := draw()).scores(), s.scores()
    gap = compared(s, [first, second / 4]).difference("0", "1", "score")
    return misses(gap, 0.75 * truth)


def a_star(draw):
    s = draw()
    lines = compared(s, [s.scores()[0] for _ in range(3)]).records()
    return any(line.get("significant") for line in lines)


def checked_concept(s, auc):
    scores = (s.normal() + 2**0.5 * stats.norm.ppf(auc) * s.labels).sigmoid()[:, None]
    concepts = xb.Concepts(["spotted"])
    return check_concepts(concepts, scores, s.labels[:, None].float(), s.units)["spotted"]


def a_concepts_auc(draw):
    return checked_concept(draw(), 0.85).low > 0.85


def a_poor_concept_passes(draw):
    return checked_concept(draw(), 0.59).verdict == "passed"


def guessing_is_skill(draw):
    guesses = (s := draw(2)).hits(0.05 if s.is_rare else 0.5).long()
    return Confusion.of(guesses, s.labels, ["a", "b"], s.units).beyond_chance() >= _BEYOND_CHANCE


def repaired(s, margins):
    """Two models whose mean margins are given for usual and for unusual images of a class."""
    labels, is_unusual = s.units % 2, s.units // 2 % (10 if s.is_rare else 2) == 1
    noise = [0.8 * shared + 0.6 * s.normal() for shared in [s.normal()] * 2]
    scores = torch.tensor(margins)[:, is_unusual.long()] * (2 * labels - 1) + torch.stack(noise)
    logits = functional.pad(scores[..., None], (1, 0))
    answers = judging.HeldOutAnswers(labels, logits, ["a", "b"], s.units)
    site = (labels == 1) ^ is_unusual
    return judging.evidence_of(answers, [judging.Grouping("sites", 1, {"a": site, "b": ~site})])


def a_worst_groups_gain(draw):
    real = repaired(draw(3), [[2.0, -0.5], [0.7, 0.7]])
    return misses(real.gain, stats.norm.cdf(0.7) - stats.norm.cdf(-0.5))


def an_aucs_gain(draw):
    margins = np.array([[2.0, -0.5], [1.2, 1.0]])
    before, after = stats.norm.cdf((margins[:, None] + margins[..., None]) / 2**0.5).mean((1, 2))
    return misses(repaired(draw(3), margins).across, after - before)


def equal_models_differ(draw):
    real = repaired(draw(3), [[0.3, 0.0]] * 2)
    said = verdict.judge([], real, "", 0.1)
    return said.is_worse or said.verdict in ("mended", "partly") or misses(real.gain, 0)


def checked_column(s, values):
    data = xb.load_tensors(torch.zeros(len(values), 1), s.labels)
    data.columns["dose"] = pd.Categorical(values.numpy().astype(str))
    rows = one_of_each_case(np.arange(len(values)), s.units, 0)
    return DataCheck(_predictors(data, rows, None, [], 0), [])


def noise_is_a_confound(draw):
    check = checked_column(s := draw(2), s.normal())
    return bool(check.confounds) or misses(check.tested[0].accuracy, 0.5)


class Simulation(NamedTuple):
    """``most`` is the share of runs that may be wrong."""

    title: str
    is_wrong: Callable
    runs: int
    most: float = 0.07
    is_interval: bool = True

    def errors(self, setting, times=1):
        random = np.random.default_rng([SETTINGS.index(setting), times])
        draw = functools.partial(Sample, setting, random)
        return np.mean([self.is_wrong(draw) for _ in range(times * self.runs)])


def alarm(title, is_wrong, runs, most):
    return Simulation(title, is_wrong, runs, most, False)


SIMULATIONS = [
    Simulation("A rate", a_rate, 600),
    Simulation("A balanced accuracy", a_balanced_accuracy, 250),
    Simulation("A mean of normal values", over_seeds, 1000),
    Simulation("A mean of skewed scores from 0 to 1", a_bounded_mean, 300),
    Simulation("A mean of skewed scores with no limits", an_unbounded_mean, 400),
    Simulation("A paired difference", a_difference, 300),
    Simulation("A concept's least AUC", a_concepts_auc, 250),
    Simulation("A repair's gain in the worst group", a_worst_groups_gain, 40),
    Simulation("A repair's gain in AUC", an_aucs_gain, 60),
    alarm("A star among three equal explainers", a_star, 40, 0.05),
    alarm("A concept with an AUC of 0.59 passes", a_poor_concept_passes, 600, 0.05),
    alarm("Guessing is called better than guessing", guessing_is_skill, 1000, 0.01),
    alarm("An equally good model is called better or worse", equal_models_differ, 60, 0.05),
    alarm("Noise is a confound, or its interval excludes chance", noise_is_a_confound, 25, 0.05),
]


def main():
    print(f"| Figure | Must be | {' | '.join(map(str.capitalize, SETTINGS))} | Runs |")
    print("|---" * 7 + "|")
    for one in SIMULATIONS:
        errors = np.array([one.errors(setting, 10) for setting in SETTINGS])
        need = f"≥ {1 - one.most:.0%} covered" if one.is_interval else f"≤ {one.most:.0%} of runs"
        cells = " | ".join(f"{share:.1%}" for share in (1 - errors if one.is_interval else errors))
        print(f"| {one.title} | {need} | {cells} | {10 * one.runs:,} |", flush=True)


if __name__ == "__main__":
    main()
