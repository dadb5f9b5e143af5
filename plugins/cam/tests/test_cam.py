import numpy as np
import pytest
import pytorch_grad_cam as cams
import timm
import torch
from pytorch_grad_cam.metrics.road import ROADMostRelevantFirst
from pytorch_grad_cam.utils.model_targets import (
    ClassifierOutputSoftmaxTarget,
    ClassifierOutputTarget,
)

import xbottleneck as xb

KINDS = {
    "gradcam++": cams.GradCAMPlusPlus,
    "hirescam": cams.HiResCAM,
    "layercam": cams.LayerCAM,
    "scorecam": cams.ScoreCAM,
    "ablationcam": cams.AblationCAM,
    "eigencam": cams.EigenCAM,
}


def tokens(output):
    return output[:, 1:].unflatten(1, (6, 6)).permute(0, 3, 1, 2)


MODELS = {
    "test_resnet": ({}, "layer4", None),
    "test_convnext": ({}, "stages", None),
    "test_vit": ({"img_size": 96}, "blocks.5.norm1", tokens),
}


def created(name):
    torch.manual_seed(0)
    return timm.create_model(name, num_classes=5, **MODELS[name][0]).eval()


@pytest.mark.parametrize("name", KINDS)
def test_conformance(name):
    xb.testing.check_explainer(name)


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("name", KINDS)
def test_it_equals_grad_cam_called_by_hand(name, model):
    net, (_, layer, reshape), x = created(model), MODELS[model], torch.randn(2, 3, 96, 96)
    ours = xb.attribute(net, x, name, target=[1, 3]).maps
    options = {"reshape_transform": reshape}
    if name == "ablationcam":
        options["ablation_layer"] = cams.AblationLayerVit() if reshape else cams.AblationLayer()
    with KINDS[name](net, [net.get_submodule(layer)], **options) as method:
        theirs = method(x, [ClassifierOutputTarget(1), ClassifierOutputTarget(3)])
    assert theirs.max() > 0.9
    np.testing.assert_allclose(ours, theirs, atol=2e-3)


def test_a_layer_of_the_users_own_choice():
    net, x = created("test_resnet"), torch.randn(1, 3, 64, 64)
    with cams.LayerCAM(net, [net.layer2]) as method:
        theirs = method(x, [ClassifierOutputTarget(2)])
    ours = xb.attribute(net, x, "layercam", target=2, layer="layer2").maps
    np.testing.assert_allclose(ours, theirs, atol=1e-4)


def test_the_built_in_road_equals_grad_cams():
    net = created("test_resnet")
    net.fc.weight.data *= 300
    x = torch.nn.functional.interpolate(3 * torch.randn(6, 3, 5, 5), 64, mode="bicubic")
    found = xb.attribute(net, x, "random")
    peer = ROADMostRelevantFirst(percentile=40)
    peer.perturbation.imputer.noise = 0
    targets = [ClassifierOutputSoftmaxTarget(target) for target in found.target]
    falls = peer(x, found.maps.numpy(), targets, net)
    metric = "road", {"removed": 0.6, "noise": 0}
    data = xb.load_tensors(x, split="test")
    result = xb.compare(xb.declare(net, check=False, output="logits"), data, "random", metric)
    (ours,) = result.rows[0].values.values()
    before = net(x).softmax(1).amax(1).detach().numpy()
    assert np.abs(falls).max() > 0.05
    np.testing.assert_allclose(ours, (before + falls)[result.images], atol=0.005)
