"""Time and memory at WBCAtt's size and at ten times that, on generated image files. For Linux.

Each size runs in a process of its own: load_images, five epochs of a CEM on a frozen ResNet-18 at
32 px, and evaluate.
"""

import multiprocessing
import os
import tempfile
import threading
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import timm
from timing import megabytes

import xbottleneck as xb
from xbottleneck.datasets.generated import write_images

SIZE = 10_298


def unmapped_megabytes() -> float:
    return megabytes("RssAnon")


def write(folder: Path, size: int) -> None:
    write_images(xb.datasets.shapes(size, size=32), folder / "images", folder / "labels.csv")


def run(folder: Path) -> dict[str, float]:
    # Only the larger would get bfloat16, which would flatter it.
    os.environ.update(XBOTTLENECK_PRECISION="full", XBOTTLENECK_CACHE=str(folder / "cache"))
    net, fit, evaluate = timm.create_model("resnet18", pretrained=True), xb.fit, xb.evaluate
    found = {"peak MB": 0.0, "MB before": unmapped_megabytes()}

    def watch() -> None:
        while True:
            found["peak MB"] = max(found["peak MB"], unmapped_megabytes())
            time.sleep(0.02)

    threading.Thread(target=watch, daemon=True).start()
    started = time.perf_counter()
    data = xb.load_images(folder / "images", folder / "labels.csv", progress=False)
    model = xb.wrap_with_cem(net, data.concepts, input_size=32)
    found["peak MB, loaded"] = found["peak MB"]
    fit(model, data, epochs=5, progress=False)
    found |= {"peak MB, fitted": found["peak MB"], "seconds, fitted": time.perf_counter() - started}
    evaluate(model, data, progress=False)
    return found | {"seconds": time.perf_counter() - started}


def main() -> None:
    results = []
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, context, max_tasks_per_child=1) as pool:
        for size in (SIZE, 10 * SIZE):
            with tempfile.TemporaryDirectory() as folder:
                pool.submit(write, Path(folder), size).result()
                results.append(pool.submit(run, Path(folder)).result())
    small, large = results
    print(f"From {SIZE:,} images to {10 * SIZE:,}:")
    for name in small:
        before, after = small[name], large[name]
        print(f"  {name:18} {before:7.0f} {after:7.0f}  {after / before:.2f}-fold")


if __name__ == "__main__":
    main()
