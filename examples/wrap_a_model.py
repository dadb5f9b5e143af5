"""Wrap a timm model, train it, correct it and save it. Needs no download.

With your own images, replace the first two statements of `main` by:

    data = xb.load_images("cells/", table="labels.csv")
    net = timm.create_model("resnet18", pretrained=True)
"""

import timm

import xbottleneck as xb


def main() -> None:
    data = xb.datasets.shapes(900)
    net = timm.create_model("test_resnet")

    model = xb.wrap_with_cem(net, data.concepts, classes=data.classes, input_size=64)
    # This network's weights are random, so it needs fine-tuning. A pretrained one seldom does.
    xb.fit(model, data, finetune=True, epochs=10)
    print(xb.evaluate(model, data), end="\n\n")

    xb.save(model, "shapes-model")
    image = data.inputs[int(data.rows("test")[0])]
    explanation = xb.load("shapes-model").explain(image, intervene={"shape": "triangle"})
    print(explanation)
    explanation.plot("why.png")


if __name__ == "__main__":
    main()
