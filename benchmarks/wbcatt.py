"""Accuracy and time on WBCAtt, with a pretrained ResNet-18.

    python benchmarks/wbcatt.py FOLDER [--kinds cem fuzzy] [--seeds 3] [--finetune]

FOLDER holds the authors' three CSV files and PBC_dataset_normal_DIB. The cache starts empty, so the
first fit pays for the features and the second shows what the cache saves.
"""

import argparse
import statistics
import tempfile
import time
from pathlib import Path

import real_data
import timm

import xbottleneck as xb


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--kinds", nargs="+", default=["cem"])
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--finetune", action="store_true", help="on the central 80%% at 128 px")
    parser.add_argument("--no-swap", action="store_true", help="train with swap=0 and randint=0.5")
    args = parser.parse_args()

    data = real_data.wbcatt(args.folder)
    net = timm.create_model("resnet18", pretrained=True)
    size = {"input_size": 128, "preprocessing": {"crop_pct": 0.8}} if args.finetune else {}
    loss = {"swap": 0, "randint": 0.5} if args.no_swap else {}
    seconds = []
    with tempfile.TemporaryDirectory() as cache:
        for kind in args.kinds:
            results = []
            for seed in range(args.seeds):
                model = xb.wrap_with_bottleneck(net, data.concepts, kind, **size)
                started = time.monotonic()
                xb.fit(model, data, seed=seed, finetune=args.finetune, cache=cache, **loss)
                seconds.append(time.monotonic() - started)
                results.append(xb.evaluate(model, data, cache=cache))
                print(f"{kind}, seed {seed}: fitted in {seconds[-1]:.0f} s", flush=True)
            for name in results[0]:
                values = [100 * result[name] for result in results]
                each = " ".join(f"{value:.2f}" for value in values)
                print(f"  {name:20} {statistics.mean(values):6.2f}   ({each})", flush=True)
    if len(seconds) > 1 and not args.finetune:
        print(f"The second fit was {seconds[0] / seconds[1]:.1f} times as fast as the first.")


if __name__ == "__main__":
    main()
