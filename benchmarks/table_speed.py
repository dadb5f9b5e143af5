"""How the time to read a table grows with its rows.

python benchmarks/table_speed.py
"""

import functools
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from timing import medians

import xbottleneck as xb


def write(folder: Path, rows: int) -> None:
    """Empty files will do, since the images are not decoded."""
    random, names = np.random.default_rng(0), [f"{row:07}.jpg" for row in range(rows)]
    for name in names:
        (folder / name).touch()
    columns = {"image": names, "label": random.choice(list("abcde"), rows)}
    columns |= {"patient": np.arange(rows) // 3}
    columns |= {f"trait {at}": random.choice(["yes", "no", ""], rows) for at in range(30)}
    pd.DataFrame(columns).to_csv(folder / "labels.csv", index=False)


def main() -> None:
    with tempfile.TemporaryDirectory() as small, tempfile.TemporaryDirectory() as large:
        reads = {}
        for folder, rows in ((Path(small), 5_000), (Path(large), 50_000)):
            write(folder, rows)
            read = functools.partial(xb.load_images, group="patient", verify=False)
            reads[f"{rows:,} rows"] = functools.partial(read, folder, "labels.csv")
        seconds = medians(reads, 3, warm=1)
    few, many = seconds.values()
    print(f"{seconds}: ten times the rows take {many / few:.1f} times as long")


if __name__ == "__main__":
    main()
