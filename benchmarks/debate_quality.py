"""Default debates on the test splits, beside random players.

    python benchmarks/debate_quality.py [--mnist FOLDER] [--shapes] [--wbcatt FOLDER] [--cub FOLDER]

Digits and shapes get the plain CNN of `xbottleneck reproduce debates`, on the same subsets. The
others get a linear head on a frozen, pretrained ResNet-18. Each seed fits a new debate, and on the
photographs a new head too. An interval spans those of all seeds.
"""

import argparse
import statistics
import tempfile
from pathlib import Path

import real_data
import timm

import xbottleneck as xb
from xbottleneck.evaluation.runs import subset
from xbottleneck.papers.classifiers import trained_classifier


def report(name: str, data: xb.Data, classifiers: list[xb.ConceptModel]) -> None:
    results, seconds = [], []
    for seed, classifier in enumerate(classifiers):
        debater = xb.wrap_with_debate(classifier)
        seconds.append(xb.fit(debater, data, seed=seed).seconds)
        results.append(xb.evaluate(debater, data, seed=seed))
    print(f"{name}: {results[0].size:,} test images; fits took {[round(s) for s in seconds]} s")
    for metric in results[0]:
        values = [result[metric] for result in results if metric in result]
        ends = [end for result in results for end in result.intervals.get(metric, ())]
        controls = [result.controls[metric] for result in results if metric in result.controls]
        line = f"  {metric:28} {statistics.mean(values):6.3f}"
        line += f"  {min(ends):6.3f} to {max(ends):6.3f}" if ends else " " * 18
        print(line + (f"  random {statistics.mean(controls):.3f}" if controls else ""), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--mnist", type=Path, metavar="FOLDER")
    parser.add_argument("--shapes", action="store_true")
    real_data.add_folders(parser)
    args = parser.parse_args()

    small = [("MNIST", xb.datasets.mnist(args.mnist), 3)] if args.mnist else []
    small += [("Shapes", xb.datasets.shapes(8000, size=32), 6)] if args.shapes else []
    for name, whole, epochs in small:
        data = subset(whole, {"train": 6000, "val": 1000, "test": 2000})
        with tempfile.TemporaryDirectory() as folder:
            classifier = trained_classifier(data, "plain", epochs, Path(folder) / "model", True)
        report(name, data, [classifier] * args.seeds)
    for name, data in real_data.photographs(args).items():
        net = timm.create_model("resnet18", pretrained=True)
        heads = [xb.wrap_classifier(net) for _ in range(args.seeds)]
        for seed, head in enumerate(heads):
            xb.fit(head, data, seed=seed)
        report(name, data, heads)


if __name__ == "__main__":
    main()
