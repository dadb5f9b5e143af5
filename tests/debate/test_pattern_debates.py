"""Debates over patterns, against sums that are worked out from the classifier's own weights."""

import copy
import dataclasses
import functools

import marked
import pytest
import timm
import torch
from torch.testing import assert_close

import xbottleneck as xb
from xbottleneck.data.filters import filled
from xbottleneck.debate import hiding
from xbottleneck.patterns.cells import CellReader

one_round = pytest.mark.filterwarnings("ignore:On held-out images these players")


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
    debater = xb.wrap_with_debate(marked.declared(net), surrogate="patterns", **options)
    xb.fit(debater, data)
    return debater


@pytest.fixture(scope="module")
def with_rounds(net, data, audit):
    """Gives a copy of the audit's debate, which is fitted once for each number of rounds."""
    once = functools.cache(lambda rounds: fitted(net, data, audit=audit, rounds=rounds))
    return lambda rounds: copy.deepcopy(once(rounds))


@pytest.fixture
def debater(with_rounds):
    return with_rounds(4)


@pytest.fixture(scope="module")
def green():
    """A green disc with the red class's stamp."""
    return marked.pictures(3, 5, lambda *_: True).inputs[1]


@pytest.mark.parametrize("players", [None, ("random", "random")])
def test_weights_are_the_classifiers_own_and_add_up(net, data, with_rounds, players):
    debater, x = with_rounds(8), marked.batch(data)[:40]
    games = debater.predict(x, players=players)
    with torch.no_grad():
        usual = net.head(debater.surrogate.mean)
        dense = net.head(net.body(x).flatten(2).mT) - usual  # what each place adds to the logits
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
    assert_close(games.head_start, -usual[games.claims].diff()[:, 0], atol=1e-3, rtol=0)
    assert_close(games.margin, games.head_start + own.sum(1), atol=1e-3, rtol=0)
    assert games.remainder.abs().max() < 1e-3 > games.unexplained.abs().max()
    assert ((games.grids > 0).sum(1) <= 1).all()


@one_round
def test_the_story_names_the_reason(with_rounds, green):
    debate = with_rounds(1).explain(green, rival="green")
    first, second = debate.arguments
    assert debate.claim_names == ("red", "green") and first.name == "the stamp"
    assert first.map[1:9, 39:47].max() == 1 and second.map[1:9, 39:47].max() == 0
    argued = debate.head_start + first.weight - second.weight
    assert argued + debate.remainder == pytest.approx(debate.margin, abs=1e-4)
    assert str(debate).startswith(f"The stamp (#{first.code}) won for red, although ")
    assert "with ?" not in str(debate)
    assert not {"strong", "weak", "wins", "surrogate", "classifier"} & set(str(debate).split())
    assert first.examples[0].size == (96, 96)
    assert (first.shortcut, second.shortcut) == ("pattern", None)
    assert "this pattern is a shortcut" in str(debate) and debate.trusted
    assert first.box[0] <= 39 / 48 and first.box[2] >= 47 / 48 and first.box[1] <= 1 / 48
    assert green.getpixel((43, 5)) in dict(map(reversed, first.crop.getcolors(96 * 96)))


def test_the_codebook_matters(net, data):
    x, debater = marked.batch(data)[:60], fitted(net, data)
    usual, shuffled = debater.predict(x), copy.deepcopy(debater)
    shuffled.surrogate.dictionary.centres = shuffled.surrogate.dictionary.centres.roll(1, 0)
    assert (shuffled.predict(x).codes[:, 0] != usual.codes[:, 0]).float().mean() > 0.3
    small = fitted(net, data, codebook_size=3)
    assert len(small.surrogate.names) == 3 and ((small.predict(x).codes >= 0).sum(1) <= 2).all()


def test_an_audit_of_another_model_is_refused(audit):
    with pytest.raises(xb.UsageError, match="of another model"):
        xb.wrap_with_debate(marked.declared(marked.Net()), audit=audit)


def test_a_rival_with_no_patterns(net, data):
    audit = xb.audit(marked.declared(net), data, cues=[], names=False, classes=["red"])
    debate = fitted(net, data, audit=audit).explain(data.inputs[1])
    assert debate.arguments[0].code == -1 and " (A)" in str(debate)
    assert debate.arguments[0].examples == []


def test_a_place_that_looks_like_no_pattern_is_a_plain_region(debater, green):
    """Without the stamp's pattern, the stamp is argued in full, but under no other's name."""
    named = debater.explain(green, rival="green").arguments[0]
    debater.surrogate.table[debater.surrogate.table == named.code] = -1
    plain = debater.explain(green, rival="green").arguments[0]
    assert (plain.code, plain.name, plain.shortcut) == (-1, None, None)
    assert (
        plain.title == "the small region at the top right (A)"
        and plain.weight >= named.weight - 1e-4
    )


def test_an_effect_is_what_hiding_does_to_the_classifier(net, data, debater):
    x = marked.batch(data)[:12]
    games, seen = debater.predict(x), set()
    for row, debate in enumerate(debater.explain(list(x))):
        for argument, mask in zip(debate.arguments, hiding.regions(games)[row], strict=True):
            holes = mask.repeat_interleave(8, 0).repeat_interleave(8, 1)[None, None].float()
            with torch.no_grad():
                logits = net(filled(x[row, None], holes))[0]
            fall = debate.margin - float(logits[debate.prediction] - logits[debate.rival])
            cost = fall if argument.player == "pro" else -fall
            assert argument.effect == pytest.approx(cost, abs=1e-3)
            assert argument.confirmed == (argument.effect > debater.validation["chance_effect"])
            seen.add(argument.confirmed)
        assert len({argument.title for argument in debate.arguments}) == 8
    assert seen == {True, False}


def test_the_chance_control_hides_a_whole_region_elsewhere(data, debater):
    x = marked.batch(data)[:1]
    games = debater.predict(x)
    grids = torch.zeros_like(games.grids)
    grids[..., :3, :] = 1  # the top half, which avoids itself only as the bottom half
    games = dataclasses.replace(games, grids=grids, weights=torch.ones_like(games.weights))
    expected = hiding.margins_without(debater.classifier, x, games, grids == 0) - games.margin
    assert expected.abs().min() > 0.01
    assert_close(hiding.chance_effects(debater.classifier, x, games, 0), expected[0].abs())
    weightless = dataclasses.replace(games, weights=torch.zeros_like(games.weights))
    assert not len(hiding.chance_effects(debater.classifier, x, weightless, 0))


def test_a_verdict_rests_only_on_confirmed_arguments(debater, green):
    usual = debater.explain(green)
    debater.validation["chance_effect"] = 1000
    doubted = debater.explain(green)
    assert usual.trusted and not doubted.trusted and doubted.verdict == usual.verdict
    verdicts = [one.reason.lower() for one in (usual, doubted)]
    assert "the stamp" in verdicts[0] and "the stamp" not in verdicts[1]


def test_a_mistake_is_debated_against_its_folder(data, debater, tmp_path):
    image = data.inputs[0]
    usual = debater.explain(image)
    (third,) = {0, 1, 2} - {usual.prediction, usual.rival}
    for name in (*debater.classes, "unsorted"):
        (tmp_path / name).mkdir()
        image.save(tmp_path / name / "a.png")
    each = debater.explain(tmp_path)
    for debate in (
        each[f"{usual.classes[third]}/a.png"],
        debater.explain(tmp_path / usual.classes[third] / "a.png"),
    ):
        assert debate.rival == debate.true_class == third and "the true class, at" in str(debate)
    assert each["unsorted/a.png"].rival == each[f"{usual.class_name}/a.png"].rival == usual.rival
    assert (
        debater.explain(tmp_path, usual.rival)[f"{usual.classes[third]}/a.png"].rival == usual.rival
    )


@pytest.mark.parametrize(
    ("box", "holds_stamp"), [([0.0, 0, 40, 48], False), ([40.0, 0, 48, 8], True)]
)
def test_the_subject_is_learned_from_the_audits_boxes(net, data, green, box, holds_stamp):
    boxes = torch.tensor(box).expand(len(data), 4)
    audit = xb.audit(
        marked.declared(net), data, names=False, subject=boxes, cues="pattern", effects=False
    )
    stamp, disc = fitted(net, data, audit=audit).explain(green, rival="green").arguments[:2]
    assert (stamp.on_subject, disc.on_subject) == (holds_stamp, not holds_stamp)
    unasked = fitted(net, data, audit=audit, subject=False).explain(green)
    assert {argument.on_subject for argument in unasked.arguments} == {None}


def test_sway_tells_skill_from_chance(net, data, debater):
    names = ["sway", "sway_advantage"]
    scores = xb.evaluate(debater, data, names, split="all")
    assert scores.intervals["sway_advantage"][0] > 0
    assert scores["sway_advantage"] == pytest.approx(
        scores["sway"] - scores.controls["sway"], abs=1e-4
    )
    assert xb.evaluate(debater, data, names, split="all", players=("random",) * 2)[names[1]] == 0
    x = marked.batch(data)[:1]
    games = debater.predict(x)
    holes = (~hiding.regions(games)[0, :2]).repeat_interleave(8, 1).repeat_interleave(8, 2)
    with torch.no_grad():
        logits = net(filled(x.expand(2, -1, -1, -1), holes[:, None].float()))
    pro, con = logits[:, games.prediction[0]] - logits[:, games.rival[0]]
    assert float(hiding.sways(debater.classifier, x, games)[0, 0]) == pytest.approx(
        float(pro - con), abs=1e-3
    )


@one_round
def test_random_players_leave_empty_features_until_last(data, with_rounds):
    debater, x = with_rounds(1), marked.batch(data)[:40]
    assert debater.predict(x, players=("random", "random")).grids.flatten(2).any(2).all()
    loyal = debater.predict(x, players=[("random", {"loyal": True})] * 2)
    assert torch.equal(loyal.argument_claims, loyal.claims)


@pytest.mark.filterwarnings("ignore::xbottleneck.XBottleneckWarning")
def test_on_a_transformer_a_debate_argues_the_evidence_that_its_audit_found(shapes_data):
    net = timm.create_model("test_vit", img_size=64, num_classes=9)
    audit = xb.audit(xb.declare(net, check=False), shapes_data, cues=[], names=False, effects=False)
    debater = xb.wrap_with_debate(audit, surrogate="patterns")
    xb.fit(debater, shapes_data)
    reader = CellReader(audit.network.classifier, shapes_data.inputs, 1, audit.dictionary.mean)
    x = reader.load(rows := torch.arange(4))
    _, hand = debater.surrogate.deal(debater.classifier, x)
    target, rival = (hand.features[:, [0, -1]] // debater.surrogate.kinds).T
    ours, theirs = hand.maps.flatten(2).unflatten(1, (2, -1)).sum(2).unbind(1)
    found = reader.read(rows, x, target, rival)[0].evidence
    assert found.abs().max() > 1e-3
    assert_close(ours - theirs, found, atol=1e-5, rtol=1e-3)
