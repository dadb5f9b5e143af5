"""Properties of saving and loading, over generated names, schemas, heads and tasks."""

import tempfile
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close
from toys import KINDS

import xbottleneck as xb
from xbottleneck.base.text import key

pytestmark = pytest.mark.filterwarnings("ignore::xbottleneck.base.errors.IncompleteSaveWarning")

WIDTH = 5
# Text that JSON, a table or the library's own notation could take for something else. The last is
# how Python reads a file name that is not UTF-8.
AWKWARD = ["007", "1.0", "null", "NaN", "no", "a=b", "wing::tip", ' "x" ', "a\\n\r\nb", "caf\udce9"]
TEXT = st.one_of(st.sampled_from(AWKWARD), st.text(min_size=1, max_size=6)).filter(key)


def names(least, most):
    return st.lists(TEXT, min_size=least, max_size=most, unique_by=key)


@st.composite
def schemas(draw):
    values, groups = st.none() | names(2, 3), st.just("") | TEXT
    return [xb.Concept(name, draw(values), draw(groups)) for name in draw(names(1, 4))]


@st.composite
def corrections(draw, concepts):
    chosen = draw(st.lists(st.sampled_from(list(concepts)), min_size=1, unique=True))
    return {concept.name: draw(st.sampled_from(concept.choices)) for concept in chosen}


def backbone():
    return nn.Linear(WIDTH, 4)


def with_random_weights(model):
    """Unlike a new model's, no weight is at a value that loading would give it by default."""
    model(torch.zeros(2, WIDTH))
    with torch.no_grad():
        for weight in model.parameters():
            weight.normal_()
    model.mark_trained(True)
    return model.eval()


def reloaded(model):
    """Saved and loaded twice, since a loaded model must also save all that it was given."""
    with tempfile.TemporaryDirectory() as folder:
        for _ in range(2):
            model = xb.load(xb.save(model, Path(folder)), backbone=backbone())
    return model


@given(
    concepts=schemas(),
    classes=names(2, 4),
    kind=st.sampled_from(KINDS),
    predictor=st.sampled_from([None, [3]]),
    many_labels=st.booleans(),
    data=st.data(),
)
def test_a_concept_model_keeps_its_names_and_answers(
    concepts, classes, kind, predictor, many_labels, data
):
    torch.manual_seed(0)
    options = {"classes": classes, "predictor": predictor, "many_labels": many_labels}
    model = with_random_weights(xb.wrap_with_bottleneck(backbone(), concepts, kind, **options))
    loaded, x = reloaded(model), torch.randn(3, WIDTH)
    assert (list(loaded.concepts), loaded.classes) == (concepts, classes)
    assert (loaded.kind, loaded.many_labels, loaded.is_trained) == (kind, many_labels, True)
    for intervene in (None, data.draw(corrections(concepts))):
        before, after = (vars(one.predict(x, intervene)) for one in (model, loaded))
        assert_close(after, before, rtol=0, atol=0)
        assert loaded.explain(x[0], intervene).to_dict() == model.explain(x[0], intervene).to_dict()


@given(classes=names(2, 4), many_labels=st.booleans())
def test_a_plain_classifier_keeps_its_names_and_answers(classes, many_labels):
    torch.manual_seed(0)
    model = xb.wrap_classifier(backbone(), classes=classes, many_labels=many_labels)
    loaded, x = reloaded(with_random_weights(model)), torch.randn(3, WIDTH)
    assert isinstance(loaded, xb.Classifier)
    assert (loaded.classes, loaded.many_labels) == (classes, many_labels)
    assert torch.equal(loaded(x), model(x))
