"""The command ``demo``."""

import dataclasses
from pathlib import Path
from typing import Annotated, Any

from PIL import Image

import xbottleneck as xb
from xbottleneck.base.changes import together
from xbottleneck.cli import options
from xbottleneck.cli.options import MAIN, OUT

# The class whose training images mostly carry the stamp.
_STAMPED = 0


def demo(
    out: Annotated[Path, MAIN("The folder to write to.", *OUT)] = Path("xbottleneck-demo"),
    device: options.Device = "auto",
    overwrite: options.Overwrite = False,
    as_json: options.Json = False,
) -> None:
    """Try every method on generated images. A small model is audited, repaired and explained."""
    from xbottleneck.api.storage import check_target
    from xbottleneck.auditing.display import headline
    from xbottleneck.data.inputs import as_batch
    from xbottleneck.data.pictures import encode_picture
    from xbottleneck.datasets.generated import shapes, stamped_shapes, write_images
    from xbottleneck.display.canvas import picture_output
    from xbottleneck.reporting.rendering import page_output

    out, how = out.expanduser(), dict[str, Any](cache=False, device=device)
    saved = ("model", "audit", "repaired", "debate")
    files = {
        name: out / name
        for name in (*saved, "image.png", "findings.png", "debate.png", "explanation.png")
    }
    for name, kind in zip(saved, ("concepts", *saved[1:]), strict=True):
        check_target(files[name], kind, overwrite)
    pictures = {n: picture_output(path, overwrite) for n, path in files.items() if n not in saved}
    pages = {name: out / f"{name}.html" for name in ("report", "repaired", "concepts")}
    for page in pages.values():
        page_output(page, "report", overwrite)
    options.say("Training a tiny ResNet on shapes. Most pictures of one class carry a stamp.")
    data = write_images(stamped_shapes(), out / "images", out / "labels.csv", overwrite)
    net = _trained(data, how)

    options.say("Auditing it on its training images, and removing its shortcuts.")
    audit = xb.audit(net, data, split="train", subject=None, names=False, **how)
    if not audit.shortcuts:
        raise xb.TrainingError("The demo's model learned no shortcut, so there is none to remove.")
    repaired = audit.remove(audit.shortcuts, data, device=device)
    fresh = shapes(900, seed=1)
    stamped_class = {"test": (fresh.labels == _STAMPED).nonzero()[:, 0]}
    unstamped = dataclasses.replace(fresh, splits=stamped_class)
    before, after = (
        xb.evaluate(one, unstamped, "accuracy", **how)["accuracy"]
        for one in (audit.network, repaired)
    )

    options.say("Fitting a debate, and a concept model that mimics it.")
    debater = xb.wrap_with_debate(audit, subject=False)
    model = xb.wrap_with_cem(net, data.concepts, mimic=True)
    xb.fit(debater, data, **how)
    xb.fit(model, data, **how)
    mistakes = xb.evaluate(debater, data, "accuracy", **how).mistakes
    rows = data.rows("test")[mistakes or [0]].tolist()
    # Prefer an image on which the stamp fools both models, so that an intervention fixes it.
    images = [data.inputs[row] for row in rows]
    is_fooled = [
        one(as_batch(images, one.backbone)).argmax(1) == _STAMPED for one in (debater, model)
    ]
    row = rows[int((is_fooled[0] * (1 + is_fooled[1])).argmax())]
    image, truth = data.inputs[row], data.classes[data.labels[row]]
    debate, explanation = debater.explain(image, rival=truth), model.explain(image)
    given = dict(zip(("colour", "shape"), truth.split(), strict=True))
    corrected, evaluation = model.explain(image, given, maps=False), xb.evaluate(model, data, **how)

    options.say("Writing the pages.")
    made: list[Any] = [model, audit, repaired, debater]
    with together():
        for name, one in zip(saved, made, strict=True):
            xb.save(one, files[name], overwrite=overwrite)
        assert isinstance(image, Image.Image)
        pictures["image.png"].write(lambda: encode_picture(image, None))
        for name, drawn in (("findings", audit), ("debate", debate), ("explanation", explanation)):
            drawn.plot(files[f"{name}.png"], overwrite=overwrite)
        shown = {"images": 24, "overwrite": overwrite, **how}
        xb.report(audit, data, pages["report"], debate=debater, title="The demo's model", **shown)
        shown["baselines"] = []
        xb.report(repaired, data, pages["repaired"], title="The repaired model", **shown)
        xb.report(model, data, pages["concepts"], title="The concept model", **shown)

    text = (
        f"1. The audit\n\n{headline(audit)}\n\n"
        f"2. The repair\n\n{repaired.verdict.capitalize()}. {repaired.reason} On "
        f"{len(unstamped.rows('test'))} new {fresh.classes[_STAMPED]}s with no stamp, accuracy "
        f"went from {before:.0%} before the repair to {after:.0%} after it.\n\n"
        f"3. A debate about a {truth} that the model misclassified\n\n"
        f"{debate.reason}\n\n"
        f"4. The same image in concepts\n\nThe concept model predicts {explanation.class_name}. "
        f"With its colour and shape corrected, it predicts {corrected.class_name}.\n\n"
        f"Open these in a browser. The models, pictures and data are beside them.\n"
    ) + "\n".join(f"  {page.resolve()}" for page in pages.values())
    results = {"audit": audit, "repaired": repaired, "debate": debate, "evaluation": evaluation}
    results |= {"explanation": explanation, "corrected": corrected}
    record = {name: result.to_dict() for name, result in results.items()}
    record["unstamped"] = {"before": before, "after": after}
    written = {"report": str(pages["report"]), "files": list(map(str, files.values()))}
    options.emit(text, as_json, record | written)


def _trained(data: "xb.Data", how: dict[str, Any]) -> Any:
    """A plain timm classifier, as a user would bring."""
    from xbottleneck.base.seeding import seeded
    from xbottleneck.models.building import create

    with seeded(0):
        net = create(
            "test_resnet", pretrained=False, num_classes=len(data.classes), output_stride=8
        )
    wrapped = xb.wrap_classifier(net, input_size=48, preprocessing={"crop_pct": 1.0})
    rates: dict[str, Any] = {"learning_rate": 0.01, "backbone_learning_rate": 0.005}
    xb.fit(wrapped, data, finetune=True, epochs=14, **rates, **how)
    net = wrapped.backbone.net
    net.fc = wrapped.head.predictor
    return xb.declare(net, classes=data.classes, preprocessing=vars(wrapped.backbone.preprocessing))
