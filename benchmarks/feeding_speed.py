"""How fast fine-tuning is fed with 12-megapixel JPEGs, for a model that takes next to no time.

python benchmarks/feeding_speed.py
"""

import resource
import tempfile
import time
import warnings
from pathlib import Path

import numpy as np
from PIL import Image
from torch import nn

import xbottleneck as xb


def main() -> None:
    warnings.simplefilter("ignore")
    random = np.random.default_rng(0)
    with tempfile.TemporaryDirectory() as folder:
        for label in "ab":
            (Path(folder) / "train" / label).mkdir(parents=True)
            detail = random.integers(256, size=(375, 500, 3), dtype=np.uint8)
            Image.fromarray(detail).resize((4000, 3000)).save(
                first := Path(folder, label + ".tmp"), "JPEG"
            )
            for number in range(50):
                Path(folder, "train", label, f"{number}.jpg").write_bytes(
                    first.read_bytes() + bytes(number)
                )
        data = xb.load_images(folder, verify=False)
        net = nn.Sequential(nn.Conv2d(3, 4, 16, 16), nn.AdaptiveAvgPool2d(1), nn.Flatten())
        ends: list[float] = []
        model = xb.wrap_classifier(net, input_size=224)
        xb.fit(
            model,
            data,
            finetune=True,
            epochs=3,
            batch_size=8,
            cache=False,
            on_epoch=lambda _: ends.append(time.monotonic()),
        )
    own, worker = (
        resource.getrusage(who).ru_maxrss / 1e6
        for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN)
    )
    print(
        f"{2 * len(data) / (ends[2] - ends[0]):.1f} images a second; "
        f"at most {own:.2f} GB, and {worker:.2f} in a worker"
    )


if __name__ == "__main__":
    main()
