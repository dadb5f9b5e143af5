"""Tiny classifiers from torchvision and transformers. A benchmark runs them over many seeds."""

import torchvision.models as tv
import transformers as hf
from family_checks import examples
from torch import nn

from xbottleneck.models import Backbone

VIT = {"hidden_size": 32, "num_hidden_layers": 3, "num_attention_heads": 2, "intermediate_size": 64}
STAGES = {"hidden_sizes": [8, 16, 24, 32], "depths": [1, 1, 1, 1], "num_labels": 3}
SWIN = {"embed_dim": 12, "depths": [2, 2, 2, 2], "num_heads": [1, 2, 2, 2]}


def torchvision_vit():
    """As it is initialised, one block makes all tokens alike. A trained one's keep their place."""
    net = tv.VisionTransformer(96, 16, 3, 2, 32, 64, num_classes=3)
    for block in net.encoder.layers:
        for weight in (block.self_attention.in_proj_weight, block.self_attention.out_proj.weight):
            nn.init.normal_(weight, std=0.02)
    nn.init.normal_(net.encoder.pos_embedding, std=0.3)
    return net


MODELS = {
    "torchvision ResNet": lambda: tv.ResNet(tv.resnet.BasicBlock, [1, 1, 1, 1], num_classes=3),
    "torchvision ViT": torchvision_vit,
    "torchvision Swin": lambda: tv.SwinTransformer(
        [4, 4], **SWIN, window_size=[7, 7], num_classes=3
    ),
    "transformers ResNet": lambda: hf.ResNetForImageClassification(hf.ResNetConfig(**STAGES)),
    "transformers ViT": lambda: hf.ViTForImageClassification(
        hf.ViTConfig(**VIT, image_size=96, num_labels=3)
    ),
    "transformers Swin": lambda: hf.SwinForImageClassification(hf.SwinConfig(**SWIN, num_labels=3)),
    "transformers ConvNeXt": lambda: hf.ConvNextForImageClassification(hf.ConvNextConfig(**STAGES)),
}


def last_linear(net):
    return [part for part in net.modules() if isinstance(part, nn.Linear)][-1]


def aim_at_patch(net):
    """Make class 0 mean a bright patch, and give an image with one in each of the two corners."""
    backbone = Backbone(net)
    x, marked = examples(backbone.input_shape)
    features = backbone(x)
    last_linear(net).weight.data[0] = features[marked].mean(0) - features[~marked].mean(0)
    return x[1:3]
