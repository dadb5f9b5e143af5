"""Arrays as users pass them to the measures that take no model."""

from typing import Any

import numpy as np
import torch

from xbottleneck.base.errors import DataError, first_line


def as_array(values: Any, name: str) -> np.ndarray:
    """In double precision if it was, and otherwise in single."""
    if isinstance(values, torch.Tensor):
        values = values.detach().cpu()
        values = values if values.dtype == torch.float64 else values.float()
    try:
        array = np.asarray(values)
        return array.astype(np.float64 if array.dtype == np.float64 else np.float32, copy=False)
    except (TypeError, ValueError) as error:
        raise DataError(f"{name} must be an array of numbers ({first_line(error)}).") from error


def require_finite(values: np.ndarray, name: str) -> None:
    if not np.isfinite(values).all():
        raise DataError(f"There is a NaN or an infinity in {name}.")
