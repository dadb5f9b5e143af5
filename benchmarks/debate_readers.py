"""Pictures for a study of readers, who say which of a model's decisions to accept.

    python benchmarks/debate_readers.py --out FOLDER --waterbirds FOLDER --cub200 FOLDER ...

Run `debate_quality.py` with the same --out first. Each of the three folders under "readers" shows
the same 40 decisions of ResNet-18, of which half are wrong. "key.json" lists the wrong ones.
"""

import argparse
import json
from pathlib import Path

import debate_models
import debate_quality
import torch
from matplotlib.figure import Figure

import xbottleneck as xb
from xbottleneck.base.seeding import sample
from xbottleneck.display.canvas import overlay
from xbottleneck.saliency.results import visible

OF_EACH = 10


def draw(debate: xb.Debate, heat: torch.Tensor | None, path: Path) -> None:
    figure = Figure((9, 5), layout="constrained")
    figure.suptitle(f"The model predicts {debate.class_name}, at {debate.probability:.1%}.")
    shown = {"The image": debate.image}
    if heat is not None:
        shown["Grad-CAM: yellow counts most"] = overlay(debate.image, visible(heat.numpy()))
    for axes, title in zip(figure.subplots(1, len(shown), squeeze=False)[0], shown, strict=True):
        axes.imshow(shown[title])
        axes.set(title=title, xticks=[], yticks=[])
    figure.savefig(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    for name in ("out", "waterbirds", "cub200", "cub"):
        parser.add_argument(f"--{name}", type=Path, required=True)
    args, cases = parser.parse_args(), []
    for name in ("waterbirds", "cub"):
        data = debate_models.data_set(name, vars(args))
        debater = xb.load(args.out / f"{name}-resnet-regions")
        x = debate_quality.inputs(data, rows := sample(data.rows("test"), 80, 1))
        is_wrong = debater(x).argmax(1) != data.labels[rows]
        for wrong in (False, True):
            cases += [(debater, one, wrong) for one in x[is_wrong == wrong][:OF_EACH]]
    folders = [args.out / "readers" / name for name in ("probability", "gradcam", "debate")]
    for folder in folders:
        folder.mkdir(parents=True, exist_ok=True)
    order = sample(torch.arange(len(cases)), None, 0).tolist()
    for number, (debater, x, _) in enumerate((cases[at] for at in order), 1):
        debate, file = debater.explain(x), f"{number:02}.png"
        draw(debate, None, folders[0] / file)
        draw(debate, xb.attribute(debater, x, "gradcam").maps[0], folders[1] / file)
        debate.plot(folders[2] / file, overwrite=True)
    wrong = [number for number, at in enumerate(order, 1) if cases[at][2]]
    (args.out / "key.json").write_text(json.dumps(wrong))


if __name__ == "__main__":
    main()
