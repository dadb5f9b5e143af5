"""From the arrays of a known data set to `Data`."""

import numpy as np
import torch

from xbottleneck.data.dataset import Data, rows_by_split
from xbottleneck.data.inputs import Inputs
from xbottleneck.data.schema import Concepts, ConceptsLike


def assemble(
    inputs: Inputs,
    labels: np.ndarray,
    classes: list[str],
    splits: np.ndarray,
    concepts: ConceptsLike = (),
    values: np.ndarray | None = None,
    boxes: np.ndarray | None = None,
) -> Data:
    """``splits`` has a name for each row, and ``values`` a column for each slot of ``concepts``."""
    values = np.empty((len(labels), 0)) if values is None else values
    return Data(
        inputs=inputs,
        labels=torch.from_numpy(labels).long(),
        concept_values=torch.tensor(values).float(),
        concepts=Concepts(concepts),
        classes=classes,
        splits=rows_by_split(splits),
        boxes=None if boxes is None else torch.tensor(boxes).float(),
    )
