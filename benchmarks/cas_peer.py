"""The concept alignment score by scikit-learn-extra, which needs an environment with numpy 1.

    .venv/oracle/bin/python benchmarks/cas_peer.py reference|paper FILE.npz ...

Each file holds one concept's ``points`` and ``truth``. It prints each score and time, as JSON.
"""

import json
import sys
import time
import warnings

import numpy as np
from sklearn.metrics import homogeneity_score
from sklearn_extra.cluster import KMedoids


def measure(mode: str, file: str) -> dict[str, float]:
    points, truth = (np.load(file)[name] for name in ("points", "truth"))
    started, size = time.perf_counter(), len(points)
    counts = range(2, size + 1, 50) if mode == "paper" else np.linspace(2, size, 50).astype(int)
    curve = [homogeneity_score(truth, KMedoids(int(c)).fit_predict(points)) for c in counts]
    score = np.mean(curve) if mode == "paper" else np.trapz(curve) / (len(curve) - 1)
    return {"score": float(score), "seconds": time.perf_counter() - started}


if __name__ == "__main__":
    warnings.simplefilter("ignore")  # it warns of every empty cluster
    print(json.dumps([measure(sys.argv[1], file) for file in sys.argv[2:]]))
