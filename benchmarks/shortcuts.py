"""Whether an audit finds real and planted shortcuts, and leaves clean models alone.

    python benchmarks/shortcuts.py real planted clean groups gate --out FOLDER --chest FOLDER ...

Seed 0 served to choose the audit's rule. Give only the folders that the chosen parts need.
"""

import argparse
import dataclasses
import os
import time
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import pandas as pd
import planted_marks
import shortcut_models as models
import torch
from torch import nn

import xbottleneck as xb
from xbottleneck.base.seeding import in_turns
from xbottleneck.features import patches

# A model leans on a mark that turns this share of the other class's held-out images.
_LEANS = 0.15


class Run:
    def __init__(self, args: argparse.Namespace) -> None:
        self.args = args
        self.sets = models.Sets({name: getattr(args, name) for name in models.FOLDERS}, args.seed)

    def chosen(self, names: Any) -> Iterator[str]:
        return (name for name in names if not self.args.only or name in self.args.only)

    def title(self, name: str) -> str:
        return f"{name}-{self.args.model}-{self.args.seed}"

    def trained(self, name: str, data: xb.Data) -> nn.Module:
        file = self.args.out / f"{self.title(name)}.pt"
        return models.fine_tuned(self.args.model, data, self.args.seed, file)

    def audit(self, name: str, net: nn.Module, data: xb.Data, **more: Any) -> xb.Audit:
        started, quick = time.process_time(), {"names": False, "effects": False, "progress": False}
        audit = xb.audit(models.declared(net, data), data, seed=self.args.seed, **quick, **more)
        seconds = time.process_time() - started
        (self.args.out / f"{self.title(name)}.txt").write_text(str(audit), "utf-8")
        if audit.shortcuts or audit.questions:
            audit.plot(self.args.out / f"{self.title(name)}.png", overwrite=True)
        unclear = sum(one.verdict == "unclear" and not one.allowed for one in audit.findings)
        print(
            f"{self.title(name)}: {audit.verdict}; {len(audit.shortcuts)} shortcuts, "
            f"{len(audit.questions)} questions, {unclear} unclear; accuracy {audit.accuracy:.2f}; "
            f"{seconds:.0f} s of CPU"
        )
        tests = sorted(
            (f for f in audit.findings if not f.allowed), key=lambda f: -f.extra_flips.low
        )
        firsts = {one.cue: one for one in reversed(audit.causes + audit.questions or tests[:1])}
        for one in reversed(firsts.values()):
            print(
                f"    {one.verdict}: {one.cue} of {one.class_name}, {one.flips:.2f} "
                f"({one.control_flips:.2f}), share {one.share or 0:.2f}, {one.images} images",
                flush=True,
            )
        return audit

    def real(self) -> None:
        for name in self.chosen(models.REAL):
            data = getattr(self.sets, name)()
            self.audit(name, net := self.trained(name, data), data)
            self.harder(net, data)

    def harder(self, net: nn.Module, data: xb.Data) -> None:
        """The verdict on 60 images; and offline, as it is and with the background waived."""
        order = torch.randperm(len(data), generator=torch.Generator().manual_seed(0))
        few = dataclasses.replace(data, splits={"train": in_turns(order, data.labels[order])[:60]})
        quick = {"names": False, "effects": False, "progress": False, "seed": self.args.seed}
        for title, own in {"on 60 images": few, "offline": data, "offline on 60": few}.items():
            absent = {patches.MODEL: "no such model"} if "offline" in title else {}
            with mock.patch.dict(os.environ, absent):
                audit = xb.audit(models.declared(net, data), own, split="train", **quick)
            others = [one for one in audit.doubts if "where the subject is" not in one]
            waived = "pass" if audit.verdict == "cannot tell" and not others else audit.verdict
            print(f"    {title}: {audit.verdict}; with the background waived: {waived}", flush=True)

    def gate(self) -> None:
        """Models whose cue was dealt out at random, each on 600 images that it has not seen."""
        for name in self.chosen(models.DEALT):
            model, make = models.DEALT[name]
            self.args.model, (train, unseen) = model, make(self.sets)
            audit = self.audit(name, net := self.trained(name, train), unseen)
            for doubt in audit.doubts:
                print(f"    {doubt}")
            if audit.results.subject is None:  # MNIST's digits lie in the middle 20 of 28 pixels
                self.audit(f"{name}-boxes", net, unseen, subject=[[32, 32, 192, 192]] * len(unseen))
            self.harder(net, unseen)

    def clean(self) -> None:
        for name in self.chosen(models.CLEAN):
            data = models.CLEAN[name](self.sets)
            self.audit(name, self.trained(name, data), data)

    def planted(self) -> None:
        """The ignored mark is on half of each class in training, and on one class in the audit."""
        photos = self.sets.photos()
        others = [row for row in photos.test.tolist() if photos.labels[row]]
        for name in self.chosen([*planted_marks.MARKS, "ignored"]):
            mark = "sticker" if name == "ignored" else name
            data = photos.data(photos.planting({mark: 0}))
            on_both = [(row, mark if row % 2 else None) for row in photos.train.tolist()]
            net = self.trained(name, photos.data(on_both) if name == "ignored" else data)
            marked, bare = (
                np.mean(models.decisions(net, [photos.marked(row, one)[0] for row in others]) == 0)
                for one in (mark, None)
            )
            self.audit(name, net, data)
            leans = "leans on" if marked - bare >= _LEANS else "ignores"
            print(f"    It {leans} the mark: {marked:.2f} with it, {bare:.2f} without", flush=True)

    def groups(self) -> None:
        """On Waterbirds' test split. The audit gets a sample of it, and no column of places."""
        train, root = self.sets.waterbirds(), self.args.waterbirds
        net, test = self.trained("waterbirds", train), self.sets.waterbirds_in("split == 2", 9999)
        table = pd.read_csv(root / "metadata.csv")
        places = dict(zip((root / file for file in table.img_filename), table.place, strict=True))
        data = models.from_files(test)
        by = {"place": [places[path] for path in data.paths or ()]}
        quick = {"names": False, "effects": False, "progress": False, "seed": self.args.seed}
        for more in ({"cues": [], "by": by}, {"cues": ["background"]}):
            print(xb.audit(models.declared(net, data), data, **quick, **more).groups, flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("parts", nargs="+", choices=("real", "planted", "clean", "groups", "gate"))
    for folder in (*models.FOLDERS, "out"):
        parser.add_argument(f"--{folder}", type=Path, required=folder == "out")
    parser.add_argument("--model", choices=models.MODELS, default="resnet")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--only", nargs="+", help="Some of the sets, or of the marks.")
    args = parser.parse_args()
    warnings.simplefilter("ignore", xb.XBottleneckWarning)
    print(f"torch {torch.__version__}, {torch.get_num_threads()} threads")
    for part in args.parts:
        getattr(Run(args), part)()


if __name__ == "__main__":
    main()
