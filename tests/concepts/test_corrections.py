"""Properties of interventions, over generated schemas and every built-in head."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close
from toys import KINDS

import xbottleneck as xb

WIDTH = 4
pytestmark = pytest.mark.parametrize("kind", KINDS)


def answer_for(values):
    """An answer as a user writes it, and the slots that it means. None is no answer."""
    shares = st.sampled_from([0.0, 0.25, 0.5, 0.75, 1.0])
    if values is None:
        words = st.sampled_from([("yes", [1.0]), ("no", [0.0]), (True, [1.0]), (False, [0.0])])
        return words | shares.map(lambda share: (share, [share])) | st.just((None, [math.nan]))

    def mixture(order, share):
        parts = {order[0]: share, order[1]: 1 - share}
        return parts, [parts.get(value, 0.0) for value in values]

    one = st.sampled_from(values).map(lambda name: (name, [float(name == v) for v in values]))
    unknown = st.just((None, [math.nan] * len(values)))
    return one | st.builds(mixture, st.permutations(values), shares) | unknown


@st.composite
def cases(draw, kind):
    """A model with random weights, a batch, and one set of answers as a dict and as a tensor."""
    sizes, rows = draw(st.lists(st.integers(1, 4), min_size=1, max_size=4)), draw(st.integers(1, 4))
    schema = {f"c{at}": list("abcd"[:size]) if size > 1 else None for at, size in enumerate(sizes)}
    torch.manual_seed(draw(st.integers(0, 999)))
    options = {"classes": 3, "many_labels": draw(st.booleans())}
    model = xb.wrap_with_bottleneck(nn.Identity(), schema, kind, **options).eval()
    x = draw(st.sampled_from([0.1, 3.0, 100.0])) * torch.randn(rows, WIDTH)
    model(x)
    answers = {name: [draw(answer_for(own)) for _ in range(rows)] for name, own in schema.items()}
    written = {name: [answer for answer, _ in each] for name, each in answers.items()}
    slots = [torch.tensor([values for _, values in each]) for each in answers.values()]
    return model, x, written, torch.cat(slots, 1)


def assert_same(first, second):
    assert_close(vars(first), vars(second), atol=0, rtol=0)


@given(data=st.data())
def test_a_corrected_concept_reads_as_given_and_the_others_do_not_move(kind, data):
    model, x, written, slots = data.draw(cases(kind))
    before, after = model.predict(x), model.predict(x, written)
    assert torch.equal(after.concepts, before.concepts.where(slots.isnan(), slots))
    assert torch.equal(after.concept_logits, before.concept_logits)


@given(data=st.data())
def test_no_correction_changes_nothing(kind, data):
    model, x, written, slots = data.draw(cases(kind))
    plain = model.predict(x)
    assert torch.equal(plain.logits, model(x))
    for nothing in ({}, dict.fromkeys(written), torch.full_like(slots, math.nan)):
        assert_same(model.predict(x, nothing), plain)


@given(data=st.data())
def test_a_dict_in_any_order_agrees_with_the_tensor(kind, data):
    model, x, written, slots = data.draw(cases(kind))
    shuffled = dict(data.draw(st.permutations(list(written.items()))))
    for form in (written, shuffled, slots.numpy()):
        assert_same(model.predict(x, form), model.predict(x, slots))


@given(data=st.data())
def test_rows_do_not_affect_each_other(kind, data):
    model, x, _, slots = data.draw(cases(kind))
    row = data.draw(st.integers(0, len(x) - 1))
    is_own = (torch.arange(len(x)) == row)[:, None]
    together = model.predict(x, slots)
    apart = model.predict(x.where(is_own, -x), slots.where(is_own, math.nan))
    assert torch.equal(together.logits[row], apart.logits[row])
    assert torch.equal(together.concepts[row], apart.concepts[row])
