"""Debate a classifier whose reason is known: a small coloured patch. Needs no download.

With a trained model and a folder of images, which need no labels, it is:

    debater = xb.wrap_with_debate(timm.create_model("resnet18", pretrained=True))
    xb.fit(debater, xb.load_images("photos/"))
"""

import timm
import torch

import xbottleneck as xb


def main() -> None:
    torch.manual_seed(0)
    data = xb.datasets.planted(1000)
    net = timm.create_model("test_resnet")
    classifier = xb.wrap_classifier(net, input_size=64, preprocessing={"crop_pct": 1.0})
    xb.fit(classifier, data, finetune=True, epochs=4, backbone_learning_rate=0.005, augment=False)

    debater = xb.wrap_with_debate(classifier, subject=False)  # the default downloads DINOv2
    xb.fit(debater, data)
    print(xb.evaluate(debater, data, split="val"), end="\n\n")

    debate = debater.explain(data.inputs[int(data.rows("test")[0])])
    print(debate)
    debate.plot("debate.png")


if __name__ == "__main__":
    main()
