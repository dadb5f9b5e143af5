"""Every explainer with a rival, one output, many labels, low precision, and no gradient."""

import copy

import pytest
import timm
import torch
from torch import nn
from torch.testing import assert_close
from toys import pixel_net

import xbottleneck as xb

QUICK = {
    "gradcam": {"relu": False},
    "deeplift": {},
    "deepshap": {},
    "gradientshap": {"samples": 4},
    "integrated_gradients": {"steps": 4},
    "libragrad": {},
    "lime": {"samples": 20, "segments": 4},
}
WITH_GRADIENTS = sorted(set(QUICK) - {"lime"})
pytestmark = pytest.mark.filterwarnings("ignore:The values of")


def small_net(outputs=3):
    body = [nn.Conv2d(3, 6, 3, 2), nn.SiLU(), nn.Conv2d(6, 6, 3), nn.ReLU()]
    return nn.Sequential(*body, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(6, outputs))


def with_head(net, mix):
    """A twin whose logits are these mixes of the net's."""
    twin, mix = copy.deepcopy(net), torch.tensor(mix).float()
    twin[-1] = nn.Linear(6, len(mix))
    twin[-1].load_state_dict({name: mix @ value for name, value in net[-1].state_dict().items()})
    return twin


def maps(net, x, method, **more):
    return xb.attribute(net, x, method, **QUICK.get(method, {}), **more).maps


@pytest.mark.parametrize("method", QUICK)
def test_a_rival_gives_the_map_of_the_difference_of_two_logits(method):
    net, x = small_net(), torch.randn(3, 3, 16, 16)
    twin = with_head(net, [[1, -1, 0], [0, -1, 1]])
    found = maps(net, x, method, target=[0, 0, 2], rival=1)
    assert_close(found, maps(twin, x, method, target=[0, 0, 1]))


def test_a_plugin_that_takes_a_softmax_sees_only_the_two_classes():
    def chances(request):
        chosen = request.score(request.x).softmax(1).gather(1, request.target[:, None])
        return chosen[..., None].expand(-1, 16, 16)

    net, x = small_net(), torch.randn(2, 3, 16, 16)
    with xb.register("explainers", "chances", lambda: chances):
        found = maps(net, x, "chances", target=0, rival=2)[:, 0, 0]
    assert_close(found, net(x)[:, [0, 2]].softmax(1)[:, 0])


def test_rivals_are_named_and_never_the_target(trained, shapes_data):
    paths = shapes_data.paths[:2]
    first = xb.attribute(trained, paths, "concepts")
    result = xb.attribute(trained, paths, "concepts", rival=first.target_names)
    assert torch.equal(result.rival, first.target) and (result.target != first.target).all()
    alone = maps(trained, paths, "concepts", target=result.target)
    assert_close(result.maps, alone - first.maps)
    titles = [axes.get_title() for axes in result.plot().axes]
    assert titles[0] == f"{result.target_names[0]}\nnot {first.target_names[0]}"
    with pytest.raises(xb.UsageError, match="both the target and the rival"):
        xb.attribute(trained, paths, "gradcam", target=1, rival=[0, 1])
    with pytest.raises(xb.UsageError, match='no rival "sqare"'):
        xb.attribute(trained, paths, "gradcam", rival="sqare")


def test_a_concepts_value_against_another_is_the_difference_of_their_logits(trained, shapes_data):
    paths, colour = shapes_data.paths, trained.concepts["colour"]
    chosen = {"concept": "colour", "target": 0, "rival": 1, "baseline": paths[50]}
    result = xb.attribute(trained, paths[0], "deeplift", **chosen)
    logs = trained.predict([paths[0], paths[50]]).concepts[:, trained.concepts.span(colour.name)]
    margins = (logs[:, 0] / logs[:, 1]).log().detach()
    assert float(result.values.sum()) == pytest.approx(float(margins[0] - margins[1]), 0.01)


@pytest.mark.parametrize("method", QUICK)
@pytest.mark.parametrize("ending", [nn.Identity(), nn.Sigmoid()], ids=["logit", "probability"])
def test_one_output_on_a_negative_image_gives_the_map_of_the_negated_logit(method, ending):
    net, x = small_net(1), torch.randn(2, 3, 16, 16)
    nn.init.constant_(net[-1].bias, -3)
    expected = maps(with_head(net, [[-1], [1]]), x, method, target=0)
    assert expected.std() > 0
    assert_close(maps(nn.Sequential(net, ending), x, method), expected)
    assert_close(maps(nn.Sequential(net, ending), x, method, rival=1), expected)


@pytest.mark.parametrize("outputs", [1, 3])
def test_metrics_take_each_labels_own_probability(outputs):
    net, x = small_net(outputs), torch.randn(4, 3, 16, 16)
    nn.init.constant_(net[-1].bias, -1)
    data = xb.load_tensors(x, torch.arange(4) % 2)

    def chance(trial):
        return trial.probability(trial.x)

    chance.models = ("maps",)
    with xb.register("metrics", "chance", lambda: chance):
        result = xb.compare(
            nn.Sequential(net, nn.Sigmoid()), data, ["libragrad"], ["chance"], split="all"
        )
    likeliest = net(x[result.images]).sigmoid().amax(1)
    found = torch.tensor(result.rows[0].values["chance"]).float()
    assert_close(found, 1 - likeliest if outputs == 1 else likeliest)


def agreement(a, b):
    return torch.cosine_similarity(a.flatten(1), b.flatten(1)).min()


@pytest.mark.parametrize("method", QUICK)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_low_precision_gives_nearly_the_same_maps(method, dtype):
    net, x = small_net(), torch.randn(2, 3, 16, 16)
    exact = maps(net, x, method, target=1)
    with torch.autocast("cpu", dtype):
        under_autocast = maps(net, x, method, target=1)
    rounded = maps(net.to(dtype), x, method, target=1)
    assert under_autocast.dtype == rounded.dtype == torch.float32
    if method not in ("lime", "gradientshap"):  # their seeds follow the rounded input
        assert agreement(rounded, exact) > 0.95
    assert agreement(under_autocast, exact) > 0.95


@pytest.mark.parametrize("method", ["deeplift", "libragrad", "concepts"])
def test_low_precision_through_a_cem_and_a_transformer(method, trained, shapes_data):
    vit = timm.create_model("test_vit", img_size=64, depth=2)
    for net in [trained] + [vit] * (method == "libragrad"):
        exact = maps(net, shapes_data.paths[0], method, target=1)
        with torch.autocast("cpu", torch.bfloat16):
            assert agreement(maps(net, shapes_data.paths[0], method, target=1), exact) > 0.8
        assert agreement(maps(net.bfloat16(), shapes_data.paths[0], method, target=1), exact) > 0.8


class Frozen(nn.Sequential):
    def forward(self, x):
        with torch.no_grad():
            return super().forward(x)


@pytest.mark.parametrize("method", WITH_GRADIENTS)
def test_a_model_with_no_gradient_is_refused_with_the_cause(method, shapes_data):
    boolean = xb.wrap_with_bottleneck(pixel_net(), shapes_data.concepts, "boolean", input_size=64)
    boolean.mark_trained(True)
    for net, cause in ((Frozen(*small_net()), r"torch.no_grad\(\)"), (boolean, "yes-or-no")):
        with pytest.raises(xb.NotApplicable, match=f"no gradient, as .*{cause}"):
            maps(net, torch.randn(1, 3, 64, 64), method)


def test_a_folder_gives_a_map_for_each_file(shapes_data, tmp_path):
    with pytest.raises(xb.DataError, match="no images"):
        xb.attribute(small_net(), tmp_path, "gradcam")
    net, folder = small_net(), shapes_data.paths[0].parent
    result = xb.attribute(net, folder, "gradcam", relu=False)
    assert result.paths == sorted(folder.iterdir())
    assert_close(result.maps[-1:], maps(net, result.paths[-1], "gradcam"))
