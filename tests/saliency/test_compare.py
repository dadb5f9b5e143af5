"""The metrics of maps, on a model whose reason is one corner; and the table that holds them."""

import csv
import dataclasses
import io
import json

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

import xbottleneck as xb
from xbottleneck.data.masks import mask_files, object_mask
from xbottleneck.metrics import MapTrial
from xbottleneck.models.classifier import FrozenClassifier
from xbottleneck.saliency import measuring
from xbottleneck.saliency import metrics as maps
from xbottleneck.saliency.comparison import Comparison, Row
from xbottleneck.saliency.results import Maps
from xbottleneck.saliency.trial import Bench, Sample

QUIET = {"progress": False}


class Corner(nn.Module):
    """Sure of class 1 while any of the top left 4×4 of its 20×20 pixels is lit; else 50:50."""

    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(1, 1, 1, bias=False)
        nn.init.constant_(self.conv.weight, 100)

    def forward(self, x):
        lit = self.conv(x)[:, 0, :4, :4].sum((1, 2))
        return torch.stack([0 * lit, lit], 1)


def trial_on(explain, score, x, masks):
    bench = Bench(score, xb.load_tensors(x), torch.arange(1), 0)
    return MapTrial(explain, Sample(bench, score, bench.pool, x, masks, True))


def trial_of(heat):
    corner = torch.zeros(1, 20, 20, dtype=torch.bool)
    corner[:, :4, :4] = True
    score, x = FrozenClassifier.copying(Corner(), (1, 20, 20)), torch.ones(1, 1, 20, 20)
    return trial_on(lambda *_: Maps(heat[None]), score, x, corner)


def test_metrics_by_hand():
    right = torch.zeros(20, 20)
    right[:4, :4] = 1
    # The corner is 4% of the image: it stands at 2.5%, and is gone at 5%.
    assert float(maps.deletion(trial_of(right))) == pytest.approx(0.025 + 0.025 * 0.75 + 0.95 / 2)
    assert float(maps.deletion(trial_of(-right))) == pytest.approx(0.75 + 0.25 * 0.75)
    assert float(maps.insertion(trial_of(right))) == pytest.approx(1)  # a flat image has no blur
    assert float(maps.sparsity(trial_of(right))) == pytest.approx(0.96)
    assert float(maps.pointing(trial_of(right))) == 1
    flat = trial_of(torch.ones(20, 20))
    assert [float(m(flat)) for m in (maps.pointing, maps.energy, maps.sparsity)] == pytest.approx(
        [0.04, 0.04, 0]
    )
    assert float(maps.weight_sensitivity(trial_of(right))) == pytest.approx(0)


class Spot(Corner):
    """Sure of class 1 while the pixel at (9, 9) is sharp, and 50:50 once it is blurred."""

    def forward(self, x):
        lit = (self.conv(x)[:, 0, 9, 9] - 70).relu()
        return torch.stack([0 * lit, lit], 1)


def test_insertion_by_hand_on_an_image_that_blurring_changes():
    x = torch.zeros(1, 1, 20, 20)
    x[..., 9, 9] = 1
    score = FrozenClassifier.copying(Spot(), (1, 20, 20))
    best, worst = (
        trial_on(lambda *_, heat=heat: Maps(heat), score, x, x[:, 0] > 0)
        for heat in (x[:, 0], -x[:, 0])
    )
    # The spot is back after the first step, of 2.5%; or only after the last, of 25%.
    assert float(maps.insertion(best)) == pytest.approx(0.025 * 0.75 + 0.975)
    assert float(maps.insertion(worst)) == pytest.approx(0.75 * 0.5 + 0.25 * 0.75)


def test_peak_memory_counts_what_is_alive_at_once():
    def explain(*_):
        for _ in range(5):
            torch.ones(1_000_000).add_(1)
        return Maps(torch.zeros(1, 20, 20))

    score = FrozenClassifier.copying(Corner(), (1, 20, 20))
    trial = trial_on(explain, score, torch.ones(1, 1, 20, 20), torch.zeros(1))
    assert float(maps.peak_memory(trial)) == pytest.approx(4, abs=0.1)


def test_with_many_images_the_interval_is_near_the_normal_one():
    values = np.random.default_rng(0).normal(size=4000)
    found = Row("", "", {"own": np.append(values, np.nan)}).summary("own")
    assert found.size == 4000
    assert found.high - found.low == pytest.approx(2 * 1.96 * values.std() / 4000**0.5, rel=0.08)


def table_of(units=None, **hits):
    rows = [
        Row(
            "net",
            name,
            {"pointing": np.array(own, float)},
            units=units,
            limits={"pointing": (0, 1)},
        )
        for name, own in hits.items()
    ]
    return Comparison(rows, {"pointing": True}, list(range(16)), "plain")


def test_16_hits_of_16_are_not_certain_and_4_wins_to_none_get_no_star():
    result = table_of(perfect=[1] * 16, plain=[0] * 4 + [1] * 12)
    line, text = result.records()[0], str(result)
    assert line["low"] == pytest.approx(0.025 ** (1 / 16), abs=0.005) and line["high"] == 1
    assert line["p_value"] == 0.125 and not line["significant"] and line["difference_low"] < 0
    assert "1.00 (0.79 to 1.00)" in text and "±" not in text and ")*" not in text


def test_a_star_allows_for_patients_and_for_the_number_of_explainers():
    hits = {"perfect": [1] * 16, "plain": [0] * 7 + [1] * 9}
    assert ")*" in str(table_of(**hits))
    assert ")*" not in str(table_of(torch.arange(16) // 4, **hits))
    assert ")*" not in str(table_of(**hits, **dict.fromkeys("abc", hits["plain"])))


def test_the_images_of_one_patient_count_together(patch_classifier, planted):
    def summary(groups):
        data = dataclasses.replace(planted, groups=groups)
        result = xb.compare(patch_classifier, data, ["random"], ["energy"], images=20, **QUIET)
        return result.rows[0].summary("energy")

    rows = torch.arange(len(planted))
    apart, three, one = map(summary, (None, rows % 3, 0 * rows))
    assert apart == three == one and apart.high < three.high < one.high == 1


def test_boxes_and_masks_follow_the_crop(tmp_path):
    for folder in ("images", "masks"):
        (tmp_path / folder).mkdir()
    Image.new("RGB", (80, 40)).save(tmp_path / "images" / "a.jpg")
    mask = Image.new("L", (80, 40))
    mask.paste(1, (20, 0, 40, 10))
    mask.save(tmp_path / "masks" / "a.png")
    data = dataclasses.replace(
        xb.load_images(tmp_path / "images"), boxes=torch.tensor([[20.0, 0, 40, 10]])
    )
    net = nn.Sequential(nn.Conv2d(3, 1, 1), nn.Flatten())
    backbone = xb.wrap_classifier(net, input_size=20, preprocessing={"crop_pct": 1.0}).backbone
    expected = torch.zeros(20, 20, dtype=torch.bool)
    expected[:5, :10] = True  # the input is the middle 40×40, halved
    for file in (None, mask_files(data, [0], tmp_path / "masks")[0]):
        assert torch.equal(
            object_mask(data, 0, file, backbone, torch.zeros(1, 3, 20, 20)), expected
        )


def test_the_table_finds_the_patch_and_names_each_model(debater, trained, planted, tmp_path):
    explainers = ["debate", "deeplift", "concepts", "random", "centre"]
    models = {"=patch": debater, "cem": trained}
    result = xb.compare(models, planted, explainers, images=14, reference="random", out=tmp_path)
    for name in ("debate", "deeplift"):
        assert result.difference(name, "random", "pointing", "=patch").low > 0
        assert result.row(name, "=patch").summary("weight_sensitivity").mean > 0.1
    assert result.row("centre", "cem").summary("weight_sensitivity").mean == pytest.approx(0)
    assert "not a debate" in result.row("debate", "cem").failure
    assert "debate (not applicable)" in str(result) and result.row("concepts", "cem").values

    lines = list(csv.DictReader(io.StringIO((tmp_path / "comparison.csv").read_text())))
    assert lines[0]["model"] == "'=patch"
    assert float(lines[0]["mean"]) == pytest.approx(result.rows[0].values["deletion"].mean())
    assert json.loads((tmp_path / "comparison.json").read_text()) == result.to_dict()
    assert Image.open(tmp_path / "comparison.png").height > 1000
    assert Image.open(tmp_path / "scores.png").width > 1000
    assert (tmp_path / "comparison.tex").read_text() == result.to_latex()
    assert (tmp_path / "comparison.html").read_text().count("data:image/jpeg") == 2
    assert result.accuracy["=patch"] > 0.9 and result.accuracy["=patch"].size == 70


def test_an_interrupted_comparison_resumes(patch_classifier, planted, tmp_path, monkeypatch):
    arguments = patch_classifier, planted, ["gradcam", "random"], ["deletion", "energy"]
    whole, real, calls = xb.compare(*arguments, images=20, **QUIET), measuring.run_explainer, []

    def stopping_at_the_second_chunk(name, explainer, score, x, *rest):
        calls.extend([name] * (len(x) > 1))
        if len(calls) == 2:
            calls.append("stop")
            raise KeyboardInterrupt
        return real(name, explainer, score, x, *rest)

    monkeypatch.setattr(measuring, "run_explainer", stopping_at_the_second_chunk)
    with pytest.raises(KeyboardInterrupt):
        xb.compare(*arguments, images=20, out=tmp_path, **QUIET)
    resumed = xb.compare(*arguments, images=20, out=tmp_path, **QUIET)
    assert resumed.records() == whole.records() and calls[3:] == ["random", "gradcam", "random"]
    assert "gradcam (reused)" in str(resumed) and "random (control) (reused)" not in str(resumed)


def test_changed_code_is_measured_again(patch_classifier, planted, tmp_path):
    state = {"sign": 1, "scale": 1}

    def row(explainer, **options):
        metric = xb.MetricTraits(models=("maps",))(lambda t: t.maps.mean((1, 2)) * state["scale"])
        with xb.register("explainers", "mine", explainer), xb.register("metrics", "mean", metric):
            given = patch_classifier, planted, "mine", "mean"
            (found,) = xb.compare(*given, images=3, out=tmp_path, **QUIET | options).rows
        return found.is_reused, float(found.summary("mean"))

    def first(request):
        return state["sign"] * request.x.mean(1)

    def second(request):  # the same for one image alone, so only its source shows the change
        return state["sign"] * request.x.mean(1) * len(request.x)

    _, value = row(first)
    assert row(first) == (True, value) and row(first, overwrite=True) == (False, value)
    assert row(second) == (False, pytest.approx(3 * value))
    state["sign"] = -1
    assert row(first) == (False, -value)
    state["scale"] = 2
    assert row(first) == (False, -2 * value)


def scores_of(**means):
    """Rows with constant values under the metrics up, down and seconds."""
    metrics = {"up": True, "down_50%": False, "seconds": False}
    rows = [
        Row("net", name, dict(zip(metrics, np.outer(own, np.ones(3)), strict=True)))
        for name, own in means.items()
    ]
    traits = {"seconds": xb.MetricTraits(is_cost=True)}
    return Comparison(rows, metrics, [0, 1, 2], "a", traits=traits)


def test_ranks_and_agreement_by_hand():
    result = scores_of(a=[4, 2, 9], b=[3, 1, 1], c=[2, 3, 1], d=[1, 4, 1], e=[0, 9, 1])
    result.rows[4] = dataclasses.replace(result.rows[4], is_control=True)
    ranks = result.ranks().loc["net"]
    assert ranks.loc["a"].tolist() == [1, 2, 5, 1.5] and ranks.loc["e", "mean rank"] == 5
    # One swap of neighbours among four: 1 - 6 × 2 / (4 × 15).
    assert result.agreement().loc[("net", "up"), "down_50%"] == pytest.approx(0.8)
    assert "seconds" not in result.agreement()
    assert "a is best on up. b is best on down_50%. 4 explainers are equally best on sec" in str(
        result
    )


def test_names_stay_text_in_latex_and_on_the_page():
    result = scores_of(**{"a": [0.5, -2, 1], "[<b>&_$\\": [0.25, 3, 2]})
    latex = result.to_latex()
    assert r"down\_50\% $\downarrow$" in latex and r"{[<b>\&\_\$\textbackslash }" in latex
    assert r"\textbf{0.500} & \textbf{$-$2.00}" in latex and r"& 0.250 & 3.00" in latex
    assert "<b>" not in scores_of(**{"<b>": [1, 2, 3]}).to_html()


def test_a_table_of_equal_explainers_rarely_has_a_star():
    random, starred = np.random.default_rng(0), 0
    metrics = dict.fromkeys("uvwxyz", True)
    for _ in range(20):
        rows = [Row("", name, {m: random.normal(size=12) for m in metrics}) for name in "abcdef"]
        records = Comparison(rows, metrics, list(range(12)), "a").records()
        starred += any(line.get("significant") for line in records)
    assert starred <= 1


def test_seeds_smoothing_layers_and_a_chosen_grid(patch_classifier, planted):
    def compared(*explainers, **options):
        given = patch_classifier, planted, explainers, ["sparsity"]
        return xb.compare(*given, images=8, **QUIET | options)

    early = "gradcam", {"layer": "layer1"}
    result = compared("random", "saliency", "gradcam", early, seeds=3)
    deviations = [line["seed_deviation"] for line in result.records()]
    assert deviations[0] > 1e-3 and max(deviations[1:]) < 1e-9
    assert result.rows[0].by_seed["sparsity"].shape == (3, 8)
    sparsity = [row.summary("sparsity") for row in result.rows]
    assert sparsity[2] != sparsity[3]
    assert compared("saliency", smooth=0.1).rows[0].summary("sparsity") < sparsity[1] - 0.1

    axes = result.plot(rows=["gradcam"], images=[7, 2]).axes
    x = planted.inputs.batch(result.images, patch_classifier.backbone.preprocessing)
    names = [planted.classes[at] for at in patch_classifier(x).argmax(1)[[7, 2]]]
    assert [one.get_title() for one in axes] == [*names, "", ""]
    with pytest.raises(xb.UsageError, match="positions from 0 to 7"):
        result.plot(images=[8])


def test_the_standard_set_is_short_and_says_how_to_get_all(patch_classifier, planted):
    result = xb.compare(patch_classifier, planted, metrics="sparsity", images=1, **QUIET)
    names = [row.explainer for row in result.rows]
    assert "gradcam" in names and "debate" not in names and len(names) < 8
    assert 'explainers="all"' in str(result)
    every = ["all", ("integrated_gradients", {"steps": 2})]
    result = xb.compare(patch_classifier, planted, every, "sparsity", images=1, **QUIET)
    assert len(result.rows) == len(xb.available("explainers")) and "(failed)" not in str(result)


@pytest.mark.filterwarnings("ignore:The judge agrees")
def test_concepts_and_a_debate_are_measured_on_one_model(trained, shapes_data):
    debater = xb.wrap_with_debate(trained)
    xb.fit(debater, shapes_data, epochs=1, cache=False, **QUIET)
    result = xb.compare(debater, shapes_data, ["concepts", "debate"], "deletion", images=3, **QUIET)
    assert result.difference("concepts", "debate", "deletion").size == 3
    assert "Unchecked" not in str(result)


def test_the_shortcut_command_finds_the_patch(run, tmp_path):
    chosen = ["--explainer", "deeplift", "--explainer", "centre", "--metric", "pointing"]
    command = ["compare", "test_resnet", "--shortcut", "--epochs", 2, "--images", 10, *chosen]
    status, _, error = run(*command, "--masks", tmp_path)
    assert status == 1 and "--masks is for a folder" in error
    status, text, error = run(*command, "--json")
    assert status == 0, error
    found = {line["explainer"]: line["mean"] for line in json.loads(text)["records"]}
    assert found["deeplift"] >= 0.9 and found["centre"] <= 0.3
