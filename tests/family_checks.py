"""Checks of one model against a planted truth. A benchmark runs them on all of timm."""

import copy
import warnings

import timm
import torch
from torch import Tensor, nn

import xbottleneck as xb
from xbottleneck.models.classifier import FrozenClassifier
from xbottleneck.models.probing import same_output

# A transposed or flipped map cannot put both of these in the right place.
CORNERS = {"top right": (0, 1), "bottom left": (1, 0)}


def picture(shape: tuple[int, ...], corner: tuple[int, int] | None) -> Tensor:
    """Faint noise, with a bright patch in the middle of one quarter."""
    x = 0.01 * torch.randn(shape)
    if corner is not None:
        top, left = ((8 * c + 1) * side // 16 for c, side in zip(corner, shape[1:], strict=True))
        x[:, top : top + 3 * shape[1] // 8, left : left + 3 * shape[2] // 8] += 3
    return x


def brightest_quarter(heat: Tensor) -> tuple[int, int]:
    return divmod(int(nn.functional.adaptive_avg_pool2d(heat[None], 2).argmax()), 2)


def examples(shape: tuple[int, ...]) -> tuple[Tensor, Tensor]:
    corners = [(0, 0), (0, 1), (1, 0), (1, 1), None, None]
    marked = torch.tensor([corner is not None for corner in corners])
    return torch.stack([picture(shape, corner) for corner in corners]), marked


def random_model(name: str, size: int | None = None, **arguments: object) -> nn.Module:
    """Random weights, with real batch norm statistics: without them activations die or explode."""
    net = timm.create_model(name, **arguments)
    shape = xb.wrap_classifier(net, input_size=size).backbone.input_shape
    with torch.no_grad():
        # In two families random attention mixes all places evenly, which leaves no orientation to
        # check. LeViT's is made to favour the nearest place, and Gemma's is silenced.
        for weight_name, weight in net.named_parameters():
            if name.startswith("levit") and weight_name.endswith("attention_biases"):
                weight[:, 0] = 10
            if name.startswith("gemma") and ".o_proj." in weight_name:
                weight.zero_()
        torch.optim.swa_utils.update_bn([examples(shape)[0] + torch.randn(6, *shape)], net)
    return net


def check(net: nn.Module, input_size: int | tuple[int, int] | None = None) -> None:
    """Raise an AssertionError that says what is wrong, if anything is."""
    before = {name: value.clone() for name, value in net.state_dict().items()}
    model = xb.wrap_with_cem(net, ["patch"], classes=["plain", "marked"], input_size=input_size)
    x, marked = examples(model.backbone.input_shape)
    data = xb.load_tensors(x, marked, marked[:, None], split="train")
    xb.fit(model, data, epochs=2, cache=False, progress=False)

    own, corrected = model.predict(x[:1]), model.explain(x[0], {"patch": False})
    assert own.logits.shape == (1, 2) and own.logits.isfinite().all(), "bad logits"
    assert corrected["patch"].value == "no", "the correction was not shown"
    assert not torch.allclose(own.logits[0], corrected.logits), "the correction changed nothing"
    assert corrected.maps["patch"].shape == x.shape[2:], "no map at the input's size"
    check_orientation(model)

    after = net.state_dict()
    assert all(torch.equal(value, after[name]) for name, value in before.items()), "weights changed"
    assert all(part.training for part in net.modules()), "train mode changed"
    assert all(weight.grad is None for weight in net.parameters()), "gradients were left"
    assert not any(part._forward_hooks for part in net.modules()), "hooks were left"


def check_debate(net: nn.Module, input_size: int | tuple[int, int] | None = None) -> None:
    """A debate must fit with no layer name, keep the model's output, and map each move."""
    debater = xb.wrap_with_debate(
        net,
        rounds=2,
        players=("greedy", "greedy"),
        input_size=input_size,
        codebook_size=8,
        names=False,
    )
    x = examples(debater.backbone.input_shape)[0][:4]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", xb.XBottleneckWarning)  # four images prove nothing
        xb.fit(debater, xb.load_tensors(x, split="train"), epochs=1, cache=False, progress=False)
    debate = debater.explain(x[0])
    with torch.no_grad():
        own = net.eval()(x[:1])
    own = own[0] if isinstance(own, tuple) else own
    assert (debate.logits - own[0]).abs().max() <= 1e-3 * own.abs().max(), "the output changed"
    for argument in debate.arguments:
        assert argument.map.shape == x.shape[2:] and argument.map.isfinite().all(), "a bad map"


def check_gradcam(net: nn.Module, input_size: int | tuple[int, int] | None = None) -> None:
    x = examples(xb.wrap_classifier(net, input_size=input_size).backbone.input_shape)[0][:1]
    maps = xb.attribute(net, x.expand(4, -1, -1, -1), "gradcam", target=range(4)).maps
    assert maps.shape[1:] == x.shape[2:], "no map at the input's size"
    assert maps.flatten(1).std(1).any() and maps.std(0).any(), "the maps are all the same"


def check_held(net: nn.Module, input_size: int | tuple[int, int] | None = None) -> None:
    """Inside a user's module it must give the same map, and the logits must be its forward's."""
    bare, held = (FrozenClassifier.copying(one, input_size) for one in (net, nn.Sequential(net)))
    assert bare.backbone.preprocessing == held.backbone.preprocessing, "other preprocessing"
    x, target = examples(bare.backbone.input_shape)[0][1:2], torch.tensor([1])
    with torch.no_grad():
        own = copy.deepcopy(net).eval()(x)
        own = own[0] if isinstance(own, tuple) else own
        assert all(same_output(one(x), own) for one in (bare, held)), "other logits"
        assert same_output(held.backbone(x), bare.backbone(x)), "another embedding"
    assert all(map(same_output, *(one.map_and_gradient(x, target) for one in (bare, held)))), (
        "another map"
    )


def check_orientation(model: xb.ConceptModel) -> None:
    # Two inputs, since torch 2.14 can scramble batch norm's gradient for a batch of one.
    x = torch.randn(2, *model.backbone.input_shape, requires_grad=True)
    features = model.backbone.feature_map(x)[0]
    height, width = (side // 2 for side in features.shape[1:])
    reach = []
    for block in (features[:, :height, -width:], features[:, -height:, :width]):
        (gradient,) = torch.autograd.grad(block, x, torch.randn_like(block), retain_graph=True)
        reach.append(gradient[0].abs().sum(0) / gradient.abs().sum())
    # The difference takes out what every place depends on, such as a global attention layer.
    found = [brightest_quarter(reach[0] - reach[1]), brightest_quarter(reach[1] - reach[0])]
    assert found == list(CORNERS.values()), f"the map's corners depend on the quarters {found}"


def lights_a_patch(net: nn.Module, input_size: int | tuple[int, int] | None = None) -> bool:
    """Whether a head aimed along a patch's effect on the embedding shows where the patch is."""
    model = xb.wrap_with_bottleneck(net, ["patch"], "fuzzy", input_size=input_size)
    x, marked = examples(model.backbone.input_shape)
    features = model.backbone(x)
    direction = features[marked].mean(0) - features[~marked].mean(0)
    model.head.scorer.weight.data[0] = direction / direction.abs().max()
    return all(
        brightest_quarter(model.explain(picture(x.shape[1:], c), {"patch": 1}).maps["patch"]) == c
        for c in CORNERS.values()
    )
