"""Reference-mode concept alignment against scikit-learn-extra, at the size of CUB's test split.

    OMP_NUM_THREADS=1 python benchmarks/cas_speed.py [PYTHON]

PYTHON has scikit-learn-extra; by default it is the one that `make test` builds.
"""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from xbottleneck.metrics import concept_alignment

HERE = Path(__file__).parent


def main() -> None:
    python = sys.argv[1] if len(sys.argv) > 1 else HERE.parent / ".venv/oracle/bin/python"
    generator = np.random.default_rng(0)
    truth = generator.random(5794) < 0.3
    for name, gap in (("noise", 0), ("two clusters", 1)):
        points = (generator.normal(size=(5794, 16)) + gap * truth[:, None]).astype(np.float32)
        with tempfile.TemporaryDirectory() as folder:
            np.savez(file := Path(folder) / "concept.npz", points=points, truth=truth)
            command = [python, HERE / "cas_peer.py", "reference", file]
            (peer,) = json.loads(subprocess.check_output(command))
        started = time.perf_counter()
        ours = concept_alignment(points[:, None], truth[:, None], mode="reference", n_jobs=1)
        seconds = time.perf_counter() - started
        print(
            f"{name}: {ours.score:.5f} against {peer['score']:.5f}; {seconds:.1f} s against "
            f"{peer['seconds']:.1f} s, {peer['seconds'] / seconds:.1f} times as fast"
        )


if __name__ == "__main__":
    main()
