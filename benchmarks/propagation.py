"""What denoising and propagation change, and whether reasons do what they say.

    python benchmarks/propagation.py --cub FOLDER --wbcatt FOLDER
    python benchmarks/propagation.py --cub FOLDER --waterbirds FOLDER

The defaults are set beside denoise=False with propagate=False, on the same features, orders and
wrong answers. Differences are paired by test image, after the mean over seeds.
"""

import argparse
from pathlib import Path

import real_data
import torch
from species import fitted, scores
from torch import Tensor

import xbottleneck as xb
from xbottleneck.base.statistics import mean_difference
from xbottleneck.concepts.inquiry import Questions
from xbottleneck.data.interventions import with_errors

STEPS = [0, 1, 2, 4, 7, 11, 14, 28]


@torch.no_grad()
def hits(model: xb.ConceptModel, data: xb.Data, noise: float, seed: int, on: bool | None) -> Tensor:
    """For each number of groups that are corrected, whether each test image's class is correct."""
    rows, questions = data.rows("test"), Questions.of(data.concepts, "group")
    draws = torch.rand(len(rows), len(questions), generator=torch.Generator().manual_seed(seed))
    turns = draws.argsort(1)[:, questions.of_slot]
    answers = with_errors(data.concept_values[rows], model.head.layout, noise, seed)
    encoding, found = model.encode(data.inputs.batch(rows.tolist(), None)), []
    for count in range(len(questions) + 1):
        given = answers.masked_fill(turns >= count, torch.nan)
        found.append(model.finish(encoding, given, model.propagation(on)).logits.argmax(1))
    return (torch.stack(found) == data.labels[rows]).float()


def check_reasons(model: xb.ConceptModel, data: xb.Data) -> None:
    """Reverse each of the five leading reasons of 50 test images."""
    errors, falls = [], []
    for row in data.rows("test")[:: len(data.rows("test")) // 50][:50].tolist():
        why = model.explain(data.inputs[row], policy=None)
        for reason in why.reasons[:5]:
            with torch.no_grad():
                logits = model.predict(
                    data.inputs[row][None], {reason.name: reason.alternative}
                ).logits[0]
            falls.append(why.margin - float(logits[why.prediction] - logits[why.rival]))
            errors.append(abs(falls[-1] - reason.effect))
    share = sum(fall > 0 for fall in falls) / len(falls)
    print(f"  Reversing a reason lowers the margin in {share:.1%}; largest error {max(errors):.1e}")


def compare(name: str, data: xb.Data, seeds: range) -> None:
    new = [fitted(data, data.concepts, seed) for seed in seeds]
    is_same = new[0].scaler.whitener is None
    old = new if is_same else [fitted(data, data.concepts, seed, denoise=False) for seed in seeds]
    print(f"{name}: denoised {not is_same}, propagates {[one.propagates for one in new]}")
    check_reasons(new[0], data)
    for title, models in (("defaults", new), ("neither", old)):
        each = [
            scores(one, data, "concept_accuracy", "concept_f1", "steerability") for one in models
        ]
        print(f"  {title}: concept accuracy, F1 and steerability", torch.tensor(each).mean(0))
    for noise in (0.0, 0.1):
        ours, theirs = (
            torch.stack([hits(models[seed], data, noise, seed, on) for seed in seeds]).mean(0)
            for models, on in ((new, None), (old, False))
        )
        steps = [step for step in STEPS if step < len(ours)]
        print(f"  With {noise:.0%} of the answers wrong, after {steps} groups")
        for title, own in (("defaults", ours), ("neither", theirs)):
            print(f"    {title}", *(f"{100 * own[step].mean():.1f}" for step in steps))
        worse = [
            at for at, gaps in enumerate(ours - theirs) if mean_difference(gaps, None, 1).high < 0
        ]
        print(
            f"    The defaults are significantly worse after these numbers of groups: {worse}",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    real_data.add_folders(parser)
    parser.add_argument("--waterbirds", type=Path, metavar="FOLDER")
    args = parser.parse_args()
    if args.waterbirds:
        data = xb.datasets.waterbirds(args.waterbirds, args.cub, verify=False)
        compare("200 species", real_data.as_features(data, "DINOv2-S"), range(args.seeds))
        return
    for name, data in real_data.photographs(args).items():
        compare(name, real_data.as_features(data, "ResNet-18"), range(args.seeds))


if __name__ == "__main__":
    main()
