"""Whether an audit finds planted shortcuts, and whether `remove` undoes them.

    python benchmarks/audit_quality.py --cub FOLDER --wbcatt FOLDER --out FOLDER

A third of each test split ("--part dev") served to develop the method. The rest is scored.
What is removed is the audit's shortcuts, and the patterns that lie on a mark, as a user would
mark them. Without "--whole", the audit tests only the marked classes, and only their background,
border and tone. Each audit is kept, so it is made once.
"""

import argparse
import dataclasses
import time
from pathlib import Path

import numpy as np
import torch
from planted_marks import MODELS, PLANS, Bench, Item, read_photos

import xbottleneck as xb

# A model leans on a mark that pulls this many more look-alikes than it does in a clean model.
_LEANS = 0.15


def patterns_on(bench: Bench, audit: xb.Audit, items: list[Item], label: int) -> list[xb.Pattern]:
    """A class's patterns of which two thirds of the examples are centred on its mark."""

    def is_on(example: object) -> bool:
        row, x, y = example.spot
        covered, x, y = bench.photos.marked(*items[row])[1], round(224 * x), round(224 * y)
        return bool(covered[max(y - 16, 0) : y + 16, max(x - 16, 0) : x + 16].mean() > 0.1)

    return [p for p in audit[label] if np.mean(list(map(is_on, p.examples))) >= 2 / 3]


def undone(biased: float, repaired: float, clean: float) -> str:
    share = (biased - repaired) / (biased - clean or 1)
    return f"{biased:.3f} to {repaired:.3f}, clean {clean:.3f} ({share:.0%} undone)"


def run(bench: Bench, plan: dict[str, int], args: argparse.Namespace) -> None:
    title, items = f"{bench.photos.name}-{bench.model}-{args.plan}", bench.photos.planting(plan)
    net, data, started = bench.trained(plan), bench.photos.data(items), time.monotonic()
    biased = bench.measure(net.get_classifier(), plan)
    clean = bench.measure(bench.trained({}).get_classifier(), plan)
    kept = args.out / f"{title}-audit"
    if not kept.exists():
        asked = {"names": args.names, "named": None, "effects": args.effects, "progress": False}
        marked = None if args.whole else [*plan.values()] or None
        cues = None if args.whole else ["background", "border", "tone"]
        xb.save(xb.audit(bench.declared(net), data, cues=cues, classes=marked, **asked), kept)
    audit = xb.load(kept)
    audit.plot(args.out / f"{title}.png")
    print(
        f"\n{title}: {len(audit.patterns)} patterns, {audit.stability}, "
        f"{time.monotonic() - started:.0f} s"
    )
    for one in audit.shortcuts:
        if audit.classes.index(one.class_name) not in plan.values():
            print(f"  With no mark: {one.sentence}")
    leaned, found = [], []
    for mark, label in plan.items():
        own = patterns_on(bench, audit, items, label)
        cues = {one.cue for one in audit.shortcuts if one.class_name == audit.classes[label]}
        is_leaned_on = biased[mark] - clean[mark] >= _LEANS
        leaned, found = leaned + [mark] * is_leaned_on, found + own * is_leaned_on
        print(
            f"  {mark}: pull {biased[mark]:.2f}, clean {clean[mark]:.2f}; "
            f"shortcuts {sorted(cues)}; {own}"
        )
    if args.effects:
        top = [own[0] for own in audit.by_class.values()]
        hidden, moved = (np.mean([getattr(p, n) for p in top]) for n in ("effect", "random_effect"))
        print(f"  Hiding a top pattern lowers the logit by {hidden:.2f}; at random, by {moved:.2f}")
    bare = dataclasses.replace(data, labels=torch.full_like(data.labels, -1), classes=[])
    for name in args.remove if found or audit.shortcuts else ():
        given = data if name == "labelled" else bare
        repaired = audit.remove([*audit.shortcuts, *found], given, progress=False)
        (args.out / f"{title}-{name}.txt").write_text(str(repaired), "utf-8")
        after = bench.measure(repaired.model.get_classifier(), plan)
        pulls = (np.mean([one[mark] for mark in leaned]) for one in (biased, after, clean))
        print(f"  Removed, {name}: {repaired.verdict}; pull {undone(*pulls)}")
        for figure in ("unmarked", "all"):
            print(
                f"    {figure}: {undone(biased[figure], after[figure], clean[figure])}", flush=True
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    for folder in ("cub", "wbcatt", "out"):
        parser.add_argument(f"--{folder}", type=Path, required=folder == "out")
    parser.add_argument(
        "--models", nargs="+", choices=MODELS, default=["resnet", "convnext", "vit"]
    )
    parser.add_argument("--plan", choices=PLANS, default="five")
    parser.add_argument("--part", choices=("dev", "final"), default="final")
    for flag, default in (("names", False), ("effects", False), ("whole", False)):
        parser.add_argument(f"--{flag}", action=argparse.BooleanOptionalAction, default=default)
    parser.add_argument("--remove", nargs="*", choices=("labelled", "bare"), default=["labelled"])
    args = parser.parse_args()
    for name, folder in (("CUB", args.cub), ("WBCAtt", args.wbcatt)):
        for model in args.models if folder else ():
            photos = read_photos(name, folder, args.out)
            photos.test = photos.test[
                (np.arange(len(photos.test)) % 3 == 0) == (args.part == "dev")
            ]
            with Bench(photos, model, args.out) as bench:
                run(bench, PLANS[args.plan][name], args)


if __name__ == "__main__":
    main()
