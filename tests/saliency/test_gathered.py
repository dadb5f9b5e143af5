"""What a class token gathers from each place."""

import timm
import torch
from torch.testing import assert_close

from xbottleneck.backbone.classifier import FrozenClassifier
from xbottleneck.saliency.evidence import evidence


def test_it_adds_up_to_the_margin_where_the_token_brings_nothing_of_its_own():
    net = timm.create_model(
        "test_vit", num_classes=3, img_size=64, depth=1, init_values=None
    ).eval()
    with torch.no_grad():
        net.cls_token.zero_()
        net.pos_embed[:, 0] = 0
    x = torch.randn(2, 3, 64, 64)
    found = evidence(FrozenClassifier.copying(net), x, runner_up=True, gathered=True)
    best, second = net(x).detach().topk(2).values.T
    assert found.evidence.shape == (2, 4, 4)
    assert_close(found.evidence.sum((1, 2)), best - second, rtol=1e-3, atol=1e-6)
