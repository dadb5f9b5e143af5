import math

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.testing import assert_close
from toys import CLASSES, KINDS, pixel_net, vector_model, vectors

import xbottleneck as xb
from xbottleneck.concepts.heads import ConceptEmbedding, FuzzyLogit

NAN = math.nan


def test_cem_by_hand():
    head = ConceptEmbedding(1, xb.Concepts(["a"]), 1, embedding_size=1)
    weights = {
        "embedder.weight": [[2.0], [-100.0]],  # for h = 1: present 2, absent LeakyReLU(-100) = -1
        "embedder.bias": [0.0, 0.0],
        "scorer.weight": [[math.log(3), math.log(3)]],  # logit log 3, so p = 3/4
        "scorer.bias": [0.0],
        "predictor.weight": [[4.0]],
        "predictor.bias": [1.0],
    }
    head.load_state_dict({name: torch.tensor(value) for name, value in weights.items()})
    logits = head(torch.ones(3, 1), torch.tensor([[NAN], [1], [0]]))
    assert_close(logits.flatten(), torch.tensor([4 * (1.5 - 0.25) + 1, 4 * 2 + 1, 4 * -1 + 1]))


def test_logit_corrections_use_training_percentiles():
    head = FuzzyLogit(1, xb.Concepts(["common", "rare"]), 2)
    common = torch.linspace(-50, 50, 101)
    head.calibrate(torch.stack([common, common - 47], 1))
    code = head.code(xb.Encoding(torch.zeros(3, 2)), torch.tensor([[1, 1], [0, 0], [NAN, NAN]]))
    # The rare concept's 95th percentile is -2, which would read as absent.
    assert code.tolist() == [[45, 2], [-45, -92], [0, 0]]


def test_the_built_in_kinds():
    assert set(KINDS) <= set(xb.available("bottlenecks"))


@pytest.mark.parametrize("kind", KINDS)
def test_every_head_predicts_and_takes_corrections(kind):
    model, (x, _, truth) = vector_model(kind), vectors(8)
    own = model.predict(x)
    assert own.logits.shape == (8, 6) and torch.equal(own.logits, model(x))
    assert_close(own.concepts[:, :3].sum(1), torch.ones(8))
    assert own.embeddings.shape == (8, 5, 16) if kind == "cem" else own.embeddings is None
    assert_close(model.predict(x, torch.full((8, 5), NAN)).logits, own.logits)
    assert torch.equal(model.predict(x, truth).concepts, truth)

    red, blue = (model.predict(x, {"colour": colour}) for colour in ("red", "blue"))
    assert (red.logits != blue.logits).any(1).all()
    assert_close(red.concepts[:, 3:], own.concepts[:, 3:])
    assert_close(model(x[:1]), own.logits[:1])


@pytest.mark.parametrize("kind", ["boolean", "fuzzy", "fuzzy_logit"])
def test_a_true_bottleneck_ignores_the_input_once_corrected(kind):
    x, _, truth = vectors(8)
    logits = vector_model(kind).predict(x, truth[0]).logits
    assert_close(logits, logits[:1].expand(8, 6))


def test_hybrid_is_as_wide_as_a_cem():
    assert vector_model("hybrid", embedding_size=4).head.code_width == 5 * 4


def test_without_classes_it_starts_with_the_models_own_count():
    x = torch.zeros(2, 3, 32, 32)
    assert (
        xb.wrap_with_cem(pixel_net(), 3)(x).shape
        == xb.wrap_classifier(pixel_net())(x).shape
        == (2, 4)
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"kind": "cme"}, 'Did you mean "cem"'),
        ({"embeding_size": 4}, 'Did you mean "embedding_size"'),
        ({"embedding_size": 0}, "at least 1; got 0"),
        ({"embedding_size": 10**9}, "over the limit"),
        ({"concepts": []}, "no concepts"),
        ({"classes": ["a"]}, "two or more"),
        ({"predictor": nn.Linear(3, 4)}, "must map 32 numbers to 4"),
        ({"preprocessing": {"crop": 1}}, "crop_pct"),
    ],
)
def test_bad_wrapping(options, message):
    with pytest.raises(xb.XBottleneckError, match=message):
        xb.wrap_with_bottleneck(pixel_net(), **{"concepts": 2, "kind": "cem", **options})


def test_loss_equals_torchs_own_cross_entropies_without_the_unknowns():
    model, (x, labels, concepts) = vector_model(), vectors(6)
    concepts[0, :3], concepts[1, 3], concepts[2, 4], labels[3] = NAN, NAN, 0.3, -1
    logits = model.encode(x).logits
    terms = [
        functional.cross_entropy(logits[1:, :3], concepts[1:, :3], reduction="none"),
        functional.binary_cross_entropy_with_logits(
            logits[:, 3:], concepts[:, 3:], reduction="none"
        ),
    ]
    expected = functional.cross_entropy(model(x), labels, ignore_index=-1)
    expected = expected + 2 * torch.cat([term.flatten() for term in terms]).nanmean()
    assert_close(xb.ConceptLoss(model.eval(), concept_weight=2)(x, labels, concepts), expected)


@pytest.mark.parametrize("kind", KINDS)
def test_wholly_unknown_labels_give_no_gradient_and_no_nan(kind):
    model = vector_model(kind).train()
    loss = xb.ConceptLoss(model, randint=1, swap=0)(
        vectors(4)[0], torch.full((4,), -1), torch.full((4, 5), NAN)
    )
    loss.backward()
    assert loss == 0 and not any(w.grad.any() for w in model.parameters() if w.grad is not None)


def test_randint_draws_whole_concepts_for_each_sample():
    concepts = vectors(4000)[2]
    given = ~xb.ConceptLoss(vector_model(), randint=0.25).draw_corrections(concepts).isnan()
    assert torch.equal(given[:, 0], given[:, 2]) and not torch.equal(given[:, 0], given[:, 3])
    assert_close(given.float().mean(0), torch.full((5,), 0.25), atol=0.03, rtol=0)


def test_randint_reaches_the_class_term_alone():
    model, (x, labels, concepts) = vector_model().eval(), vectors(6)
    loss = xb.ConceptLoss(model, randint=1, swap=0)
    concept_part = loss(x, labels, concepts) - functional.cross_entropy(model(x), labels)
    corrected = functional.cross_entropy(model.predict(x, concepts).logits, labels)
    model.train()
    assert_close(loss(x, labels, concepts), corrected + concept_part)


@pytest.mark.parametrize(
    ("balance", "no", "yes"), [("none", 1, 1), ("ratio", 4, 4), ("values", 5 / 6, 5 / 3)]
)
def test_balance_by_hand(balance, no, yes):
    model = xb.wrap_with_bottleneck(nn.Linear(1, 1), ["rare", "constant"], "fuzzy", classes=CLASSES)
    training = torch.tensor([[1.0, 0]] + [[0.0, 0]] * 4)
    loss = xb.ConceptLoss(model, balance=balance, training_concepts=training)
    even = xb.Encoding(torch.zeros(1, 2))
    for row, weight in (([0, NAN], no), ([1, NAN], yes), ([NAN, 0], 1)):
        assert loss.concept_term(even, torch.tensor([row])) == pytest.approx(weight * math.log(2))
