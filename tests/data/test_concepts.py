import math
import random

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import xbottleneck as xb
from xbottleneck.data.interventions import as_corrections
from xbottleneck.data.schema import SlotLayout
from xbottleneck.data.tables.table import one_typo_apart

NAN = math.nan
BIRD = xb.Concepts(
    {
        "Bill Shape": ["hooked", "cone", "nil"],
        "wing::red": None,
        "wing::blue": None,
        "crest": ["no", "yes"],
    }
)


def test_slots_and_groups():
    assert len(BIRD) == 4
    assert BIRD.slots[2:6] == ["Bill Shape=nil", "wing::red", "wing::blue", "crest=no"]
    assert BIRD.groups["wing"] == ["wing::red", "wing::blue"]
    assert BIRD.span(" bill_shape") == slice(0, 3)
    assert xb.Concepts(2).slots == ["concept_0", "concept_1"]


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ("colour", "list of names"),
        (["a", "A "], "named twice"),
        ({"a": ["x"]}, "two or more values"),
        ({"a": "xy"}, "must be a list"),
        ([3], "must be some text"),
        (-1, "at least 0"),
        (10**12, "limit of 10,000"),
    ],
)
def test_bad_concepts(given, message):
    with pytest.raises(xb.UsageError, match=message):
        xb.Concepts(given)


@pytest.mark.parametrize("seed", range(20))
def test_layout_equals_a_loop_over_concepts(seed):
    draw = random.Random(seed)
    sizes = [draw.choice([1, 1, 2, 3, 7]) for _ in range(draw.randint(1, 6))]
    concepts = xb.Concepts({f"c{i}": None if n == 1 else range(n) for i, n in enumerate(sizes)})
    logits = 5 * torch.randn(4, sum(sizes))
    blocks = logits.split(sizes, 1)
    expected = [b.sigmoid() if b.shape[1] == 1 else b.softmax(1) for b in blocks]
    hard = [b > 0 if b.shape[1] == 1 else b == b.amax(1, keepdim=True) for b in blocks]
    layout = SlotLayout(concepts)
    probabilities = layout.probabilities(logits)
    assert_close(probabilities, torch.cat(expected, 1))
    assert_close(layout.harden(probabilities), torch.cat(hard, 1).float())
    assert_close(layout.grid(probabilities).sum(-1), torch.ones(4, len(sizes)))
    assert_close(layout.correct(logits, torch.full_like(logits, NAN)), probabilities)


def test_ruling_out_one_value_shares_the_rest():
    layout = SlotLayout(xb.Concepts({"c": ["a", "b", "c"]}))
    logits = torch.tensor([[0.6, 0.3, 0.1]]).log()
    assert_close(
        layout.correct(logits, torch.tensor([[0, NAN, NAN]])), torch.tensor([[0, 0.75, 0.25]])
    )
    assert_close(layout.correct(logits, torch.tensor([[NAN, NAN, 1]])), torch.tensor([[0.0, 0, 1]]))


@pytest.mark.parametrize(
    ("intervene", "expected"),
    [
        ({"bill_shape": " CONE"}, [0, 1, 0, NAN, NAN, NAN, NAN]),
        ({"Bill Shape": "nil", "crest": True}, [0, 0, 1, NAN, NAN, 0, 1]),
        ({"Bill Shape": {"hooked": 0.25, "cone": 0.75}}, [0.25, 0.75, 0, NAN, NAN, NAN, NAN]),
        ({"Bill Shape=cone": 0}, [NAN, 0, NAN, NAN, NAN, NAN, NAN]),
        ({"wing": "blue"}, [NAN, NAN, NAN, 0, 1, NAN, NAN]),
        ({"wing": ["red", "wing::blue"]}, [NAN, NAN, NAN, 1, 1, NAN, NAN]),
        ({"wing::red": "no", "crest": 0.75}, [NAN, NAN, NAN, 0, NAN, 0.25, 0.75]),
        (
            {"wing::red": np.float32(1), "wing::blue": torch.tensor(0.5)},
            [NAN] * 3 + [1, 0.5, NAN, NAN],
        ),
        ({"crest": None, "wing::red": NAN}, [NAN] * 7),
    ],
)
def test_corrections_by_name(intervene, expected):
    assert_close(as_corrections(BIRD, intervene, 2), torch.tensor([expected] * 2), equal_nan=True)


def test_one_correction_for_each_input():
    corrections = as_corrections(BIRD, {"wing::red": [1, None, "no"]}, 3)
    assert_close(corrections[:, 3], torch.tensor([1, NAN, 0]), equal_nan=True)


@pytest.mark.parametrize(
    ("intervene", "message"),
    [
        ({"bil shape": "cone"}, 'Did you mean "Bill Shape"'),
        ({"crest": "yse"}, 'knows "no" and "yes".*Did you mean "yes"'),
        ({"wing": "blu"}, 'Did you mean "blue"'),
        ({"wing::red": 2}, "number from 0 to 1"),
        ({"Bill Shape": 1}, '"hooked", "cone" and "nil"'),
        ({"crest": [1, 0, 1]}, "3 values for 2 inputs"),
        (torch.zeros(2, 4), "shape 2×7"),
        (torch.full((2, 7), 1.5), "from 0 to 1"),
        (torch.ones(2, 7), "sum to 3"),
        ("crest", "must be a dict"),
    ],
)
def test_bad_corrections(intervene, message):
    with pytest.raises(xb.UsageError, match=message):
        as_corrections(BIRD, intervene, 2)


def test_one_typo():
    assert all(one_typo_apart("yes", typo) for typo in ("yse", "ye", "yess", "yex", "es", "eys"))
    assert not any(one_typo_apart("yes", other) for other in ("yes", "no", "sey", "y", "yesss"))
