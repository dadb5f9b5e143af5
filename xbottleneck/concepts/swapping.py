"""What a model should answer when it is given another sample's concepts.

Demanding the other sample's class is right only where the concepts determine it. So the demand is
for any class that those concepts allow, and the image is left to choose among them. Where concepts
say nothing of the class, every class is allowed and nothing is demanded.
"""

import math

import torch
from sklearn.linear_model import LogisticRegression
from torch import Tensor

from xbottleneck.base.quiet import quiet_fitting
from xbottleneck.data.task import UNKNOWN_CLASS

_MOST_ROWS = 20_000
# A class is allowed in full if the concepts make it at least this likely, beside the likeliest.
_LIKELY_ENOUGH = 0.1


class AllowedClasses:
    """Logistic regression from true concepts to classes, refitted whenever its examples double.

    It is linear because, for one image, so is a head with a linear class layer.
    """

    def __init__(self, n_slots: int, n_classes: int) -> None:
        self._seen: list[tuple[Tensor, Tensor]] = []
        self._count = self._fitted_on = 0
        self._usual = torch.zeros(n_slots)
        self._weight, self._bias = torch.zeros(n_classes, n_slots), torch.zeros(n_classes)

    def learn(self, concepts: Tensor, labels: Tensor) -> None:
        if self._fitted_on >= _MOST_ROWS // 2:
            return
        known = (labels != UNKNOWN_CLASS).nonzero().flatten()
        known = known[:: max(1, math.ceil(len(known) / _MOST_ROWS))]
        self._seen.append((concepts[known].float().cpu(), labels[known].cpu()))
        self._count += len(known)
        if self._count > 2 * self._fitted_on:
            self._fit(*map(torch.cat, zip(*self._seen, strict=True)))

    def _fit(self, concepts: Tensor, labels: Tensor) -> None:
        self._fitted_on, classes = len(labels), labels.unique()
        if len(classes) < 2:
            return
        self._usual = concepts.nanmean(0).nan_to_num(0.5)
        with quiet_fitting():
            fitted = LogisticRegression(C=10, max_iter=200)
            fitted.fit(self._centred(concepts).numpy(), labels.numpy())
        # With two classes there is one row, for the second class against the first.
        rows = classes[-len(fitted.coef_) :]
        self._weight.zero_()[rows] = torch.from_numpy(fitted.coef_).float()
        self._bias.fill_(-math.inf)[classes] = 0.0
        self._bias[rows] = torch.from_numpy(fitted.intercept_).float()

    def _centred(self, concepts: Tensor) -> Tensor:
        return (concepts - self._usual.to(concepts)).nan_to_num(0.0)

    def __call__(self, concepts: Tensor, labels: Tensor) -> Tensor:
        """B×classes: the log of how far each class is allowed. A sample's own always is."""
        logits = self._centred(concepts) @ self._weight.to(concepts).T + self._bias.to(concepts)
        allowed = (logits - logits.amax(1, keepdim=True) - math.log(_LIKELY_ENOUGH)).clamp(-30, 0)
        own = torch.arange(len(self._bias), device=labels.device) == labels[:, None]
        return allowed.masked_fill(own, 0.0)
