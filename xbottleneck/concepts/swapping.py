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
from xbottleneck.data.task import UNKNOWN_CLASS, columns

_MOST_ROWS = 20_000
# A class is allowed in full if the concepts make it at least this likely, beside the likeliest.
_LIKELY_ENOUGH = 0.1


class AllowedClasses:
    """Logistic regression from true concepts to classes, refitted whenever its examples double.

    It is linear because, for one image, so is a head with a linear class layer. There is one for
    each of the task's D decisions among K options.
    """

    def __init__(self, n_slots: int, decisions: int, options: int) -> None:
        self._seen: list[tuple[Tensor, Tensor]] = []
        self._count = self._fitted_on = 0
        self._usual = torch.zeros(n_slots)
        self._weight = torch.zeros(decisions, options, n_slots)
        self._bias = torch.zeros(decisions, options)

    def learn(self, concepts: Tensor, labels: Tensor) -> None:
        if self._fitted_on >= _MOST_ROWS // 2:
            return
        labels = columns(labels)
        known = (labels != UNKNOWN_CLASS).any(1).nonzero().flatten()
        known = known[:: max(1, math.ceil(len(known) / _MOST_ROWS))]
        self._seen.append((concepts[known].float().cpu(), labels[known].cpu()))
        self._count += len(known)
        if self._count > 2 * self._fitted_on:
            concepts, labels = map(torch.cat, zip(*self._seen, strict=True))
            self._fitted_on, self._usual = len(labels), concepts.nanmean(0).nan_to_num(0.5)
            centred = self._centred(concepts)
            for at, column in enumerate(labels.T):
                self._fit(at, centred[column != UNKNOWN_CLASS], column[column != UNKNOWN_CLASS])

    def _fit(self, decision: int, centred: Tensor, labels: Tensor) -> None:
        weight, bias, classes = self._weight[decision], self._bias[decision], labels.unique()
        if len(classes) < 2:
            return
        with quiet_fitting():
            fitted = LogisticRegression(C=10, max_iter=200).fit(centred.numpy(), labels.numpy())
        # With two classes there is one row, for the second class against the first.
        rows = classes[-len(fitted.coef_) :]
        weight.zero_()[rows] = torch.from_numpy(fitted.coef_).float()
        bias.fill_(-math.inf)[classes] = 0.0
        bias[rows] = torch.from_numpy(fitted.intercept_).float()

    def _centred(self, concepts: Tensor) -> Tensor:
        return (concepts - self._usual.to(concepts)).nan_to_num(0.0)

    def __call__(self, concepts: Tensor, labels: Tensor) -> Tensor:
        """B×D×K: the log of how far each option is allowed. A sample's own always is."""
        logits = self._centred(concepts) @ self._weight.flatten(0, 1).to(concepts).T
        logits = logits.unflatten(1, self._bias.shape) + self._bias.to(concepts)
        allowed = (logits - logits.amax(2, keepdim=True) - math.log(_LIKELY_ENOUGH)).clamp(-30, 0)
        own = torch.arange(logits.shape[2], device=labels.device) == columns(labels)[..., None]
        return allowed.masked_fill(own, 0.0)
