"""Whether the check of the set-up finds how a model was fine-tuned, and what that costs.

    python benchmarks/setups.py WORK --films FOLDER --wbcatt FOLDER --cub FOLDER [--commands]

Each model is trained in a plain PyTorch loop, and kept in WORK. The check is given its
architecture, checkpoint and held-out images. With --commands, `xbottleneck audit` itself is run on
the models of the chest films that were squashed to 128 px, with and without --transform.
"""

import argparse
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import torch
from torch.utils.data import DataLoader
from user_models import RESNET, VIT, Recipe, lay_out, trained

import xbottleneck as xb
from xbottleneck.api.running import checked_model
from xbottleneck.cli.classifiers import ModelOptions, classifier
from xbottleneck.data.inputs import as_batch

FILMS = [Recipe("films", name, 128, "squash", "0.5") for name in (RESNET, "torchvision")]
RECIPES = [
    *FILMS,
    Recipe("covid", RESNET, 128, "squash", "0.5", hasty=True),
    Recipe("covid", "torchvision", 128, "squash", "0.5", hasty=True),
    Recipe("films", RESNET, 160, "crop", "ImageNet", "shuffled"),
    Recipe("films", RESNET, 96, "fit", "none"),
    Recipe("cells", RESNET, 64, "squash", "ImageNet"),
    Recipe("cells", "torchvision", 128, "crop", "none", "shuffled"),
    Recipe("cells", RESNET, 224, "timm", "ImageNet"),
    Recipe("cells", "efficientnet_b0.ra_in1k", 128, "squash", "0.5"),
    Recipe("birds", RESNET, 224, "squash", "ImageNet"),
    Recipe("birds", RESNET, 192, "fit", "0.5", "shuffled"),
    Recipe("birds", "torchvision", 128, "crop", "ImageNet", augment=0.5),
    Recipe("birds", RESNET, 160, "squash", "0.5", frozen=True),
    Recipe("cells", VIT, 128, "squash", "none", "shuffled"),
    Recipe("birds", VIT, 224, "squash", "ImageNet"),
    Recipe("cells", RESNET, 112, "squash", "odd"),  # these statistics are no candidate
    Recipe("birds", RESNET, 176, "crop", "none"),
]
TRANSFORM = """from torchvision import transforms as T
transform = T.Compose([T.Resize((128, 128)), T.ToTensor(), T.Normalize([0.5] * 3, [0.5] * 3)])
"""


def model_name(recipe: Recipe) -> str:
    return "torchvision:resnet18" if recipe.architecture == "torchvision" else recipe.architecture


def beside_own(model: torch.nn.Module, recipe: Recipe, work: Path) -> tuple[float, float]:
    """The share of held-out images given the user's own class, and the largest gap in a logit."""
    folder, theirs = work / recipe.data, trained(recipe, work)[1]
    files = [path for path, _ in recipe.dataset(folder, "held-out").samples]
    with torch.no_grad():
        parts = (files[start : start + 32] for start in range(0, len(files), 32))
        ours = torch.cat([model(as_batch(part, model.backbone)) for part in parts])
    names = recipe.classes(folder)
    pairs = zip(ours.argmax(1), theirs.argmax(1), strict=True)
    agreement = sum(model.classes[a] == names[b] for a, b in pairs) / len(files)
    return agreement, float((ours - theirs).abs().max())


def seconds_for_one_pass(recipe: Recipe, work: Path) -> float:
    """Of the user's own loop over the held-out images."""
    images = recipe.dataset(work / recipe.data, "held-out")
    net, start = recipe.build(len(images.classes), pretrained=False).eval(), time.perf_counter()
    with torch.no_grad():
        for x, _ in DataLoader(images, 32):
            net(x)
    return time.perf_counter() - start


def check(recipe: Recipe, work: Path) -> str:
    net = classifier(model_name(recipe), ModelOptions(trained(recipe, work)[0]))
    data = xb.load_images(work / recipe.data / "held-out", progress=False)
    own, start = seconds_for_one_pass(recipe, work), time.perf_counter()
    try:
        model, said = checked_model(net, data, "cpu", False)[0], ""
    except xb.SetupError as error:
        model, said = None, str(error)
    seconds, outcome, agreement = time.perf_counter() - start, "refused", ""
    if model is not None:
        share, said = beside_own(model, recipe, work)[0], str(model.setup)
        is_stated = "not certain" in said
        outcome = "matched" if share >= 0.99 else "doubt stated" if is_stated else "silently wrong"
        agreement = f"{share:.1%}"
    print(f"| {recipe.name} | {outcome} | {agreement} | {seconds:.0f} s | {seconds / own:.0f} |")
    print(said, file=sys.stderr, flush=True)
    return outcome


def run_commands(recipe: Recipe, work: Path) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        (Path(scratch) / "steps.py").write_text(TRANSFORM)
        command = [sys.executable, "-m", "xbottleneck", "audit", model_name(recipe)]
        command += [work / recipe.data / "held-out", "--checkpoint", trained(recipe, work)[0]]
        for more in ([], ["--transform", "steps.py:transform"]):
            subprocess.run([*command, *more], cwd=scratch, check=True, stdout=sys.stderr)
            audit = xb.load(Path(scratch) / "audit" / "audit")
            agreement, gap = beside_own(audit, recipe, work)
            theirs = trained(recipe, work)[1].argmax(1)
            recorded = float((audit.record.decisions == theirs).float().mean())
            print(f"| {recipe.name} | {more} | {min(agreement, recorded):.1%} | {gap:.1e} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("work", type=Path)
    for name in ("films", "wbcatt", "cub"):
        parser.add_argument(f"--{name}", type=Path, metavar="FOLDER", required=True)
    parser.add_argument("--commands", action="store_true")
    parser.add_argument("--only", type=int, nargs="+", help="positions in the list of models")
    args = parser.parse_args()

    work = args.work.absolute()
    lay_out(work, args.films, args.wbcatt, args.cub)
    recipes = (
        [RECIPES[at] for at in args.only] if args.only else FILMS if args.commands else RECIPES
    )
    if args.commands:
        for recipe in recipes:
            run_commands(recipe, work)
    else:
        print(dict(Counter(check(recipe, work) for recipe in recipes)))


if __name__ == "__main__":
    main()
