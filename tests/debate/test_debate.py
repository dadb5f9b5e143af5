"""Debates from end to end, on classifiers whose reasons are known."""

import copy
import dataclasses
import json
import re

import pytest
import timm
import torch
from PIL import Image
from torch import nn
from toys import pixel_net, same_weights

import xbottleneck as xb
from xbottleneck.evaluation.runs import subset

QUICK = {"epochs": 1, "cache": False, "progress": False}
GREEDY = ("greedy", "greedy")
ignoring_doubts = pytest.mark.filterwarnings("ignore::xbottleneck.XBottleneckWarning")


def part_of(data, train):
    """For tests that do not need a well-fitted debate."""
    return subset(data, {"train": train, "val": 6, "test": 6})


@ignoring_doubts
def test_the_output_is_the_classifiers_own_and_the_classifier_is_left_alone(shapes_data):
    net, x = pixel_net(), torch.randn(3, 3, 64, 64)
    before = copy.deepcopy(net)
    debater = xb.wrap_with_debate(net, input_size=64)
    with pytest.raises(xb.UsageError, match="untrained"):
        debater.predict(x)
    xb.fit(debater, part_of(shapes_data, 18), **QUICK)
    assert same_weights(net, before) and net.training
    assert all(weight.requires_grad and weight.grad is None for weight in net.parameters())
    assert torch.allclose(debater.train()(x), before.eval()(x), atol=1e-6)


def test_learned_players_are_faithful(patch_classifier, planted):
    debater = xb.wrap_with_debate(patch_classifier, players=("learned",) * 2, surrogate="patterns")
    xb.fit(debater, planted, epochs=2, cache=False)
    names = ["surrogate_agreement", "faithfulness", "faithfulness_against_greedy", "strong_rounds"]
    result = xb.evaluate(debater, planted, names, progress=False)
    assert result["surrogate_agreement"] > 0.98 and result["faithfulness"] > 0.95
    assert result["faithfulness_against_greedy"] > 0.95 and 0.15 < result["strong_rounds"] < 0.85


@pytest.fixture(scope="module")
def distilled(patch_classifier, planted):
    debater = xb.wrap_with_debate(patch_classifier, surrogate="free", examples=0)
    with pytest.warns(xb.XBottleneckWarning, match="too rarely"):
        xb.fit(debater, planted, epochs=2, cache=False)
    return debater


@ignoring_doubts
def test_learned_players_beat_random_ones_before_a_distilled_judge(distilled, planted):
    with pytest.raises(xb.UsageError, match="rival= needs a debate over regions"):
        distilled.explain(planted.inputs[0], rival=1)
    result = xb.evaluate(distilled, planted, progress=False)
    assert result.controls["faithfulness"] == result["random_faithfulness"] < 0.8
    assert result.intervals["pro_advantage"][0] > 0
    assert re.search(r"faithfulness +\d\.\d{4} +\d\.\d{3} to \d\.\d{3} +0\.\d{4}", str(result))
    random = xb.evaluate(distilled, planted, "faithfulness", players=("random", "random"))
    assert random["faithfulness"] == result["random_faithfulness"]


def test_metrics_match_counts_made_from_the_games(debater, planted):
    planted = subset(planted, {"train": 1, "val": 1, "test": 30})
    rows = planted.rows("test")
    games = debater.predict([planted.inputs[row] for row in rows.tolist()])
    pro, con = (set(games.codes[:, side::2].flatten().tolist()) for side in (0, 1))
    expected = {
        "faithfulness": (games.verdict == games.prediction).float().mean(),
        "completeness": (games.verdict == planted.labels[rows]).float().mean(),
        "consensus": ((games.prediction == games.surrogate_prediction) & ~games.contested)
        .float()
        .mean(),
        "split_ratio": len(pro) / (len(pro) + len(con)),
        "code_overlap": len(pro & con) / len(pro | con),
    }
    result = xb.evaluate(debater, planted, expected, progress=False)
    assert result == pytest.approx({name: float(v) for name, v in expected.items()}, abs=0.02)


def test_the_first_argument_is_the_planted_patch(debater, planted):
    rows = [row for row in planted.rows("test").tolist() if planted.labels[row] < 4][:20]
    hits = 0
    for row in rows:
        inside = debater.explain(planted.inputs[row]).arguments[0].map > 0.5
        left, top, right, bottom = planted.boxes[row].int()
        hits += bool(
            inside[top:bottom, left:right].float().mean() > 0.5 > 3 * inside.float().mean()
        )
    assert hits >= 18


def test_a_debate_has_the_fixed_shape(debater, planted):
    image = planted.inputs[int(planted.rows("test")[0])]
    with torch.inference_mode():
        debate = debater.explain(image)
    assert [a.player for a in debate.arguments] == ["pro", "con"] * 4
    assert [a.feature for a in debate.arguments] == debater.predict(image).features[0].tolist()
    for argument in debate.arguments:
        assert argument.map.shape == (64, 64) and argument.strength in (-1, 1)
        assert (argument.map.min(), argument.map.max()) == (0, argument.weight != 0)
    assert len(debate.arguments[0].examples) == 3 and debate.trusted
    assert debate.claim_names[0] == debate.class_name == debate.arguments[0].claim_name
    assert json.loads(json.dumps(debate.to_dict()))["verdict"] == debate.verdict
    assert str(debate).startswith(debate.reason) and f"for {debate.verdict_name}" in debate.reason


def test_names_stay_text_in_the_transcript_the_picture_and_the_notebook(debater, tmp_path):
    debater.classes = [f"$\\bad{{ <b>{index}\x1b[31m$" for index in range(5)]
    debate = debater.explain(torch.zeros(3, 64, 64))
    debate.plot(tmp_path / "debate.png")
    assert Image.open(tmp_path / "debate.png").width > 1000
    assert "\x1b" not in str(debate) and "<b>" not in debate._repr_html_()


def test_a_surrogate_that_disagrees_says_so(distilled, planted):
    debater = copy.deepcopy(distilled)
    debater.surrogate.judge.weight.neg_()
    debate = debater.explain(planted.inputs[0], trace=False)
    assert not debate.trusted and "Do not trust this debate" in str(debate)
    assert "too rarely" in str(xb.evaluate(debater, planted, "faithfulness", progress=False))


class Scrambler(nn.Module):
    """Its decision is a hash of its map, which no surrogate can learn."""

    def __init__(self):
        super().__init__()
        self.conv, self.head = nn.Conv2d(3, 4, 4, 4), nn.Linear(64, 5)

    def forward(self, x):
        return (300 * self.head(self.conv(x).flatten(1))).sin()


def test_fit_warns_of_a_surrogate_that_cannot_follow():
    debater = xb.wrap_with_debate(Scrambler(), input_size=16, surrogate="patterns")
    with pytest.warns(xb.XBottleneckWarning) as caught:
        xb.fit(debater, xb.load_tensors(torch.randn(300, 3, 16, 16)), **QUICK)
    assert "too rarely" in str(caught[0].message)
    assert not debater.explain(torch.randn(3, 16, 16)).trusted


@ignoring_doubts
def test_a_thousand_classes_and_a_few_unlabelled_images(shapes_data, tmp_path):
    for index in range(12):
        shapes_data.inputs[index].save(tmp_path / f"{index}.png")
    data = xb.load_images(tmp_path)
    debater = xb.wrap_with_debate(timm.create_model("test_resnet"), input_size=64)
    xb.fit(debater, data, **QUICK)
    result = xb.evaluate(debater, data, split="all", cache=False)
    assert result["surrogate_agreement"] == 1 and "completeness" in result.skipped
    assert debater.classes[1] == "goldfish"


@ignoring_doubts
@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("test_vit", {"img_size": 64}),
        ("test_convnext", {}),
        ("test_mambaout", {}),
        ("test_resnet", {"num_classes": 1, "in_chans": 1}),
    ],
)
def test_families_need_no_layer_name(name, arguments, shapes_data, tmp_path):
    net = timm.create_model(name, **({"num_classes": 3} | arguments))
    debater = xb.wrap_with_debate(net, input_size=64, players=GREEDY, rounds=2)
    xb.fit(debater, part_of(shapes_data, 18), **QUICK)
    debate = debater.explain(shapes_data.paths[0])
    assert debate.arguments[0].map.shape == (64, 64) and debate.arguments[0].map.max() == 1
    loaded = xb.load(xb.save(debater, tmp_path / "debate"))
    assert loaded.explain(shapes_data.paths[0]).to_dict() == debate.to_dict()


@ignoring_doubts
def test_a_concept_model_can_be_debated_and_saved(trained, shapes_data, tmp_path):
    debater = xb.wrap_with_debate(trained, players=("greedy", "random"))
    xb.fit(debater, part_of(shapes_data, 18), **QUICK)
    loaded, x = xb.load(xb.save(debater, tmp_path / "debate")), torch.randn(4, 3, 64, 64)
    assert torch.equal(loaded(x), trained(x)) and loaded.classes == trained.classes
    assert torch.equal(loaded.predict(x).features, debater.predict(x).features)


@ignoring_doubts
@pytest.mark.parametrize(
    "options",
    [{"rounds": 2}, {"rounds": 1, "distance": "cosine", "committed": False, "examples": 0}],
)
def test_the_published_recipe_runs_its_two_phases(options, patch_classifier, planted, tmp_path):
    debater = xb.wrap_with_debate(patch_classifier, recipe="published", **options)
    history = xb.fit(debater, planted, epochs=2, batch_size=8, progress=False)
    assert list(history.best) == ["surrogate", "supportive", "contrastive"]
    assert 0 < debater.threshold < 1 and debater.validation["surrogate_agreement"] > 0.5
    loaded, x = xb.load(xb.save(debater, tmp_path / "debate")), torch.randn(4, 3, 64, 64)
    assert torch.equal(loaded.predict(x).claims, debater.predict(x).claims)


def test_reinforce_alone_improves_a_player(patch_classifier, planted):
    debater = xb.wrap_with_debate(
        patch_classifier,
        players=(("learned", {"anchor": 0}), "random"),
        rounds=2,
        surrogate="free",
        imitation_epochs=0,
        contrastive_epochs=3,
        examples=0,
    )
    xb.fit(debater, planted, progress=False)
    assert xb.evaluate(debater, planted, "pro_advantage")["pro_advantage"] > 1


@ignoring_doubts
def test_a_second_fit_reads_the_cache_and_repeats_the_first(patch_classifier, planted, monkeypatch):
    planted, options = part_of(planted, 100), {"rounds": 1, "examples": 0, "surrogate": "free"}
    first, second = (xb.wrap_with_debate(patch_classifier, **options) for _ in range(2))
    xb.fit(first, planted, epochs=1, progress=False)
    kind, read = type(planted.inputs), []
    original = kind.__getitem__
    monkeypatch.setattr(kind, "__getitem__", lambda s, row: read.append(row) or original(s, row))
    unlabelled = dataclasses.replace(planted, labels=torch.full_like(planted.labels, -1))
    xb.fit(second, unlabelled, epochs=1, progress=False)
    assert len(read) <= 8 + 20 and same_weights(first, second)  # 20 are for hiding at random


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"classes": ["a", "b"]}, "4 outputs, but classes has 2"),
        ({"players": "learned"}, "a proponent and an opponent"),
        ({"players": ("learnt", "greedy")}, 'Did you mean "learned"'),
        ({"players": (("greedy", {"depth": 2}), "greedy")}, "do not suit"),
        ({"codebook": 8}, 'Did you mean "codebook_size"'),
        ({"surrogate": "free", "distance": "manhattan"}, "euclidean"),
        ({"distance": "euclidean"}, "With surrogate=.regions., distance must be one of 'cosine'"),
        ({"hessian_weight": 0.1}, 'hessian_weight does not apply.*options are.*"subject"'),
        ({"recipe": "published", "names": True}, 'names does not apply.*are.*"hessian_weight"'),
        ({"surrogate": "free", "subject": False}, "subject does not apply"),
        ({"surrogate": "evidence"}, "surrogate must be one of 'regions', 'patterns', 'free'"),
        ({"contrastive_epochs": 3}, "for players that learn"),
        ({"rounds": 0}, "rounds"),
    ],
)
def test_wrong_arguments(options, message):
    with pytest.raises(xb.XBottleneckError, match=message):
        xb.wrap_with_debate(pixel_net(), **options)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, ("regions", "greedy", 8, "cosine", None)),
        ({"distance": "cosine", "names": True}, ("regions", "greedy", 8, "cosine", None)),
        ({"surrogate": "free"}, ("free", "learned", 8, "euclidean", 0)),
        ({"recipe": "published"}, ("free", "learned", 30, "euclidean", 0.1)),
        ({"recipe": "published", "hessian_weight": 0}, ("free", "learned", 30, "euclidean", 0)),
        (
            {"recipe": "published", "surrogate": "patterns"},
            ("patterns", "greedy", 30, "cosine", None),
        ),
    ],
)
def test_a_recipe_sets_the_options_that_are_not_given(options, expected):
    config = xb.wrap_with_debate(pixel_net(), input_size=32, **options).config()
    recipe, player = config["recipe"], config["players"][0]["name"]
    rest = map(recipe.get, ("contrastive_epochs", "distance", "hessian_weight"))
    assert (recipe["surrogate"], player, *rest) == expected


def test_wrong_uses(debater, planted):
    with pytest.raises(xb.UsageError, match="no classifier"):
        xb.wrap_with_debate(timm.create_model("test_resnet", num_classes=0))
    with pytest.raises(xb.UsageError, match="finetune does not apply"):
        xb.fit(debater, planted, finetune=True)
    with pytest.raises(xb.NotApplicable, match="not for a debate"):
        xb.evaluate(debater, planted, "concept_f1")
    with pytest.raises(xb.DataError, match="fitted on"):
        debater.predict(torch.zeros(1, 3, 128, 128))
    with pytest.raises(xb.DataError, match="NaN"):
        debater.predict(torch.full((1, 3, 64, 64), torch.nan))
