"""Each metric on five debates of one round, written out and counted by hand."""

import functools
from types import SimpleNamespace

import pytest
import torch
from torch import tensor

import xbottleneck as xb
from xbottleneck.debate import metrics
from xbottleneck.debate.judge import Judge
from xbottleneck.metrics import DebateTrial

LABELS = [0, 1, 2, 2, -1]
# The decisions are 0 0 1 2 2, and the second choices 1 2 2 0 1.
LOGITS = [[3, 2, 1], [3, 1, 2], [1, 3, 2], [2, 1, 3], [1, 2, 3]]
CODES = [[0, 1, 7], [0, 2, 7], [1, 2, 7], [3, 2, 7], [0, 4, 7]]


def games(utilities, verdict):
    return xb.Outcome(
        prediction=tensor([0, 0, 1, 2, 2]),
        decision=tensor([0, 0, 1, 2, 0]),
        verdict=tensor(verdict),
        moves=tensor([[0, 1]] * 5),
        argued=None,
        strengths=tensor([[1, -1], [1, -1], [-1, 1], [-1, 1], [-1, 1]]),
        claims=tensor([[0, 0], [0, 2], [1, 0], [2, 0], [1, 1]]),
        utilities=tensor([[one, -one] for one in utilities]),
    )


class Scripted(DebateTrial):
    @property
    def games(self):
        return {
            (None, None): games([1, 1, -1, 0, 2], [0, 1, 1, 2, 0]),
            ("random", None): games([0, 0, -1, 0, 0], [0, 0, 0, 0, 0]),
            (None, "random"): games([1, 2, 1, 0, 2], [0, 0, 1, 2, 2]),
            (None, "greedy"): games([0, 0, 0, 0, 0], [0, 0, 1, 2, 0]),
            ("random", "random"): games([0, 0, 0, 0, 0], [1, 1, 1, 1, 1]),
        }[self._players]


def trial(labels=LABELS):
    judge = SimpleNamespace(n_codes=10, agrees=functools.partial(Judge.agrees, None))
    model = SimpleNamespace(num_classes=3, surrogate=judge)
    hand = SimpleNamespace(codes=tensor(CODES))
    return Scripted(model, tensor(labels), tensor(LOGITS, dtype=torch.float32), hand)


@pytest.mark.parametrize(
    ("name", "expected"),
    {
        "surrogate_agreement": 4 / 5,
        "faithfulness": 3 / 5,
        "random_faithfulness": 1 / 5,
        "faithfulness_against_greedy": 4 / 5,
        "completeness": 3 / 4,  # the last image has no label
        "consensus": 1 / 5,  # in the last debate they agree on another class
        "contested": 3 / 5,
        "rival_match": 2 / 3,  # the second and the fourth
        "error_when_contested": 2 / 3,  # the second and the third
        "error_when_agreed": 0 / 1,  # the unlabelled concession is no error
        "strong_rounds": 2 / 5,
        "pro_advantage": (3 - -1) / 5,
        "con_advantage": (-3 - -6) / 5,
        "split_ratio": 3 / 6,  # the codes 0 1 3, and 1 2 4
        "code_overlap": 1 / 5,
        "codebook_use": 6 / 10,
    }.items(),
)
def test_by_hand(name, expected):
    assert getattr(metrics, name)(trial()) == pytest.approx(expected)


def test_errors_are_counted_among_the_labelled_debates_of_their_own_kind():
    assert metrics.error_when_agreed(trial([1, 0, 1, 2, 2])) == pytest.approx(1 / 2)
    assert metrics.error_when_contested(trial([1, 0, 1, 2, 2])) == 0
    with pytest.raises(xb.NotApplicable, match="no debate was conceded"):
        metrics.error_when_agreed(trial([-1, 0, 1, 2, -1]))


def test_contested_debates_and_the_softmax_flag_as_many_images():
    # Image 1 and 2 are mistakes, and the labelled images 1, 2 and 3 are contested.
    sure = trial()
    sure.logits[1, 0] = 9
    assert metrics.mistakes_flagged(sure) == 1
    assert metrics.mistakes_flagged_by_softmax(sure) == 0.5
