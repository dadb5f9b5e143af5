import json

import pytest
import timm
import torch
from PIL import Image
from torch import nn
from torch.testing import assert_close
from toys import KINDS, pixel_net, vector_data, vector_model, vectors

import xbottleneck as xb
from xbottleneck.concepts.heatmaps import concept_grids


@pytest.mark.parametrize("kind", KINDS)
def test_contributions_sum_to_the_logit(kind):
    model = vector_model(kind)
    xb.fit(model, vector_data(), epochs=2)
    for x in 3 * torch.randn(5, 5):
        for intervene in (None, {"colour": "green", "idle": 0.3}):
            explanation = model.explain(x, intervene)
            total = (
                explanation.bias + explanation.residual + sum(explanation.contributions.values())
            )
            assert total == pytest.approx(
                model.predict(x[None], intervene).logits.max().item(), abs=1e-5
            )
            assert (explanation.residual != 0) == (kind in ("hybrid", "no_concepts"))
    assert ("mean nothing" in str(explanation)) == (kind == "no_concepts")


def test_contributions_by_hand():
    model = vector_model("fuzzy")
    with torch.no_grad():
        model.head.predictor.weight.zero_()[3] = torch.tensor([1.0, 2, 3, 40, -5])
        model.head.predictor.bias.zero_()[3] = 0.5
    explanation = model.explain(torch.zeros(5), {"colour": "green", "spotted": 0.75, "idle": "yes"})
    assert explanation.contributions == {"colour": 2, "spotted": 30, "idle": -5}
    assert (explanation.class_name, explanation.bias, explanation.logit) == (
        "spotted green",
        0.5,
        27.5,
    )


def test_a_correction_changes_the_class_and_says_so():
    model = vector_model("fuzzy")
    xb.fit(model, vector_data(), epochs=15, learning_rate=0.03)
    explanation = model.explain(torch.tensor([1.0, 0, 0, 1, 0]), {"colour": "blue"})
    colour = explanation["Colour"]
    assert (colour.value, colour.predicted_value, colour.corrected) == ("blue", "red", True)
    assert not explanation["spotted"].corrected and explanation["spotted"].validation_accuracy > 0.9
    assert "Prediction: spotted blue" in str(explanation)
    assert "Before the correction: spotted red" in str(explanation)


def test_a_map_is_the_centred_class_activation_map():
    net = nn.Sequential(nn.Conv2d(3, 4, 1), nn.AdaptiveAvgPool2d(1), nn.Flatten())
    model = xb.wrap_with_bottleneck(net, ["a"], "fuzzy", input_size=(6, 9))
    model.head.scorer.weight.data += 1
    x = torch.randn(3, 6, 9)
    cam = torch.einsum("c,chw->hw", model.head.scorer.weight[0], net[0](x)).detach()
    for value, sign in (("yes", 1), ("no", -1)):
        expected = (sign * (cam - cam.mean())).clamp(min=0)
        assert_close(model.explain(x, {"a": value}).maps["a"], expected / expected.max())


def test_a_map_is_not_scrambled_by_batch_norm_before_tokens():
    class Tokens(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv, self.norm = nn.Conv2d(3, 8, 1), nn.BatchNorm2d(8)

        def forward(self, x):
            # Called past its hooks, so that the map is read before the norm.
            tokens = self.norm.forward(self.conv(x)).flatten(2).transpose(1, 2)
            return tokens[:, 7].clone()

    model = xb.wrap_with_bottleneck(Tokens(), ["a"], "fuzzy", input_size=5)
    model.head.scorer.weight.data += 1
    x = torch.randn(3, 5, 5)
    heat = sum(model.explain(x, {"a": value}).maps["a"] for value in (0, 1))
    assert heat.flatten().nonzero().tolist() == [[7]]


def test_path_image_and_tensor_agree(trained, shapes_data):
    path = shapes_data.paths[0]
    x = trained.backbone.preprocessing(Image.open(path))
    logits = [
        trained.explain(one).logits for one in (path, str(path), Image.open(path), x, x[None])
    ]
    logits += [trained.predict(one).logits[0].detach() for one in (path, [path, path], x[None])]
    for other in logits[1:]:
        assert_close(other, logits[0], atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode, torch.enable_grad])
def test_explaining_leaves_no_trace(trained, shapes_data, context):
    trained.train()
    with context():
        explanation = trained.explain(torch.randn(3, 64, 64), torch.full((1, 10), torch.nan))
    assert explanation.maps["colour"].max() == 1 and not explanation.maps["colour"].requires_grad
    assert trained.training and trained.head.training and not explanation.logits.requires_grad
    assert all(weight.grad is None for weight in trained.parameters())


def test_an_exception_midway_leaves_no_hook(trained, monkeypatch):
    x = torch.randn(3, 32, 32)  # small enough that the map comes from a hook on an earlier stage
    trained.explain(x)
    monkeypatch.setattr(trained.backbone.net, "forward_head", lambda *_, **__: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        trained.explain(x)
    assert not any(part._forward_hooks for part in trained.modules())


def test_a_predictor_that_is_not_linear_says_why_it_has_no_contributions(tmp_path):
    model = vector_model(predictor=[8])
    xb.fit(model, vector_data(), epochs=1)
    explanation = model.explain(vectors()[0][0])
    assert explanation.contributions == {} and "not linear" in str(explanation)
    labels = [label.get_text()[:4] for label in explanation.plot().axes[0].get_yticklabels()]
    assert labels == [one.name[:4] for one in explanation.reasons] and len(labels) == 3


def test_an_untrained_head_refuses():
    model = xb.wrap_with_cem(pixel_net(), 2).half().float()
    with pytest.raises(xb.UsageError, match="untrained.*xb.fit"):
        model.explain(torch.zeros(3, 32, 32))


@pytest.mark.parametrize(
    ("image", "message"),
    [
        ("nowhere.jpg", "nowhere.jpg: No such file"),
        (__file__, "not an image"),
        (torch.zeros(2, 3, 64, 64), "one input"),
        (torch.full((3, 64, 64), torch.nan), "NaN"),
        (7, "got int"),
    ],
)
def test_bad_images(trained, image, message):
    with pytest.raises(xb.DataError, match=message):
        trained.explain(image)


def test_a_greyscale_model_trains_and_plots(shapes_data, tmp_path):
    for wrap in (
        xb.wrap_classifier,
        lambda net, **size: xb.wrap_with_cem(net, shapes_data.concepts, **size),
    ):
        model = wrap(pixel_net(in_chans=1), input_size=64)
        xb.fit(model, shapes_data, epochs=1)
        model.explain(shapes_data.paths[0]).plot(tmp_path / "why.png")
        assert Image.open(tmp_path / "why.png").convert("L").getextrema() == (0, 255)


def test_users_text_stays_text(tmp_path):
    names = ["<script>alert(1)</script>", r"$\frac{$ [bold]", "\x1b[31mred"]
    data = xb.load_tensors(
        torch.randn(12, 3, 64, 64), names * 4, torch.rand(12, 3), concept_names=names
    )
    model = xb.wrap_with_cem(pixel_net(), names)
    xb.fit(model, data, epochs=1)
    explanation = model.explain(data.inputs[0])
    assert names[1] in str(explanation) and "\x1b" not in str(explanation)
    assert (
        "<script>" not in explanation._repr_html_()
        and "&lt;script&gt;" in explanation._repr_html_()
    )
    assert [c["name"] for c in json.loads(json.dumps(explanation.to_dict()))["concepts"]] == names
    explanation.plot(tmp_path / "why.svg")
    assert "<script>" not in (tmp_path / "why.svg").read_text()


def test_many_concepts_are_summed_in_one_row():
    data = xb.load_tensors(torch.randn(20, 4), [0, 1] * 10, torch.rand(20, 50))
    model = xb.wrap_with_cem(nn.Identity(), 50)
    xb.fit(model, data, epochs=1)
    explanation = model.explain(torch.ones(4))
    assert "(30 other concepts)" in str(explanation)
    bars = explanation.plot(top=5).axes[0].patches
    largest = sorted((one.effect for one in explanation), key=abs)[-5:]
    assert [bar.get_width() for bar in bars] == pytest.approx(sorted(largest, reverse=True))
    terms = [line.split()[-1].replace("−", "-") for line in str(explanation).splitlines()[4:27]]
    assert sum(map(float, terms[:-1])) == pytest.approx(float(terms[-1]), abs=0.12)


@pytest.mark.parametrize(
    ("name", "side"), [("test_resnet", 160), ("test_resnet", 32), ("test_vit", 160)]
)
def test_very_many_values_get_the_maps_that_each_would_get_alone(name, side):
    torch.manual_seed(0)
    net, x = timm.create_model(name, num_classes=2), torch.randn(1, 3, side, side)
    count = net.num_features * 3 // 4  # fewer concepts than features, but more values
    model = xb.wrap_with_cem(net, [f"c{at}" for at in range(count)]).eval()
    likeliest = concept_grids(model, x)[1]
    every = concept_grids(model, x, every_value=True)[1].unflatten(0, (count, 2))
    chosen = every[torch.arange(count), (model.predict(x).concepts[0] > 0.5).long()]
    assert likeliest.std() > 0.1 and torch.allclose(chosen, likeliest, atol=1e-2)
