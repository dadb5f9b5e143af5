"""Debates over patterns, against sums that are worked out from the classifier's own weights."""

import copy

import marked
import pytest
import timm
import torch
from torch.testing import assert_close

import xbottleneck as xb
from xbottleneck.debate.fit import hiding_rates
from xbottleneck.patterns.cells import CellReader


@pytest.fixture(scope="module")
def data():
    return marked.pictures(300, 0)


@pytest.fixture(scope="module")
def net(data):
    return marked.trained_net(data)


@pytest.fixture(scope="module")
def audit(net, data):
    audit = xb.audit(marked.declared(net), data, names=False)
    audit.suspects[0].name = "the stamp"
    return audit


def fitted(net, data, **options):
    debater = xb.wrap_with_debate(marked.declared(net), **options)
    xb.fit(debater, data)
    return debater


@pytest.mark.parametrize("players", [None, ("random", "random")])
def test_weights_are_the_classifiers_own_and_add_up(net, data, audit, players):
    x = marked.batch(data)[:40]
    games = fitted(net, data, audit=audit, rounds=8).predict(x, players=players)
    with torch.no_grad():
        dense = net.head(net.body(x).flatten(2).mT)  # the logits of each place alone
    own = (
        torch.stack(
            [one[:, a] - one[:, b] for one, (a, b) in zip(dense, games.claims, strict=True)]
        )
        / 36
    )
    for_decision = games.argument_claims == games.prediction[:, None]
    assert_close(
        (games.grids.flatten(2) * for_decision[..., None]).sum(1), own.relu(), atol=1e-4, rtol=0
    )
    assert_close(
        games.weights[:, ::2].sum(1) - games.weights[:, 1::2].sum(1), own.sum(1), atol=1e-3, rtol=0
    )
    assert_close(games.margin, own.sum(1), atol=1e-3, rtol=0)
    assert games.remainder.abs().max() < 1e-3 > games.unexplained.abs().max()
    assert ((games.grids > 0).sum(1) <= 1).all()


def test_the_story_names_the_reason(net, data, audit):
    green = marked.pictures(3, 5, lambda *_: True).inputs[1]
    debate = fitted(net, data, audit=audit, rounds=1).explain(green, rival="green")
    first, second = debate.arguments
    assert debate.claim_names == ("red", "green") and first.name == "the stamp"
    assert first.map[1:9, 39:47].max() == 1 and second.map[1:9, 39:47].max() == 0
    assert first.weight - second.weight + debate.remainder == pytest.approx(debate.margin, abs=1e-4)
    assert f"red rather than green: the stamp (+{first.weight:.2f}) outweighs" in str(debate)
    assert "with ?" not in str(debate)
    assert not {"strong", "weak", "wins", "surrogate", "classifier"} & set(str(debate).split())
    assert first.examples[0].size == (96, 96)


def test_the_codebook_matters(net, data):
    x, debater = marked.batch(data)[:60], fitted(net, data)
    usual, shuffled = debater.predict(x), copy.deepcopy(debater)
    shuffled.surrogate.dictionary.centres = shuffled.surrogate.dictionary.centres.roll(1, 0)
    assert (shuffled.predict(x).codes[:, 0] != usual.codes[:, 0]).float().mean() > 0.3
    small = fitted(net, data, codebook_size=3)
    assert len(small.surrogate.names) == 3 and (small.predict(x).weights[:, 2:].abs() < 1e-9).all()


def test_an_audit_of_another_model_is_refused(audit):
    with pytest.raises(xb.UsageError, match="of another model"):
        xb.wrap_with_debate(marked.declared(marked.Net()), audit=audit)


def test_a_rival_with_no_patterns(net, data):
    audit = xb.audit(marked.declared(net), data, names=False, classes=["red"])
    debate = fitted(net, data, audit=audit).explain(data.inputs[1])
    assert debate.arguments[0].code == -1 and "evidence of no known pattern" in str(debate)


def test_hiding_is_measured_on_the_classifier(net, data, audit):
    debater = fitted(net, data, audit=audit)
    # Each place sees only its own pixels, so hiding the stamp must take away what it brought.
    stamped = marked.batch(data)[3:30:3]
    assert (
        hiding_rates(debater, xb.load_tensors(stamped), torch.arange(len(stamped)))["pro_hiding"]
        == 1
    )
    assert debater.validation["pro_hiding"] > 0.9
    assert "hiding the region of a side's first argument" in str(debater.explain(stamped[0]))


def test_random_players_leave_padding_until_last(net, data, audit):
    debater, x = fitted(net, data, audit=audit, rounds=1), marked.batch(data)[:40]
    assert (debater.surrogate.table < 0).any()
    assert (debater.predict(x, players=("random", "random")).codes >= 0).all()


@pytest.mark.filterwarnings("ignore::xbottleneck.XBottleneckWarning")
def test_on_a_transformer_a_debate_argues_the_evidence_that_its_audit_found(shapes_data):
    net = timm.create_model("test_vit", img_size=64, num_classes=9)
    audit = xb.audit(xb.declare(net, check=False), shapes_data, names=False, effects=False)
    debater = xb.wrap_with_debate(audit)
    xb.fit(debater, shapes_data)
    reader = CellReader(audit.network.classifier, shapes_data.inputs, 1, audit.dictionary.mean)
    x = reader.load(rows := torch.arange(4))
    _, hand = debater.surrogate.deal(debater.classifier, x)
    target, rival = (hand.features[:, [0, -1]] // debater.surrogate.kinds).T
    ours, theirs = hand.maps.flatten(2).unflatten(1, (2, -1)).sum(2).unbind(1)
    found = reader.read(rows, x, target, rival)[0].evidence
    assert found.abs().max() > 1e-3
    assert_close(ours - theirs, found, atol=1e-5, rtol=1e-3)
