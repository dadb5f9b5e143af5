"""Choosing the images that are most worth a person's time."""

import numpy as np
import torch
from sklearn.cluster import KMeans
from torch import Tensor, nn
from torch.nn import functional

from xbottleneck.base.devices import DeviceLike, placed
from xbottleneck.base.quiet import quiet_fitting
from xbottleneck.base.seeding import sample
from xbottleneck.data.dataset import Data, training_rows
from xbottleneck.data.inputs import as_tensor, stacked
from xbottleneck.features.cache import CacheLike
from xbottleneck.features.extraction import extract_features
from xbottleneck.models import Backbone, Preprocessing
from xbottleneck.models.wrapped import backbone_of

_MOST_CANDIDATES = 5000


def choose_images(
    data: Data,
    images: int,
    check: int,
    backbone: nn.Module | None,
    seed: int,
    device: DeviceLike,
    cache: CacheLike,
    progress: bool,
) -> tuple[Tensor, Tensor]:
    """Unlabelled rows for a person to label: typical training rows, and random validation rows."""
    train, val = training_rows(data, 0)
    is_done = ~data.person_values.isnan().any(1) & bool(data.concepts)
    is_done &= not is_done[train].all()  # if all are labelled, points are wanted instead
    rows = torch.cat(
        [train[is_done[train]], sample(train[~is_done[train]], _MOST_CANDIDATES, seed)]
    )
    if backbone is not None:
        own = Backbone(backbone_of(backbone, None, None))
        with placed(own, device):
            features = extract_features(
                own, data.read_by(own), rows, cache=cache, progress=progress
            )
    elif data.model_labels is not None:
        features = data.model_labels.values[rows].nan_to_num(0.5)
    else:
        tiny = Preprocessing((3, 8, 8), crop_mode="squash")
        features = stacked([as_tensor(data.inputs.reduced(r, tiny), tiny) for r in rows.tolist()])
    chosen = most_typical(features.flatten(1), is_done[rows], images, seed)
    return rows[chosen], sample(val[~is_done[val]], check, seed)


def most_typical(features: Tensor, is_done: Tensor, count: int, seed: int) -> Tensor:
    """The row at the centre of each cluster that has no labelled row, the largest cluster first."""
    if count == 0:
        return torch.zeros(0, dtype=torch.long)
    scaled = (features - features.mean(0)) / features.std(0, correction=0).clamp(min=1e-6)
    points = functional.normalize(scaled, dim=1).numpy()
    means = KMeans(min(count + int(is_done.sum()), len(points)), n_init=3, random_state=seed)
    with quiet_fitting():
        distances = means.fit_transform(points)
    order = np.argsort(-np.bincount(means.labels_), kind="stable")
    members = (np.flatnonzero(means.labels_ == cluster) for cluster in order)
    chosen = [
        int(own[distances[own, cluster].argmin()])
        for cluster, own in zip(order, members, strict=True)
        if len(own) and not is_done[own].any()
    ]
    return torch.tensor(chosen[:count], dtype=torch.long)
