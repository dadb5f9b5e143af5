"""From a baseline as a user gives it to references for each input."""

from numbers import Real
from typing import Any

import torch
from torch import Tensor

from xbottleneck.backbone import Backbone
from xbottleneck.base.errors import DataError
from xbottleneck.base.names import shape_text
from xbottleneck.base.seeding import sample
from xbottleneck.data.dataset import Data
from xbottleneck.data.inputs import as_batch
from xbottleneck.data.pictures import blurred

_FROM_DATA = 16


def as_baselines(given: Any, x: Tensor, backbone: Backbone, seed: int) -> Tensor | None:
    """B×R×C×H×W, as a view where inputs share them. A set is shared by every input."""
    if given is None:
        return None
    if isinstance(given, Real):
        given = torch.full(x.shape[1:], float(given))
    elif isinstance(given, str) and given == "blur":
        return blurred(x)[:, None]
    elif isinstance(given, Data):
        rows = given.rows("train" if "train" in given.splits else "all")
        given = given.read_by(backbone).inputs.batch(
            sample(rows, _FROM_DATA, seed).tolist(), backbone.preprocessing
        )
    tensor = as_batch(given, backbone).detach().to(x)
    tensor = tensor.clone() if tensor.is_inference() else tensor
    if tensor.shape[-3:] != x.shape[1:] or tensor.ndim > 4 or not tensor.numel():
        raise DataError(
            f"The baseline is {shape_text(tensor.shape)}, but each input is "
            f"{shape_text(x.shape[1:])}. Give one of that shape, or a stack of them."
        )
    if not tensor.isfinite().all():
        raise DataError("There is a NaN or an infinity in the baseline.")
    return tensor.expand(len(x), *tensor.shape[-4:-3] or (1,), -1, -1, -1)
