"""`check_data` beside cleanlab: on copies of chest films, and on sets with and without shortcuts.

    python benchmarks/data_checks.py --chest FOLDER --waterbirds FOLDER ... --out FOLDER

cleanlab's Datalab asks which properties predict the label, and its CleanVision finds the copies.
"""

import argparse
import contextlib
import io
import shutil
import time
import warnings
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import datasets
import numpy as np
import shortcut_models as models
from cleanlab import Datalab
from cleanvision import Imagelab
from PIL import Image

import xbottleneck as xb

_COPIES = 200


def timed(call: Callable[[], Any]) -> tuple[Any, float]:
    started = time.perf_counter()
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        return call(), time.perf_counter() - started


def both(folder: Path) -> tuple[xb.DataCheck, list[list[Path]], list[str], str]:
    """Our check; cleanlab's sets of copies, and its properties that follow the label; the times."""
    ours, seconds = timed(lambda: xb.check_data(folder, progress=False))
    files = sorted(folder.glob("*/*"))

    def peer() -> Any:
        table = {"image": list(map(str, files)), "label": [file.parent.name for file in files]}
        images = datasets.Dataset.from_dict(table).cast_column("image", datasets.Image())
        lab = Datalab(images, label_name="label", image_key="image")
        lab.find_issues()
        vision = Imagelab(filepaths=table["image"])
        vision.find_issues({"near_duplicates": {}, "exact_duplicates": {}})
        return lab, vision

    (lab, vision), theirs = timed(peer)
    sets = [one for kind in ("near", "exact") for one in vision.info[f"{kind}_duplicates"]["sets"]]
    info = lab.info.get("spurious_correlations", {})
    scores = info.get("correlations_df")
    flagged = [] if scores is None else list(scores.property[scores.score < info["threshold"]])
    times = f"{seconds:.1f} s; cleanlab takes {theirs / seconds:.1f} times as long"
    return ours, [list(map(Path, one)) for one in sets], flagged, times


def copies(chest: Path, folder: Path, seed: int) -> None:
    """A copy has 30% to 100% of the size, and is mostly a JPEG of quality 50 to 95."""
    shutil.copytree(chest, folder, dirs_exist_ok=True)
    random, films, origins = (
        np.random.default_rng(seed),
        [folder / f.relative_to(chest) for f in sorted(chest.glob("*/*"))],
        {},
    )
    for number, at in enumerate(random.permutation(len(films))[:_COPIES]):
        image, scale = Image.open(films[at]).convert("RGB"), random.choice([0.3, 0.5, 0.75, 1])
        size = [round(scale * side) for side in image.size]
        copy = films[at].with_name(f"copy-{number}.{'jpg' if number % 4 else 'png'}")
        image.resize(size, int(random.integers(1, 4))).save(
            copy, quality=int(random.integers(50, 96))
        )
        origins[copy] = films[at]
    ours, theirs, _, times = both(folder)

    def show(name: str, groups: Iterable[list[Any]]) -> None:
        found = sum(any(c in own and o in own for own in groups) for c, o in origins.items())
        others = [own for own in groups if len({origins.get(file, file) for file in own}) > 1]
        print(
            f"  {name}: {found} of {len(origins)} copies; {sum(map(len, others))} in other groups"
        )
        for own in others[:10]:
            print(f"    {[file.name for file in own]}")

    print(f"{len(films) + len(origins):,} chest films: {times}")
    show("ours", ours.duplicates)
    show("cleanlab", theirs)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    for name in (*models.FOLDERS, "out"):
        parser.add_argument(f"--{name}", type=Path, required=True)
    parser.add_argument("--seed", type=int, default=1)
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    sets = models.Sets({name: getattr(args, name) for name in models.FOLDERS}, args.seed)
    copies(args.chest, args.out / "copies", args.seed)
    makers = {name: getattr(models.Sets, name) for name in models.REAL} | models.CLEAN
    for name, make in makers.items():
        data = make(sets)
        for row, label in enumerate(data.labels.tolist()):
            (folder := args.out / name / data.classes[label]).mkdir(parents=True, exist_ok=True)
            if data.paths:
                shutil.copy(data.paths[row], folder / f"{row}{data.paths[row].suffix}")
            else:
                data.inputs[row].save(folder / f"{row}.png")
        ours, theirs, flagged, times = both(args.out / name)
        found = ", ".join(f"{one.name} {one.accuracy:.2f}" for one in ours.confounds)
        print(f"{name}: {times}\n  ours: {found}; {len(ours.duplicates)} groups of copies")
        print(f"  cleanlab: {', '.join(flagged)}; {len(theirs)} groups of copies", flush=True)


if __name__ == "__main__":
    main()
