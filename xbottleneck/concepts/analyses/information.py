"""Mutual information of a code, by the kernel estimate of Kolchinsky and Tracey (2017)."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from xbottleneck.base.checks import check_number
from xbottleneck.base.errors import DataError, NotApplicable
from xbottleneck.concepts.analyses.arrays import as_array, require_finite

_VALUES_AT_ONCE = 2**21


def mutual_information(code: Any, labels: Any = None, *, variance: float | None = None) -> float:
    """In bits, between a code with Gaussian noise added and its inputs, or else some labels.

    Memory grows with N, not with N². The estimate cannot pass log₂ N.

    Args:
        code: N×d, or N×k×m.
        labels: N class indices; or N×k concept values, for the mean over concepts. Rows with -1
            or NaN are left out.
        variance: Of the noise. By default the code's width over 100.
    """
    points = as_array(code, "code")
    if not points.size or not points.ndim:
        raise DataError(f"code must be N×d; got {points.shape}.")
    require_finite(points, "code")
    columns = np.empty((len(points), 0)) if labels is None else as_array(labels, "labels")
    if columns.ndim not in (1, 2) or len(columns) != len(points):
        raise DataError(f"labels must be N or N×k, with N = {len(points)}; got {columns.shape}.")
    flat, table = (torch.tensor(a.reshape(len(points), a[0].size)) for a in (points, columns))
    total, each = information(flat, table, variance)
    if labels is not None and each.isnan().all():
        raise NotApplicable("no label is known")
    return total if labels is None else float(each.nanmean())


def information(
    code: Tensor, labels: Tensor, variance: float | None = None
) -> tuple[float, Tensor]:
    """About the inputs, and about each of N×k columns of labels; NaN if one is all unknown."""
    variance = (
        code.shape[1] / 100 if variance is None else check_number("variance", variance, 1e-30)
    )
    code, known = code.double() - code.double().mean(0), labels >= 0
    values = labels.double().nan_to_num(-1).round()
    # Two columns for each concept. Classes are compared row by row, since there may be thousands.
    wide = (values > 1).any(0).nonzero().flatten().tolist()
    members = torch.cat([known, values == 1, values == 0], 1).double()
    everything, among_known, among_same = [], [], []
    for rows in torch.arange(len(code)).split(max(1, _VALUES_AT_ONCE // len(code))):
        kernel = torch.cdist(code[rows], code).square_().div_(-2 * variance).exp_()
        kernel[torch.arange(len(rows)), rows] = 1
        of_known, of_yes, of_no = (kernel @ members / members.sum(0)).tensor_split(3, dim=1)
        same = torch.where(values[rows] == 1, of_yes, of_no)
        for column in wide:
            alike = values[rows, column, None] == values[:, column]
            same[:, column] = (kernel * alike).sum(1) / alike.sum(1)
        everything.append(kernel.mean(1))
        among_known.append(of_known)
        among_same.append(same)
    gain = (torch.cat(among_same) / torch.cat(among_known)).log2().masked_fill(~known, torch.nan)
    return max(0.0, float(-torch.cat(everything).log2().mean())), gain.nanmean(0)
