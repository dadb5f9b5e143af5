"""Every public call's CPU time over its floor, on a small input and on one ten times as large.

    OMP_NUM_THREADS=1 python benchmarks/all_calls.py WATERBIRDS --out FOLDER --before CHECKOUT

A floor is the time to read each image once and to make the passes that the method must make.
``--before`` is an older checkout, which is also measured on the large input. It needs Linux.
"""

import argparse
import dataclasses
import json
import os
import re
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pandas as pd
import shortcut_models as models
import timm
import torch
from audit_speed import photos

import xbottleneck as xb
from xbottleneck.features.patches import PatchEncoder

_SMALL, _LARGE = 40, 400
# Calls that explain one image at a time get one in this many.
_EXPLAINED = 20
# A training step counts as three passes. The others are set by each method's defaults.
_STEP, _DEBATE, _DELETION, _REPAIR = 3, 37, 9, 2048


def seconds(work: Callable[[], Any]) -> tuple[float, Any]:
    started = time.process_time()
    result = work()
    return time.process_time() - started, result


class Study:
    """The calls for one model and one folder. ``rows`` gets each call's time, floor and memory."""

    def __init__(self, model: str, folder: Path, scratch: Path) -> None:
        self.model, self.folder, self.scratch, self.rows = model, folder, scratch, {}
        data = xb.load_images(folder)
        values = torch.stack([data.labels, 1 - data.labels], 1).float()
        self.data = dataclasses.replace(
            data, concept_values=values, concepts=xb.Concepts(["a", "b"])
        )
        self.count, self.files = len(data), [str(one) for one in data.paths]
        self.few = self.files[::_EXPLAINED]
        x, net, dino = models.batch(data)[:32], self.net().eval(), PatchEncoder(182)
        with torch.no_grad():
            self.forward = min(seconds(lambda: net(x))[0] for _ in range(2)) / len(x)
        self.dino = seconds(lambda: dino(x[:8]))[0] / 8
        self.read = seconds(lambda: models.batch(data))[0] / self.count

    def net(self) -> torch.nn.Module:
        name, arguments, _ = models.MODELS[self.model]
        net = timm.create_model(name, pretrained=True, num_classes=2, **arguments)
        net.load_state_dict(torch.load(self.folder.parent / f"{self.model}.pt"))
        return net

    def timed(
        self, title: str, work: Callable[[], Any], read: int, passes: Any, dino: int = 0
    ) -> Any:
        """``passes`` may be a function of the result."""
        Path("/proc/self/clear_refs").write_text("5")
        os.environ["XBOTTLENECK_CACHE"] = tempfile.mkdtemp(dir=self.scratch)
        spent, result = seconds(work)
        passes = passes(result) if callable(passes) else passes
        floor = read * self.read + passes * self.forward + dino * self.dino
        peak = int(re.findall(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())[0])
        self.rows[title] = spent, floor, peak / 1000
        return result

    def concepts(self) -> None:
        data, count, few, quiet = self.data, self.count, len(self.few), {"progress": False}
        view = {"input_size": models.SIDE, "preprocessing": vars(models.VIEW)}
        model, tuned = (xb.wrap_with_cem(self.net(), data.concepts, **view) for _ in range(2))
        train, val = (len(data.rows(name)) for name in ("train", "val"))
        used, steps = train + val, _STEP * train + val
        self.timed("load_images", lambda: xb.load_images(self.folder), count, 0)
        self.timed("fit, frozen", lambda: xb.fit(model, data, **quiet), used, used)
        tuning = {"finetune": True, "epochs": 1, **quiet}
        self.timed("fit, fine-tuned", lambda: xb.fit(tuned, data, **tuning), used, steps)
        self.timed("evaluate", lambda: xb.evaluate(model, data, split="all", **quiet), count, count)
        self.timed("predict", lambda: model.predict(self.files), count, count)
        self.timed("explain", lambda: [model.explain(one) for one in self.few], few, few)
        page, shown = self.scratch / "page.html", {"images": few, "split": "all", **quiet}
        self.timed("report", lambda: xb.report(model, data, page, **shown), count, count + few)
        saved = xb.save(model, self.scratch / "model")
        self.timed("load", lambda: xb.load(saved), 0, 0)

    def classifiers(self) -> None:
        data, count, few, quiet = self.data, self.count, len(self.few), {"progress": False}
        net = models.declared(self.net().eval(), data)
        self.timed("attribute", lambda: xb.attribute(net, self.files, "gradcam"), count, count)
        chosen = {"explainers": ["gradcam"], "metrics": ["deletion"], "split": "all", **quiet}
        passes = few * (1 + _DELETION)
        self.timed("compare", lambda: xb.compare(net, data, images=few, **chosen), few, passes)
        debater, known = xb.wrap_with_debate(net), len(data.rows("train")) + len(data.rows("val"))
        self.timed("debate: fit", lambda: xb.fit(debater, data, **quiet), known, known, known)
        games = few, _DEBATE * few, few
        self.timed("debate: predict", lambda: debater.predict(self.few), *games)
        self.timed("debate: explain", lambda: [debater.explain(one) for one in self.few], *games)

        def swaps(audit: xb.Audit) -> int:
            return count + 2 * sum(one.images for one in audit.findings)

        audit = self.timed(
            "audit", lambda: xb.audit(net, data, names=False, **quiet), count, swaps, count
        )
        what = audit.shortcuts or [one for one in audit.findings if one.cue == "background"]
        passes = count + min(_REPAIR, 16 * count)
        self.timed("remove", lambda: audit.remove(what, **quiet), count, passes)


def measured(model: str, folder: Path, checkout: Path) -> pd.DataFrame:
    line = [sys.executable, __file__, folder, "--out", folder.parent, "--only", model]
    text = subprocess.check_output(line, env=os.environ | {"PYTHONPATH": str(checkout)})
    return pd.DataFrame(json.loads(text), ["seconds", "floor", "MB"]).T


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("waterbirds", type=Path)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--before", type=Path)
    parser.add_argument("--models", nargs="+", default=["resnet", "vit-ti"])
    parser.add_argument("--only", help=argparse.SUPPRESS)
    args = parser.parse_args()
    warnings.simplefilter("ignore", xb.XBottleneckWarning)
    if args.only:
        with tempfile.TemporaryDirectory() as scratch:
            study = Study(args.only, args.waterbirds, Path(scratch))
            study.concepts()
            study.classifiers()
        print(json.dumps(study.rows))
        return
    folders = [photos(args.waterbirds, args.out, count) for count in (_SMALL, _LARGE)]
    for model in args.models:
        models.fine_tuned(model, xb.load_images(folders[1]), 0, args.out / f"{model}.pt", 480)
        small, large = (measured(model, one, Path(xb.__file__).parents[1]) for one in folders)
        table = {"small": small.seconds / small.floor, "large": large.seconds / large.floor}
        if args.before:
            before = measured(model, folders[1], args.before)
            table |= {"large, before": before.seconds / before.floor, "before, s": before.seconds}
        table |= {"large, s": large.seconds, "time grows": large.seconds / small.seconds}
        table["memory grows"] = large.MB / small.MB
        print(f"{model}\n{pd.DataFrame(table).round(2).to_string()}", flush=True)


if __name__ == "__main__":
    main()
