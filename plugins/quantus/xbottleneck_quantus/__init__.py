"""The attribution metrics of Quantus (Hedström et al., 2023), as metrics of maps."""

import functools
import random
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

import xbottleneck as xb

# For each name: Quantus's class, and whether higher is better.
_METRICS = {
    "faithfulness_correlation": ("FaithfulnessCorrelation", True),
    "pixel_flipping": ("PixelFlipping", False),
    "max_sensitivity": ("MaxSensitivity", False),
    "sparseness": ("Sparseness", True),
    "complexity": ("Complexity", False),
    "pointing_game": ("PointingGame", True),
    "relevance_mass_accuracy": ("RelevanceMassAccuracy", True),
    "relevance_rank_accuracy": ("RelevanceRankAccuracy", True),
}


def _defaults(metric: str, x: Tensor) -> dict[str, Any]:
    """Quantus's own suit 28 px digits, and would take thousands of passes for one photograph."""
    values, pixels = x.numel(), x[0].numel()
    # A step must divide the number of pixels, though it counts values.
    step = max(size for size in range(1, max(1, values // 12) + 1) if pixels % size == 0)
    return {
        "FaithfulnessCorrelation": {"nr_runs": 30, "subset_size": max(1, values // 50)},
        "PixelFlipping": {"features_in_step": step},
        "MaxSensitivity": {"nr_samples": 5},
    }.get(metric, {})


@contextmanager
def _seeded(seed: int) -> Iterator[None]:
    """Quantus draws from the global generators. The caller's are given back."""
    states = np.random.get_state(), random.getstate()
    np.random.seed(seed)
    random.seed(seed)
    try:
        yield
    finally:
        np.random.set_state(states[0])
        random.setstate(states[1])


class Bridge:
    """One of Quantus's metrics that gives a number for each image.

    Args:
        metric: The name of its class, such as ``"Sparseness"``.
        higher_wins: For the comparison's table.
        options: For that class.
    """

    models = ("maps",)

    def __init__(self, metric: str, higher_wins: bool | None = None, **options: Any) -> None:
        self.metric, self.higher_wins, self.options = metric, higher_wins, options

    def __call__(self, trial: xb.metrics.MapTrial) -> Tensor:
        import quantus  # only now, since it takes seconds and every command loads the plugins

        kind: Any = getattr(quantus, self.metric, None)
        if quantus.Metric not in getattr(kind, "__mro__", ()):
            raise xb.UsageError(f"Quantus has no metric {self.metric!r}.")
        masks = trial.masks if kind.evaluation_category.name == "LOCALISATION" else None
        # It refuses a flat map, and has no answer for an image with no object.
        usable = trial.maps.flatten(1).std(1) > 0
        usable &= True if masks is None else masks.flatten(1).any(1)
        values = torch.full((len(trial.x),), torch.nan, dtype=torch.double)

        def arrays(tensor: Tensor) -> np.ndarray:
            return tensor[usable].detach().cpu().numpy()

        def explain(model: Any, inputs: np.ndarray, targets: Any, **_: Any) -> np.ndarray:
            x = trial.x.clone()
            x[usable] = torch.as_tensor(inputs).to(x)
            return arrays(trial.explain(x=x)[:, None])

        if not usable.any():
            return values
        settings = _defaults(self.metric, trial.x[0]) | self.options
        with _seeded(trial.seed), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            scores = kind(**settings | {"disable_warnings": True, "return_aggregate": False})(
                model=trial.score,
                x_batch=arrays(trial.x.float()),
                y_batch=arrays(trial.target),
                a_batch=arrays(trial.maps[:, None]),
                s_batch=None if masks is None else arrays(masks[:, None].float()),
                channel_first=True,
                explain_func=explain,
                device=str(trial.x.device),
                batch_size=len(trial.x),
            )
        if self.metric == "PixelFlipping" and np.ndim(scores) == 2:
            scores = np.mean(scores, 1)  # its own area needs np.trapz, which numpy has dropped
        if np.size(scores) != int(usable.sum()) or isinstance(scores, dict):
            raise xb.UsageError(f"{self.metric} does not give one number for each image.")
        values[usable.cpu()] = torch.tensor(np.asarray(scores, dtype=float)).flatten()
        return values


@xb.hookimpl
def register_metrics(register: xb.Register) -> None:
    for name, (metric, higher_wins) in _METRICS.items():
        register(f"quantus_{name}", functools.partial(Bridge, metric, higher_wins))
    register("quantus", functools.partial(Bridge, metric="Sparseness"))
