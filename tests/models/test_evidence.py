"""Evidence at each place, against the class activation map and a planted patch."""

import timm
import torch
from torch.testing import assert_close

from xbottleneck.models.classifier import FrozenClassifier
from xbottleneck.models.evidence import evidence


def test_under_average_pooling_it_is_the_exact_terms_of_the_margin():
    net, x = timm.create_model("test_resnet", num_classes=4).eval(), torch.randn(2, 3, 96, 128)
    target, rival = torch.tensor([0, 3]), torch.tensor([1, 2])
    classifier = FrozenClassifier.copying(net)
    with torch.inference_mode():
        found = evidence(classifier, x, target, rival)
    features, weights = net.forward_features(x), net.fc.weight[target] - net.fc.weight[rival]
    assert_close(found.scores, net(x))
    assert_close(found.features, features)
    assert_close(found.evidence, torch.einsum("bchw,bc->bhw", features, weights) / 12)
    assert_close((found.features * found.gradient).sum(1), found.evidence)


def test_a_head_with_a_norm_still_gives_exact_terms():
    net, x = timm.create_model("test_convnext", num_classes=4).eval(), torch.randn(2, 3, 96, 96)
    found = evidence(FrozenClassifier.copying(net), x)  # its biases start at zero
    assert_close(found.evidence.sum((1, 2)), net(x).amax(1))


def test_a_class_token_transformer_gets_its_patches_evidence_from_every_block():
    net = timm.create_model("test_vit", img_size=(64, 96), num_classes=4, reg_tokens=2).eval()
    x = 0.01 * torch.randn(1, 3, 64, 96)
    x[..., :16, -16:] += 3
    torch.nn.init.normal_(net.patch_embed.proj.bias, std=3)
    classifier = FrozenClassifier.copying(net)
    found = evidence(classifier, x)
    assert torch.equal(found.scores, net(x)) and found.gradient is None
    blank = evidence(classifier, 0 * x, found.target)
    assert found.features.shape == (1, 64, 4, 6)
    assert (found.evidence - blank.evidence).abs().argmax() == 5


def test_it_adds_up_to_the_margin_where_the_token_brings_nothing_of_its_own():
    net = timm.create_model(
        "test_vit", num_classes=3, img_size=64, depth=1, init_values=None
    ).eval()
    with torch.no_grad():
        net.cls_token.zero_()
        net.pos_embed[:, 0] = 0
    x = torch.randn(2, 3, 64, 64)
    found = evidence(FrozenClassifier.copying(net), x, runner_up=True)
    best, second = net(x).detach().topk(2).values.T
    assert found.evidence.shape == (2, 4, 4)
    assert_close(found.evidence.sum((1, 2)), best - second, rtol=1e-3, atol=1e-6)
