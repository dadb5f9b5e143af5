"""Linear probes of a bottleneck, for concepts that it was not trained on."""

from dataclasses import dataclass
from statistics import fmean

import numpy as np
from matplotlib.figure import Figure
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import StandardScaler

from xbottleneck.base.devices import DeviceLike, on_device
from xbottleneck.base.errors import DataError, check_count, check_seed
from xbottleneck.base.progress import progress_bar
from xbottleneck.base.quiet import quiet_fitting
from xbottleneck.base.text import percent, printable, table_text
from xbottleneck.concepts.analyses.common import (
    Analysis,
    draw_bars,
    require_concept_model,
    trial_on,
)
from xbottleneck.concepts.network import ConceptNetwork
from xbottleneck.data.as_data import DataLike, as_data
from xbottleneck.data.dataset import some_rows
from xbottleneck.data.schema import SlotLayout
from xbottleneck.features.cache import CacheLike


@dataclass(frozen=True, repr=False)
class Probes(Analysis):
    """How well concepts that a model never saw can be read from it. ``float()`` gives the mean.

    Attributes:
        accuracy: Each concept's accuracy, for a probe on the bottleneck.
        floor: The accuracy of always predicting the concept's commonest value.
        features: The accuracy of a probe on the backbone's features, before the bottleneck.
    """

    accuracy: dict[str, float]
    floor: dict[str, float]
    features: dict[str, float]

    def __float__(self) -> float:
        return sum(self.accuracy.values()) / len(self.accuracy)

    def __repr__(self) -> str:
        columns = self.accuracy, self.floor, self.features
        rows = [["held-out concept", "from the bottleneck", "commonest value", "from the features"]]
        rows += [[printable(name), *(percent(c[name]) for c in columns)] for name in self.accuracy]
        rows.append(["(mean)", *(percent(fmean(column.values())) for column in columns)])
        return table_text(rows, {1, 2, 3})

    def _draw(self, figure: Figure) -> None:
        marks = {"commonest value": self.floor, "from the backbone's features": self.features}
        draw_bars(figure, f"Held-out concepts, read at {float(self):.1%}", self.accuracy, marks)


@on_device
def probe_concepts(
    model: ConceptNetwork,
    data: DataLike,
    *,
    split: str = "test",
    max_samples: int = 10_000,
    seed: int = 0,
    cache: CacheLike = True,
    progress: bool = True,
    device: DeviceLike = "auto",
) -> Probes:
    """Predict each concept that the data has and the model lacks, by logistic regression.

    The probes read what the class layer reads. They are fitted on the training split.

    Args:
        model: A model that was trained on some of the data's concepts.
        max_samples: The most inputs to use from each split.
    """
    require_concept_model(model)
    most, seed = check_count("max_samples", max_samples, 2), check_seed(seed)
    data = as_data(data, progress=progress).read_by(model.backbone)
    parts = [some_rows(data, name, most, seed) for name in ("train", split)]
    held = [at for at, name in enumerate(data.concepts.names) if name not in model.concepts]
    if not held:
        raise DataError(
            "The model has every concept of the data, so none is held out. Wrap with only some, "
            "such as list(data.concepts)[::4]."
        )
    trials = [trial_on(model, data, rows, cache, progress) for rows in parts]
    layout = SlotLayout(data.concepts)
    taught, tested = (layout.indices(data.person_values[rows]).numpy() for rows in parts)
    result = Probes({}, {}, {})
    sources = [
        (scores, _standardised(*(getattr(trial, part).numpy() for trial in trials)))
        for scores, part in ((result.accuracy, "code"), (result.features, "features"))
    ]
    with progress_bar("Probing", len(held), progress) as bar:
        for at in held:
            name, y, truth = data.concepts.names[at], taught[:, at], tested[:, at]
            seen, known = y >= 0, truth >= 0
            if len(np.unique(y[seen])) > 1 and known.any():
                result.floor[name] = float(np.mean(truth[known] == np.bincount(y[seen]).argmax()))
                for scores, (x, new_x) in sources:
                    scores[name] = _score(x[seen], y[seen], new_x[known], truth[known])
            bar.advance()
    if not result.accuracy:
        raise DataError(f"No held-out concept varies in training and has labels in {split}.")
    return result


def _standardised(train: np.ndarray, test: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    scaler = StandardScaler().fit(train)
    return scaler.transform(train), scaler.transform(test)


def _score(x: np.ndarray, y: np.ndarray, new_x: np.ndarray, new_y: np.ndarray) -> float:
    with quiet_fitting():
        # A penalty that grows with the width treats a narrow code and wide features alike.
        probe = LogisticRegression(C=10 / x.shape[1], max_iter=200).fit(x, y)
    return float(probe.score(new_x, new_y))
