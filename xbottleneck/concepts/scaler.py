"""Standardising features, so that one set of defaults suits every backbone."""

import torch
from torch import Tensor, nn

_MOST_DEVIATIONS = 2.0


class Scaler(nn.Module):
    """Subtracts each feature's mean and divides by its spread. It starts as the identity."""

    mean: Tensor
    spread: Tensor

    def __init__(self, width: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(width))
        self.register_buffer("spread", torch.ones(width))

    def fit(self, features: Tensor) -> None:
        spread, mean = torch.std_mean(features, dim=0, correction=0)
        # A feature that is all but silent in training must not shout on a later image.
        floor = 0.1 * spread[spread > 0].median().nan_to_num(10.0)
        self.mean.copy_(mean)
        self.spread.copy_(spread.clamp(min=floor))

    def forward(self, features: Tensor) -> Tensor:
        return (features - self.mean) / self.spread


def bounded(scaled: Tensor) -> Tensor:
    """Standardised …×width features, shrunk where their root mean square is unusually large.

    A place looks much the same in every training image. Where it is missed, its features can be
    hundreds of deviations out, and would then outweigh any correction.
    """
    excess = scaled.float().square().mean(-1, keepdim=True) / _MOST_DEVIATIONS**2
    return scaled * excess.clamp(min=1).rsqrt().to(scaled.dtype)
