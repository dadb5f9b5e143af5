"""Ask which explainer finds a planted patch, on a classifier that must use it. Needs no download.

With a trained model and a folder of images, it is:

    xb.compare(timm.create_model("resnet18", pretrained=True), xb.load_images("photos/"))
"""

import timm
import torch

import xbottleneck as xb


def main() -> None:
    torch.manual_seed(0)
    data = xb.datasets.planted(800)
    net = timm.create_model("test_resnet")
    model = xb.wrap_classifier(net, input_size=64, preprocessing={"crop_pct": 1.0})
    xb.fit(model, data, finetune=True, epochs=4, backbone_learning_rate=0.005, augment=False)

    explainers = ["gradcam", "deeplift", ("lime", {"samples": 100}), "random", "centre"]
    result = xb.compare(model, data, explainers, ["deletion", "pointing"], images=20)
    print(result)
    result.plot("comparison.png")


if __name__ == "__main__":
    main()
