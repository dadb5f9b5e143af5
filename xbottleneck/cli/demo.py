"""The command ``demo``."""

import dataclasses
import functools
import textwrap
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, cast

import typer
from PIL import Image

import xbottleneck as xb
from xbottleneck.base.changes import together
from xbottleneck.cli import options
from xbottleneck.cli.options import MAIN, OUT

if TYPE_CHECKING:
    from torch import Tensor

# The class whose training images mostly carry the stamp.
_STAMPED = 0
_EXPLAINERS = ["gradcam", "occlusion", "debate", "plugin", "random"]


def demo(
    context: typer.Context,
    out: Annotated[Path, MAIN("The folder to write to.", *OUT)] = Path("xbottleneck-demo"),
    device: options.Device = "auto",
    overwrite: options.Overwrite = False,
    as_json: options.Json = False,
) -> None:
    """Try every feature on generated images."""
    import torch

    from xbottleneck.api.storage import check_target
    from xbottleneck.auditing.display import headline
    from xbottleneck.data.inputs import as_batch
    from xbottleneck.data.pictures import encode_picture
    from xbottleneck.datasets.generated import shapes, stamped_shapes, write_images
    from xbottleneck.display.canvas import picture_output
    from xbottleneck.reporting.rendering import page_output

    # The model is too small to gain from threads, and their number would change what it learns.
    context.call_on_close(functools.partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(1)
    out, how = out.expanduser(), dict[str, Any](cache=False, device=device)
    saved = ("model", "audit", "repaired", "debate")
    drawings = ("comparison", "findings", "debate", "explanation")
    files = {name: out / name for name in (*saved, "image.png", *(f"{n}.png" for n in drawings))}
    for name, kind in zip(saved, ("concepts", *saved[1:]), strict=True):
        check_target(files[name], kind, overwrite)
    pictures = {n: picture_output(path, overwrite) for n, path in files.items() if n not in saved}
    pages = {name: out / f"{name}.html" for name in ("concepts", "report", "repaired")}
    for page in pages.values():
        page_output(page, "report", overwrite)
    options.say("Training a tiny ResNet on shapes. Most blue circles have a stamp in a corner.")
    data = write_images(stamped_shapes(), out / "images", out / "labels.csv", overwrite)
    net = _trained(data, how)

    # The audit runs first, so that the debate can say which of its arguments is a shortcut.
    options.say("Measuring the model. This takes a minute or two.")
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

    with xb.register("explainers", "plugin", _steepness):
        comparison = xb.compare(debater, data, _EXPLAINERS, ["deletion"], images=20, device=device)

    options.say("Writing the pages.")
    made: list[Any] = [model, audit, repaired, debater]
    plotted: list[Any] = [comparison, audit, debate, explanation]
    with together():
        for name, one in zip(saved, made, strict=True):
            xb.save(one, files[name], overwrite=overwrite)
        assert isinstance(image, Image.Image)
        pictures["image.png"].write(lambda: encode_picture(image, None))
        for name, drawn in zip(drawings, plotted, strict=True):
            drawn.plot(files[f"{name}.png"], overwrite=overwrite)
        shown = {"images": 24, "overwrite": overwrite, **how}
        xb.report(audit, data, pages["report"], debate=debater, title="The demo's model", **shown)
        shown["baselines"] = []
        xb.report(repaired, data, pages["repaired"], title="The repaired model", **shown)
        xb.report(model, data, pages["concepts"], title="The concept model", **shown)

    reason = explanation.reasons[0].name
    scores = {name: float(comparison.row(name).values["deletion"].mean()) for name in _EXPLAINERS}
    plugin, best_first = scores.pop("plugin"), sorted(scores, key=scores.__getitem__)
    steps = {
        "Concepts": (
            f"For a {truth}, a concept model of the classifier predicts {explanation.class_name}. "
            f"Its main reason is {reason} = {explanation[reason].value}. With the colour and the "
            f"shape corrected, it predicts {corrected.class_name}."
        ),
        "A debate about the same image": debate.reason,
        "A comparison of explainers": (
            "The deletion score is the class's probability as each map's top pixels are removed, "
            f"so lower is better: {', '.join(f'{n} {scores[n]:.2f}' for n in best_first)}."
        ),
        "A plugin": f"A three-line gradient function joined that comparison, and got {plugin:.2f}.",
        "An audit": headline(audit),
        "A repair": (
            f"On {len(unstamped.rows('test'))} new {fresh.classes[_STAMPED]}s with no stamp, "
            f"accuracy went from {before:.0%} to {after:.0%}. The verdict is {repaired.verdict!r}."
        ),
    }
    lines = [f"{at}. {title}. {words}" for at, (title, words) in enumerate(steps.items(), 1)]
    text = "\n".join(textwrap.fill(line, 100, subsequent_indent="   ") for line in lines)
    text += "\n\nOpen these pages in a browser. The pictures, models and data are beside them.\n"
    text += "\n".join(f"  {page.resolve()}" for page in pages.values())
    results = {"audit": audit, "repaired": repaired, "debate": debate, "evaluation": evaluation}
    results |= {"explanation": explanation, "corrected": corrected, "comparison": comparison}
    record = {name: result.to_dict() for name, result in results.items()}
    record["unstamped"] = {"before": before, "after": after}
    written = {"report": str(pages["report"]), "files": list(map(str, files.values()))}
    options.emit(text, as_json, record | written)


def _steepness(request: "xb.Request") -> "Tensor":
    """The size of the class score's gradient at each pixel."""
    x = request.x.requires_grad_()
    request.score(x).gather(1, request.target[:, None]).sum().backward(inputs=[x])
    return cast("Tensor", x.grad).abs().sum(1)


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
