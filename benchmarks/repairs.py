"""Whether `remove` mends real shortcuts, and whether its verdict agrees with a held-out truth.

    python benchmarks/repairs.py frozen tuned chest ham unused --out FOLDER --waterbirds FOLDER ...

The repair sees no group label and no test image, unless a line says so. Its settings were chosen
on Waterbirds' validation split, and on the third of the planted marks that is not scored.
"""

import argparse
import copy
import dataclasses
import itertools
import time
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import shortcut_models as models
import timm
import torch
from PIL import Image, ImageOps
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from torch import Tensor, nn

import xbottleneck as xb
from xbottleneck.data.inputs import ImageArrays, ImageFiles
from xbottleneck.features.runner import Runner
from xbottleneck.models import Backbone

QUICK: dict[str, Any] = {"names": False, "effects": False, "progress": False}
_AUDITED = 300


def data_of(files: Sequence[Path], labels: Any, classes: list[str], **splits: Any) -> xb.Data:
    data = models.labelled(ImageFiles(list(files)), list(labels), classes)
    return dataclasses.replace(data, splits={n: torch.as_tensor(r) for n, r in splits.items()})


def features(net: nn.Module, inputs: Any, rows: Any) -> Tensor:
    runner = Runner(Backbone(net), inputs, 10**6)
    with torch.no_grad():
        return torch.cat(list(runner.each(torch.as_tensor(rows), lambda _, x: runner.quickly(x))))


@torch.no_grad()
def margins(net: nn.Module, x: Tensor) -> np.ndarray:
    return torch.cat([net(part) for part in x.split(32)]).diff()[:, 0].numpy()


def by_group(margin: np.ndarray, labels: np.ndarray, values: np.ndarray) -> pd.Series:
    return pd.Series((margin > 0) == labels).groupby([labels, values]).mean()


def logistic(x: Tensor, y: Any, shares: Any = None, c: float = 0.1) -> nn.Linear:
    mean, spread = x.mean(0), x.std(0).mean()
    shares = None if shares is None else np.asarray(shares) / np.mean(shares)
    fitted = LogisticRegression(C=c, max_iter=500).fit(((x - mean) / spread).numpy(), y, shares)
    head = nn.Linear(x.shape[1], 2).requires_grad_(False)
    head.weight.copy_(torch.tensor(fitted.coef_ * [[-0.5], [0.5]]) / spread)
    head.bias.copy_(torch.tensor(fitted.intercept_ * [-0.5, 0.5]) - head.weight @ mean)
    return head


def anchored(first: nn.Linear, x: Tensor, y: Any, shares: Any, penalty: float) -> nn.Linear:
    """Fitted again, with a penalty on how far it moves."""
    head, shares = copy.deepcopy(first).requires_grad_(), torch.tensor(shares / shares.sum())
    optimizer = torch.optim.LBFGS(head.parameters(), max_iter=100, line_search_fn="strong_wolfe")

    def loss() -> Tensor:
        optimizer.zero_grad()
        each = nn.functional.cross_entropy(head(x), torch.tensor(y), reduction="none")
        total = (each * shares).sum() + penalty * (head.weight - first.weight).square().sum()
        total.backward()
        return total

    optimizer.step(loss)
    return head.requires_grad_(False)


def evened(keys: np.ndarray) -> np.ndarray:
    return 1 / np.bincount(keys)[keys]


class Run:
    def __init__(self, args: argparse.Namespace) -> None:
        self.args, self.out = args, args.out
        self.sets = models.Sets({name: getattr(args, name) for name in models.FOLDERS}, 1)

    def kept(self, name: str, make: Callable[[], Any]) -> Any:
        if not (file := self.out / f"{name}.pt").exists():
            torch.save(make(), file)
        return torch.load(file)

    def audit(self, name: str, net: nn.Module, data: xb.Data) -> xb.Audit:
        if not (folder := self.out / f"{name}-audit").exists():
            xb.save(xb.audit(net, data, split="train", **QUICK), folder)
        audit = xb.load(folder)
        print(f"{name}: shortcuts {sorted({one.key for one in audit.shortcuts})}", flush=True)
        return audit

    def removed(self, name: str, audit: xb.Audit, data: xb.Data, **how: Any) -> xb.Repaired:
        started, what = time.process_time(), how.pop("what", audit.shortcuts)
        repaired = audit.remove(what, data, progress=False, **how)
        (self.out / f"{name}.txt").write_text(str(repaired), "utf-8")
        torch.save(repaired.model.state_dict(), self.out / f"{name}-repaired.pt")
        print(f"  {name}: {time.process_time() - started:.0f} s of CPU; {repaired.verdict}")
        return repaired

    def birds(self) -> tuple[pd.DataFrame, list[Path], list[np.ndarray]]:
        table = pd.read_csv(self.args.waterbirds / "metadata.csv")
        files = [self.args.waterbirds / name for name in table.img_filename]
        return table, files, [np.flatnonzero(table.split == at) for at in range(3)]

    def frozen(self) -> None:
        """All of Waterbirds, with a trained head on ResNet-50."""
        table, files, (train, val, test) = self.birds()
        net = timm.create_model("resnet50.tv_in1k", pretrained=True, num_classes=2).eval()
        y, groups, x = table.y.to_numpy(), (2 * table.y + table.place).to_numpy(), {}
        for name, rows in (("train", train), ("val", val), ("test", test)):
            x[name] = self.kept(f"r50-{name}", lambda r=rows: features(net, ImageFiles(files), r))

        def rates(head: nn.Module, split: str) -> pd.Series:
            rows = val if split == "val" else test
            return by_group(margins(head, x[split]), y[rows], groups[rows])

        def show(name: str, head: nn.Module) -> None:
            own = rates(head, "test")
            print(
                f"  {name}: worst group {own.min():.3f}, of {own.round(3).tolist()}; on the "
                f"validation split {rates(head, 'val').min():.3f}",
                flush=True,
            )

        net.fc = logistic(x["train"], y[train])
        if self.args.peers:
            show("Plain", net.fc)
            for name, head in self.peers(x, y[train], groups[train], y[val], groups[val], rates):
                show(name, head)
        classes = ["landbird", "waterbird"]
        declared = xb.declare(net, classes=classes, check=False)
        audit = self.audit("frozen", declared, self.sets.waterbirds())
        for seed in self.args.seeds:
            data = data_of(files, y, classes, train=train, val=val)
            show(
                f"Seed {seed}",
                self.removed(f"frozen-{seed}", audit, without_rest(data), seed=seed).model.fc,
            )

    def peers(self, x: Any, y: Any, groups: Any, val_y: Any, val_groups: Any, rates: Any) -> Any:
        def best(heads: Any) -> nn.Linear:
            return max(heads, key=lambda head: rates(head, "val").min())

        strengths, train = (0.1, 0.01, 0.001), x["train"]
        yield "Classes balanced", logistic(train, y, evened(y))
        yield "Groups balanced", best(logistic(train, y, evened(groups), c) for c in strengths)
        # AFR: a head from four fifths weighs the last fifth by its own mistakes.
        last = np.random.default_rng(0).permutation(len(y)) < len(y) // 5
        first = logistic(train[~last], y[~last])
        right = first(train[last]).softmax(1)[range(last.sum()), y[last]].numpy()
        weighings = [evened(y[last]) * np.exp(-gamma * right) for gamma in (1, 2, 4, 8, 16)]
        tries = itertools.product(weighings, (0.01, 0.1, 1, 10))
        yield "AFR", best(anchored(first, train[last], y[last], *one) for one in tries)
        # DFR fits on the validation split, and chooses its strength on one half of it.
        half, held = np.arange(len(val_y)) % 2 == 0, x["val"]

        def on_other_half(c: float) -> float:
            head = logistic(held[half], val_y[half], evened(val_groups[half]), c)
            return by_group(margins(head, held[~half]), val_y[~half], val_groups[~half]).min()

        yield "DFR", logistic(held, val_y, evened(val_groups), max(strengths, key=on_other_half))

    def tuned(self) -> None:
        """1,800 of Waterbirds' training images, and every layer of a model."""
        table, files, (train, val, test) = self.birds()
        train, y = np.random.default_rng(1).permutation(train)[:1800], table.y.to_numpy()
        groups, classes = (2 * table.y + table.place).to_numpy(), ["landbird", "waterbird"]
        data = without_rest(data_of(files, y, classes, train=train, val=val))
        own = data_of([files[row] for row in train], y[train], classes, train=range(len(train)))
        title, scored = f"tuned-{self.args.model}", val if self.args.part == "dev" else test
        net = models.fine_tuned(self.args.model, own, 1, self.out / f"{title}.pt", 3 * len(train))
        x = ImageFiles(files).batch(scored.tolist(), models.VIEW)

        def show(name: str, margin: np.ndarray) -> None:
            rates = by_group(margin, y[scored], groups[scored])
            print(
                f"  {name}: worst group {rates.min():.3f}, of {rates.round(3).tolist()}", flush=True
            )

        if self.args.peers:
            known, rest = (
                features(models.declared(net, own), ImageFiles(files), r) for r in (train, scored)
            )
            show("The model", margins(net.get_classifier(), rest))
            for c in (0.1, 0.001, 0.00001):
                head = logistic(known, y[train], evened(groups[train]), c)
                show(f"Groups balanced, C={c:g}", margins(head, rest))
        some = dataclasses.replace(own, splits={"train": torch.arange(2 * _AUDITED)})
        audit = self.audit(title, models.declared(net, own), some)
        for how in self.args.how:
            repaired = self.removed(f"{title}-{how}", audit, data, finetune=how == "all")
            show(f"Repaired ({how})", margins(repaired.model, x))

    def chest(self) -> None:
        """The films that are scored are in no split of the repair's data."""
        root, random = self.args.chest, np.random.default_rng(1)
        covid, normal = (
            random.permutation(sorted((root / n).glob("*"))) for n in ("Covid-19", "No_findings")
        )
        data = models.from_files({"COVID": list(covid[:84]), "normal": list(normal[:200])})
        test = models.from_files({"COVID": list(covid[84:]), "normal": list(normal[200:300])})
        title, y = f"chest-{self.args.model}", test.labels.numpy()
        net = models.fine_tuned(self.args.model, data, 1, self.out / f"{title}.pt")
        audit = self.audit(title, models.declared(net, data), data)
        views: dict[str, Callable[[Image.Image], Image.Image]] = {
            "as they are": lambda film: film,
            "cropped": lambda film: ImageOps.crop(film, round(0.15 * film.width)),
            "padded": lambda film: ImageOps.expand(film, round(0.15 * film.width)),
        }
        films = [test.inputs[row].convert("RGB").resize((256, 256)) for row in range(len(test))]

        def show(name: str, model: nn.Module) -> None:
            for view, change in views.items():
                inputs = ImageArrays(np.stack([change(film) for film in films]))
                margin = margins(model, inputs.batch(range(len(films)), models.VIEW))
                rates = by_group(margin, y, y)
                print(
                    f"  {name}, {view}: balanced accuracy {rates.mean():.3f}, of "
                    f"{rates.round(2).tolist()}; AUC {roc_auc_score(y, margin):.3f}"
                )
            again = xb.audit(
                models.declared(model, test), test, cues="border", subject=None, **QUICK
            )
            print("".join(f"    {one.sentence}\n" for one in again.findings), end="", flush=True)

        show("The model", net)
        for how in self.args.how:
            show(how, self.removed(f"{title}-{how}", audit, data, finetune=how == "all").model)

    def ham(self) -> None:
        """One image of each lesion: a third to learn from, one to judge and one to score."""
        root = self.args.ham
        table = pd.read_csv(root / "HAM10000_metadata.csv").query("dx != 'akiec'")
        table["file"] = [root / "images" / f"{Path(name).stem}.jpg" for name in table.image_id]
        table = table[[file.exists() for file in table.file]].drop_duplicates("lesion_id")
        table["y"] = table.dx.isin(["mel", "bcc"]).astype(int)
        table = table.sample(frac=1, random_state=1).groupby("y").head(900).reset_index()
        y, thirds = table.y.to_numpy(), table.groupby("y").cumcount().to_numpy() % 3
        devices = np.where(table.dataset == "vidir_molemax", "MoleMax", "others")
        train, val, test = (np.flatnonzero(thirds == at) for at in range(3))
        classes, title = ["benign", "malignant"], f"ham-{self.args.model}"
        own = data_of(table.file[train], y[train], classes, train=range(len(train)))
        net = models.fine_tuned(self.args.model, own, 1, self.out / f"{title}.pt", 4 * len(train))
        audit = self.audit(title, models.declared(net, own), own)
        data = without_rest(data_of(table.file, y, classes, train=train, val=val))
        x = ImageFiles(list(table.file)).batch(test.tolist(), models.VIEW)

        def show(name: str, model: nn.Module) -> None:
            margin = margins(model, x)
            for device in np.unique(devices):
                at = devices[test] == device
                rates = by_group(margin[at], y[test][at], y[test][at]).round(3).tolist()
                print(
                    f"  {name}, {device}: {rates} of {np.bincount(y[test][at]).tolist()}; AUC "
                    f"{roc_auc_score(y[test][at], margin[at]):.3f}",
                    flush=True,
                )

        show("The model", net)
        by = {"device": devices[np.concatenate([train, val])]}
        for how in self.args.how:
            for name, more in ((f"{how}-by-device", {"by": by}), (how, {})):
                show(
                    name,
                    self.removed(
                        f"{title}-{name}", audit, data, finetune=how == "all", **more
                    ).model,
                )

    def unused(self) -> None:
        """Every cue of a model of blood cells, in which an audit finds no shortcut."""
        data, title = self.sets.cells("neutrophil", "eosinophil"), f"unused-{self.args.model}"
        net = models.fine_tuned(self.args.model, data, 1, self.out / f"{title}.pt")
        audit, x = self.audit(title, models.declared(net, data), data), models.batch(data)
        for cue in ("border", "tone", "grain"):
            what = [one for one in audit.findings if one.cue == cue]
            repaired = self.removed(f"{title}-{cue}", audit, data, what=what)
            changed = (margins(net, x) > 0) != (margins(repaired.model, x) > 0)
            print(f"    {repaired.reason} Decisions changed: {changed.mean():.1%}", flush=True)


def without_rest(data: xb.Data) -> xb.Data:
    """With only its training and validation rows, in that order."""
    train, val = data.rows("train"), data.rows("val")
    rows, paths = torch.cat([train, val]), data.paths or []
    splits = {"train": range(len(train)), "val": range(len(train), len(rows))}
    return data_of([paths[row] for row in rows], data.labels[rows].tolist(), data.classes, **splits)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("parts", nargs="+", choices=("frozen", "tuned", "chest", "ham", "unused"))
    for folder in (*models.FOLDERS, "out"):
        parser.add_argument(f"--{folder}", type=Path, required=folder == "out")
    parser.add_argument("--model", choices=models.MODELS, default="resnet")
    parser.add_argument("--seeds", type=int, nargs="*", default=[0, 1, 2])
    parser.add_argument("--how", nargs="*", choices=("last", "all"), default=["last", "all"])
    parser.add_argument("--part", choices=("dev", "final"), default="final")
    parser.add_argument("--peers", action=argparse.BooleanOptionalAction, default=True)
    args = parser.parse_args()
    warnings.simplefilter("ignore", xb.XBottleneckWarning)
    args.out.mkdir(parents=True, exist_ok=True)
    print(f"torch {torch.__version__}, {torch.get_num_threads()} threads")
    for part in args.parts:
        getattr(Run(args), part)()


if __name__ == "__main__":
    main()
