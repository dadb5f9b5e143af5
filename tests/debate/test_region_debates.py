"""The default debate, against swaps made by hand on a model whose reasons are known."""

import copy
import dataclasses

import marked
import numpy as np
import pytest
import torch
from sklearn.metrics import roc_auc_score
from torch import nn
from torch.testing import assert_close

import xbottleneck as xb
from xbottleneck.data.inputs import as_tensor
from xbottleneck.data.pictures import decode_picture
from xbottleneck.debate import regions
from xbottleneck.debate.judge import DONORS
from xbottleneck.debate.precedents import Calibration, odds_against
from xbottleneck.features.patches import PatchEncoder
from xbottleneck.models import building

QUIET = {"progress": False}


@pytest.fixture(scope="module")
def net():
    return marked.trained_net(marked.pictures(300, 0))


@pytest.fixture(scope="module")
def data():
    """The stamp goes with red in training, and falls on every class in the other images."""
    data = marked.pictures(480, 1, lambda label, row: label == 0 if row < 240 else row % 2)
    rows = torch.arange(480).tensor_split([240, 400])
    return dataclasses.replace(data, splits=dict(zip(("train", "val", "test"), rows, strict=True)))


def fitted(net, data, **options):
    debater = xb.wrap_with_debate(marked.declared(net, check=False), **options)
    xb.fit(debater, data, **QUIET)
    return debater


@pytest.fixture(scope="module")
def debater(net, data):
    return fitted(net, data)


@pytest.fixture(scope="module")
def green():
    """A green square with the red class's stamp."""
    return marked.pictures(3, 5, lambda *_: True).inputs[1]


def test_a_weight_is_the_fall_in_the_margin_when_donors_replace_the_region(net, data, debater):
    files, pipeline = debater.surrogate.gallery[DONORS], debater.backbone.preprocessing
    donors = torch.stack([as_tensor(decode_picture(f), pipeline) for f in files])
    assert net(donors).argmax(1).bincount().tolist() == [8, 8, 8]
    for x in marked.batch(data)[400:404]:
        debate = debater.explain(x)
        sides = [debate.rival, debate.prediction]
        ranked = debater.surrogate.donors.logits[:, sides[::-1]].diff()[:, 0].argsort(stable=True)
        used, total = donors[ranked[[1, 6, 9, 14, 17, 22]]], debate.head_start + debate.remainder
        for argument in debate.arguments:
            fall = debate.margin - net(x.lerp(used, argument.map))[:, sides].diff().mean().item()
            total += (push := argument.weight * (1 if argument.player == "pro" else -1))
            assert push == pytest.approx(fall, abs=2e-3) and argument.effect == argument.weight
        assert total == pytest.approx(net(x[None])[0, sides].diff().item(), abs=1e-3)


def test_the_stamp_wins_a_mistake_and_the_verdict_comes_first(debater, green):
    debater = copy.deepcopy(debater)
    stamp, square = (debate := debater.explain(green, rival="green")).arguments[:2]
    assert debate.class_name == "red" and debate.trusted and debate.doubt > 1 - debate.probability
    assert (
        stamp.map[1:9, 39:47].mean() > 0.5 and stamp.map.mean() < 0.1 and len(stamp.examples) == 3
    )
    assert (
        square.map[14:36, 14:36].mean() > 3 * square.map[:10].mean()
        and square.claim_name == "green"
    )
    assert str(debate).startswith(f"The small region at the top right (#{stamp.code}) won for red,")
    assert "model's own features" in debate.notes[0]
    debater.name_region(stamp.code, "the stamp")
    assert debater.explain(green).reason.startswith("The stamp (#")
    with pytest.raises(xb.UsageError, match="no region #48"):
        debater.name_region(48, "x")


def test_a_model_that_ignores_the_image_has_no_reason(data):
    net = marked.Net()
    nn.init.zeros_(net.head.weight)
    debate = fitted(net, data).explain(data.inputs[0])
    assert debate.reason.startswith("No region clearly explains") and not debate.trusted
    assert not any(argument.weight for argument in debate.arguments)


def test_explain_takes_at_most_forty_passes_in_a_few_batches(debater, green):
    debater, sizes = copy.deepcopy(debater), []
    debater.explain(green)
    debater.backbone.net.body.register_forward_hook(lambda *call: sizes.append(len(call[2])))
    debater.explain(green)
    assert 30 < sum(sizes) <= 40 and len(sizes) <= 3


def test_an_image_gets_the_same_debate_alone_and_in_a_batch(data, debater):
    x = marked.batch(data)[400:406]
    together, alone = debater.predict(x), debater.predict(x[4:5])
    for name in ("weights", "codes", "doubt", "precedents"):
        assert_close(getattr(alone, name)[0], getattr(together, name)[4], atol=1e-3, rtol=0)


def test_regions_are_wards_clusters_and_share_out_the_image(data, debater):
    points, masses = torch.tensor([[0.0], [1], [10], [11.5], [30]]), torch.tensor([9, 9, 1, 1, 0.0])
    # Joining 10 and 11.5 costs 1.125, and joining the heavy 0 and 1 costs 4.5.
    groups = regions._merged((points * masses[:, None])[None], masses[None], 3)[0]
    assert [own.nonzero()[:, 0].tolist() for own in groups] == [[0], [1], [2, 3]]
    judge = debater.surrogate
    found = judge.finder(judge._read(debater.classifier, marked.batch(data)[:8], True)[1], 6)
    assert (found.members.sum(1) == 1).all() and found.members.any(2).sum(1).min() > 1


def test_each_side_cites_its_own_class_and_no_image_cites_itself(data, debater):
    debate = debater.explain(data.inputs[4])
    assert [one.player for one in debate.precedents] == ["pro"] * 3 + ["con"] * 3
    for one in debate.precedents:
        side = debate.prediction if one.player == "pro" else debate.rival
        assert data.labels[one.row] == side and one.class_name == data.classes[side]
        assert one.row in data.rows("train") and one.row != 4 and one.image.size == (48, 48)
    assert (
        debater.explain(data.inputs[4], rival=2).doubt == debater.explain(data.inputs[4], 0).doubt
    )


def test_the_metrics_of_doubt_match_scikit_learns(data, debater):
    rows, names = data.rows("test"), ["doubt_auc", "confidence_auc"]
    games = debater.predict(marked.batch(data)[rows])
    wrong, scores = (
        games.prediction != data.labels[rows],
        xb.evaluate(debater, data, names, **QUIET),
    )
    assert scores["doubt_auc"] == pytest.approx(roc_auc_score(wrong, games.doubt), abs=1e-3)
    low = -games.logits.double().log_softmax(1).amax(1)
    assert scores["confidence_auc"] == pytest.approx(roc_auc_score(wrong, low), abs=1e-3)


@pytest.mark.parametrize("is_informed", [True, False])
def test_doubt_is_calibrated_and_uses_precedents_only_if_they_help(is_informed):
    def simulated(count):
        logits, leads = torch.randn(count, 2) * 2, torch.randn(count)
        chances = (1 + odds_against(logits) - 2 * leads * is_informed).sigmoid()
        return logits, leads, logits.argmax(1) ^ chances.bernoulli().long(), chances

    fits = [Calibration.fit(*simulated(300)[:3]) for _ in range(10)]
    assert sum(one.cited is not None for one in fits) in ((10,) if is_informed else (0, 1))
    logits, leads, _, chances = simulated(1000)
    assert np.mean([(one.doubt(logits, leads) - chances).abs().mean() for one in fits]) < 0.05
    assert ("did not improve" in fits[0].basis(True, True)) != is_informed


def test_with_few_mistakes_or_no_labels_doubt_says_what_it_is(net, data, green):
    clean = dataclasses.replace(data, splits={"train": data.rows("train")})
    debate = fitted(net, clean).explain(green)
    assert debate.doubt == pytest.approx(1 - debate.probability, abs=1e-5)
    assert "the model's own figure" in str(debate)
    unlabelled = dataclasses.replace(clean, labels=torch.full_like(data.labels, -1))
    debate = fitted(net, unlabelled).explain(green)
    assert debate.doubt is None and debate.precedents == [] and "is wrong" not in str(debate)


@pytest.mark.filterwarnings("ignore:The backbone cannot be rebuilt")
@pytest.mark.parametrize("examples", [None, 1, 0])
def test_whole_images_are_saved_only_if_examples_have_no_limit(debater, green, tmp_path, examples):
    loaded = xb.load(xb.save(debater, tmp_path, examples=examples), backbone=marked.Net())
    before, after = debater.explain(green), loaded.explain(green)
    sides = {decode_picture(f).width for own in loaded.surrogate.gallery.values() for f in own}
    assert (48 in sides) == (examples is None) and bool(sides) == (examples != 0)
    assert (after.verdict, after.doubt) == (before.verdict, before.doubt)
    if examples is None:
        assert after.to_dict() == before.to_dict()
    else:
        assert "replaced by noise" in after.notes[-1] and after.precedents[0].image is None
        assert after.arguments[0].code == before.arguments[0].code


def test_an_audit_lends_its_names_and_shortcuts(net, green):
    data = marked.pictures(300, 0)
    audit = xb.audit(marked.declared(net), data, names=False, cues="pattern", effects=False)
    audit.suspects[0].name = "the stamp"
    stamp, square = fitted(net, data, audit=audit).explain(green, rival="green").arguments[:2]
    assert (stamp.name, stamp.shortcut) == ("the stamp", "pattern")
    assert (square.name, square.shortcut) == (None, None)


@pytest.mark.filterwarnings("ignore:The backbone cannot be rebuilt")
def test_the_patch_encoder_is_saved_so_that_loading_needs_no_download(
    net, data, green, tmp_path, monkeypatch
):
    create, downloads = building.create, []

    def tiny(name, pretrained, **more):
        downloads.append(pretrained)
        return create("test_vit", pretrained=False, patch_size=14, depth=1, **more)

    monkeypatch.setattr(building, "create", tiny)
    debater = fitted(net, data, precedents=30)
    downloads.clear()
    loaded = xb.load(xb.save(debater, tmp_path), backbone=marked.Net())
    assert downloads == [False] and not debater.surrogate.caveats()
    assert loaded.explain(green).to_dict() == debater.explain(green).to_dict()
    with pytest.raises(ValueError, match="not the name of an architecture"):
        PatchEncoder(182, "hf-hub:someone/model")


@pytest.mark.parametrize(
    ("start", "pushes", "sentence"),
    [
        (0, [3, -1], "A (#0) won for cat, although b (#1) speaks for dog."),
        (-3, [3, 0, 1], "A (#0) won for cat rather than dog."),
        (-3.5, [3, 0, 1], "A (#0), helped by 1 other region, won for cat rather than dog."),
        (
            1.2,
            [1.3, -2],
            "No single region decides, though a (#0) speaks for cat, and b (#1) speaks for dog.",
        ),
        (5, [1], "No single region decides, though a (#0) speaks for cat."),
        (-3, [2], "The model predicts cat, but the arguments that were made favour dog."),
    ],
)
def test_a_region_is_said_to_win_only_if_the_numbers_show_that(
    debater, green, start, pushes, sentence
):
    debate = debater.explain(green)
    arguments = [
        dataclasses.replace(one, weight=abs(push), confirmed=True, title=f"{'abc'[at]} (#{at})")
        for at, (one, push) in enumerate(zip(debate.arguments, pushes, strict=False))
    ]
    changes = {"classes": ["cat", "dog"], "prediction": 0, "rival": 1, "head_start": start}
    verdict = int(start + sum(pushes) < 0)
    assert (
        dataclasses.replace(debate, arguments=arguments, verdict=verdict, **changes).reason
        == sentence
    )
