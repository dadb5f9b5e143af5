"""``demo``."""

from pathlib import Path
from typing import Annotated

import typer
from PIL import Image

import xbottleneck as xb
from xbottleneck.cli import options


def demo(
    out: Annotated[Path, typer.Option("--out", "-o", help="Where to write.")] = Path(
        "xbottleneck-demo"
    ),
    as_json: options.Json = False,
) -> None:
    """Train on generated shapes, explain, correct and debate, and write a report. No download."""
    from xbottleneck.api.saving import check_target
    from xbottleneck.backbone.rebuild import create
    from xbottleneck.base.seeding import seeded
    from xbottleneck.datasets.writing import write_images

    out = out.expanduser()
    for name in ("model", "debate"):
        check_target(out / name)
    options.say("Drawing shapes, and training a tiny ResNet on them from scratch.")
    data = write_images(xb.datasets.shapes(2700), out / "images", out / "labels.csv")
    with seeded(0):
        net = create("test_resnet", pretrained=False)
    model = xb.wrap_with_cem(net, data.concepts, input_size=56, preprocessing={"crop_pct": 1.0})
    xb.fit(
        model,
        data,
        finetune=True,
        epochs=9,
        learning_rate=0.01,
        backbone_learning_rate=0.005,
        cache=False,
    )
    evaluation = xb.evaluate(model, data, cache=False)

    image = data.inputs[int(data.rows("test")[0])]
    assert isinstance(image, Image.Image)
    explanation = model.explain(image)
    other = next(c for c in model.concepts["colour"].choices if c != explanation["colour"].value)
    corrected = model.explain(image, intervene={"colour": other}, maps=False)

    options.say("Fitting a debate on that model.")
    debater = xb.wrap_with_debate(model, contrastive_epochs=2)
    xb.fit(debater, data, cache=False)
    debate = debater.explain(image)

    names = ("model", "debate", "image.png", "debate.png", "explanation.png")
    files = {name: out / name for name in names}
    xb.save(model, files["model"])
    xb.save(debater, files["debate"])
    image.save(files["image.png"])
    debate.plot(files["debate.png"])
    explanation.plot(files["explanation.png"])

    options.say("Writing the report.")
    baselines, title = ["gradcam", "deeplift"], "Why the model names these shapes"
    page = xb.report(
        debater, data, out / "report.html", baselines=baselines, title=title, cache=False
    )

    text = (
        f"{evaluation}\n\nThe first test image, explained.\n\n{explanation}\n\n"
        f'The same image, with colour corrected to "{other}".\n\n{corrected}\n\n'
        f"The same image, debated.\n\n{debate}\n\n"
        f"The models are in {files['model']} and {files['debate']}, and the image is "
        f"{files['image.png']}\n"
        f"The data is in {out / 'images'} and {out / 'labels.csv'}\n"
        f"The pictures are {files['explanation.png']} and {files['debate.png']}\n"
        f"Open the report in a browser: {page.resolve()}"
    )
    record = {
        "evaluation": evaluation.to_dict(),
        "explanation": explanation.to_dict(),
        "corrected": corrected.to_dict(),
        "debate": debate.to_dict(),
        "report": str(page),
        "files": list(map(str, files.values())),
    }
    options.emit(text, record, as_json)
