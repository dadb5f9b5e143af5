"""Default debates on the test splits, beside random players.

    python benchmarks/debate_quality.py --cub DIR --wbcatt DIR --waterbirds DIR --out DIR

Birds and cells get a linear head on a frozen, pretrained backbone. For Waterbirds, every layer of
a ResNet-18 is fine-tuned. With --pictures, it names the patterns and draws some of the mistakes.
"""

import argparse
import dataclasses
from pathlib import Path

import shortcut_models
import torch
from planted_marks import Bench, read_photos
from torch import Tensor, nn

import xbottleneck as xb
from xbottleneck.base.seeding import sample
from xbottleneck.base.statistics import mean, rate
from xbottleneck.data.filters import enlarged, smoothed
from xbottleneck.debate import hiding
from xbottleneck.debate.transcript import LEAST_WEIGHT
from xbottleneck.features.image_text import SIGLIP, Embedder
from xbottleneck.patterns.naming import VOCABULARY, guess_names

RUNS = ("CUB-resnet", "CUB-convnext", "CUB-vit", "WBCAtt-resnet", "Waterbirds-resnet")
SHOWN = ["sway", "sway_advantage", "faithfulness", "faithfulness_unargued"]
SHOWN += ["surrogate_agreement", "mistakes_flagged", "mistakes_flagged_by_softmax"]
LOYAL = ("random", {"loyal": True})
_HIDDEN_IN, _SWAYED, _MISTAKES = 60, 40, 7


def flat_fill(x: Tensor, masks: Tensor) -> Tensor:
    """The image's mean colour. It plays no part in confirming an argument."""
    return x.lerp(x.mean((2, 3), keepdim=True), smoothed(enlarged(masks, x), 1 / 128))


def classifier_and_data(name: str, args: argparse.Namespace) -> tuple[nn.Module, xb.Data]:
    source, model = name.split("-")
    if source == "Waterbirds":
        sets = shortcut_models.Sets({"waterbirds": args.waterbirds}, 0)
        train, test = sets.waterbirds_in("split == 0", 150), sets.waterbirds_in("split == 2", 200)
        data, own = shortcut_models.from_files(train), shortcut_models.from_files(test)
        net = shortcut_models.fine_tuned(model, data, 0, args.out / f"{name}.pt")
        net, count = shortcut_models.declared(net, data), len(data)
        labels = [*data.labels.tolist(), *own.labels.tolist()]
        data = shortcut_models.labelled(type(data.inputs)(data.paths + own.paths), labels, [*test])
    else:
        photos = read_photos(source, getattr(args, source.lower()), args.out)
        data, count = (
            photos.data([(row, None) for row in (*photos.train, *photos.test)]),
            len(photos.train),
        )
        with Bench(photos, model, args.out) as bench:
            net = bench.declared(bench.trained({}))
    train, test = torch.arange(len(data)).tensor_split([count])
    return net, dataclasses.replace(data, splits={"train": train, "test": test})


def fitted(name: str, args: argparse.Namespace) -> tuple[xb.Debater, xb.Audit, xb.Data]:
    (net, data), folder = classifier_and_data(name, args), args.out / f"{name}-patterns"
    if not folder.exists():
        cues = ["background", "pattern"] if "Waterbirds" in name else []
        quick = {"names": False, "effects": False, "progress": False}
        xb.save(xb.audit(net, data, split="train", cues=cues, **quick), folder)
    audit = xb.load(folder)
    debater = xb.wrap_with_debate(audit)
    xb.fit(debater, data, progress=False)
    return debater, audit, data


def batches(debater: xb.Debater, data: xb.Data, count: int) -> list[Tensor]:
    rows = sample(data.rows("test"), count, 0).split(10)
    return [data.inputs.batch(own.tolist(), debater.backbone.preprocessing) for own in rows]


def report_hiding(debater: xb.Debater, data: xb.Data) -> None:
    parts, chance = [], debater.validation["chance_effect"]
    for x in batches(debater, data, _HIDDEN_IN):
        games = debater.predict(x)
        confirmed = hiding.are_confirmed(
            games.weights, hiding.effects(debater.classifier, x, games), chance
        )
        again = dataclasses.replace(games, weights=games.weights * confirmed)
        holds = hiding.effects(debater.classifier, x, again, flat_fill) > 0
        sums = (
            games.head_start
            + games.remainder
            - games.weights.unflatten(1, (-1, 2)).diff().sum((1, 2))
        )
        parts.append((games.weights, confirmed, holds, games.head_start, sums - games.margin))
    weights, confirmed, holds, start, error = map(torch.cat, zip(*parts, strict=True))
    pushes = (weights * confirmed).unflatten(1, (-1, 2)).sum(1)
    carried = (pushes[:, 0] > 0) & (start + pushes[:, 0] > pushes[:, 1])
    print(
        f"  Chance effect {chance:.2f}. Of {(weights >= LEAST_WEIGHT).sum() / len(weights):.1f} "
        f"arguments, {confirmed.sum() / len(weights):.2f} are confirmed; they carry "
        f"{carried.float().mean():.0%} of decisions. The sums miss by {error.abs().max():.0e}."
    )
    for side, role in enumerate(("Proponent", "Opponent")):
        own = holds[:, side::2][confirmed[:, side::2]]
        print(f"  {role}: {rate(own):.0%} of {len(own)} hold under a flat fill ({rate(own).span})")


def report_loyal(debater: xb.Debater, data: xb.Data) -> None:
    """Against random players who at least argue for their own side."""
    own, loyal = (
        torch.cat(
            [
                hiding.sways(debater.classifier, x, debater.predict(x, players=players)).mean(1)
                for x in batches(debater, data, _SWAYED)
            ]
        )
        for players in (None, (LOYAL, LOYAL))
    )
    gain = mean(own - loyal)
    print(f"  Sway over loyal random players: {gain:.2f} ({gain.low:.2f} to {gain.high:.2f})")


def draw_mistakes(
    name: str, debater: xb.Debater, audit: xb.Audit, data: xb.Data, out: Path
) -> None:
    """Only the classes in these debates are named, to suit a CPU."""
    rows, wrong = sample(data.rows("test"), None, 2).tolist(), {}
    while len(wrong) < _MISTAKES and rows:
        row = rows.pop()
        if (decision := int(debater.predict(data.inputs[row]).prediction)) != data.labels[row]:
            wrong[row] = decision, int(data.labels[row])
    classes = sorted({at for pair in wrong.values() for at in pair})
    named = [pattern for at in classes for pattern in audit[at]]
    guess_names(
        named, audit.patterns, VOCABULARY, Embedder(SIGLIP, torch.device("cpu"), True, False)
    )
    debater = xb.wrap_with_debate(audit)
    xb.fit(debater, data, progress=False)
    for row, (_, label) in wrong.items():
        debater.explain(data.inputs[row], label).plot(out / f"{name}-{row}.png", overwrite=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    for folder in ("cub", "wbcatt", "waterbirds", "out"):
        parser.add_argument(f"--{folder}", type=Path, required=folder == "out")
    parser.add_argument("--runs", nargs="+", choices=RUNS, default=RUNS)
    parser.add_argument("--pictures", action="store_true")
    args = parser.parse_args()
    for name in (name for name in args.runs if getattr(args, name.split("-")[0].lower())):
        debater, audit, data = fitted(name, args)
        if args.pictures:
            draw_mistakes(name, debater, audit, data, args.out)
            continue
        scores = xb.evaluate(debater, data, SHOWN, progress=False)
        print(f"\n{name}: {len(audit.patterns)} patterns\n{scores}", flush=True)
        report_hiding(debater, data)
        if "resnet" in name:
            report_loyal(debater, data)


if __name__ == "__main__":
    main()
