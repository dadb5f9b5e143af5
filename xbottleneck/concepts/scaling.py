"""Scaling a frozen backbone's features for a head, and finding the noise in them.

The noise is whatever variation the classes and the concepts do not explain, such as pose and
background. A wide head overfits to it within a few epochs. So `fit` can whiten the features by the
noise's covariance, damp the directions that hold little else, and add more of it in training.
"""

import torch
from torch import Tensor, nn

_MOST_DEVIATIONS = 2.0
# These were chosen on the validation splits of 200 species and of blood cells. The noise's
# covariance is shrunk towards the identity, as if by this many more rows for each feature.
_IMAGINED_ROWS = 4
# A direction is halved if its signal has this variance, in units of the noise's. None is removed,
# since it may still hold something that a linear fit misses.
_WEAK_SIGNAL, _LEAST_GAIN = 0.2, 0.2
# The noise's standard deviation in a direction that is kept in full.
_SCALE = 0.6


def noise_in(features: Tensor, known: Tensor) -> Tensor:
    """N×D leave-one-out residuals of a ridge regression of centred features on N×m known values.

    Unknown values are NaN, and count as their column's mean.
    """
    known = (known - known.nanmean(0)).nan_to_num(0.0).double()
    weights = torch.linalg.solve(known.T @ known + torch.eye(known.shape[1]), known.T)
    leverage = (known * weights.T).sum(1, keepdim=True).float()
    return (features - known.float() @ (weights.float() @ features)) / (1 - leverage)


class Scaler(nn.Module):
    """Standardises each feature, and may then whiten them. It is the identity until fitted."""

    mean: Tensor
    spread: Tensor
    whitener: Tensor | None

    def __init__(self, width: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(width))
        self.register_buffer("spread", torch.ones(width))
        self.register_buffer("whitener", None)

    def fit(self, features: Tensor) -> None:
        spread, mean = torch.std_mean(features, dim=0, correction=0)
        # A feature that hardly varies in training must not be magnified on a later image.
        floor = 0.1 * spread[spread > 0].median().nan_to_num(10.0)
        self.mean.copy_(mean)
        self.spread.copy_(spread.clamp(min=floor))

    def whiten(self, standardised: Tensor, noise: Tensor) -> None:
        """Fit the second step to N×D features, and to the result of `noise_in` for them."""
        covariance = (noise.T @ noise / len(noise)).double()
        variances, directions = torch.linalg.eigh(covariance)
        imagined = _IMAGINED_ROWS * noise.shape[1]
        shrinkage = imagined / (imagined + len(noise))
        variances = variances.lerp(variances.mean().clamp(min=1e-3), shrinkage)
        whitener = (directions * variances.rsqrt() @ directions.T).float()
        signal = (standardised - noise) @ whitener
        strengths, directions = torch.linalg.eigh((signal.T @ signal / len(signal)).double())
        gains = (strengths / (strengths + _WEAK_SIGNAL)).clamp(min=_LEAST_GAIN)
        damping = (directions * gains @ directions.T).float()
        self.whitener = (_SCALE * whitener @ damping).to(self.mean)

    def forward(self, features: Tensor) -> Tensor:
        scaled = (features - self.mean) / self.spread
        return scaled if self.whitener is None else scaled @ self.whitener


def bounded(scaled: Tensor) -> Tensor:
    """Shrink standardised …×width features where their root mean square is unusually large.

    A place looks much the same in every training image. Where it is not found, its features can be
    hundreds of standard deviations from the mean, and would then outweigh any correction.
    """
    excess = scaled.float().square().mean(-1, keepdim=True) / _MOST_DEVIATIONS**2
    return scaled * excess.clamp(min=1).rsqrt().to(scaled.dtype)
