"""Which classes a set of concepts allows, for the swap term of the loss.

Demanding the other sample's class is right only where the concepts determine it. So the demand is
for any class that those concepts allow, and the image is left to choose among them. Where concepts
say nothing of the class, every class is allowed and nothing is demanded.
"""

import math

import torch
from sklearn.linear_model import LogisticRegression
from torch import Tensor, nn

from xbottleneck.base.quiet import quiet_fitting
from xbottleneck.models.task import UNKNOWN_CLASS, columns

_MOST_ROWS = 20_000
_MOST_FROM_BATCHES = 8192
# A class is allowed in full if the concepts make it at least this likely, beside the likeliest.
_LIKELY_ENOUGH = 0.1
# The bias of a class that has no example. It is finite so that a moving average can take it.
_UNSEEN = -1e4


class AllowedClasses(nn.Module):
    """Logistic regression from true concepts to classes.

    It is linear because, for one image, so is a head with a linear class layer. There is one for
    each of the task's D decisions among K options. All that it learns is in buffers of a fixed
    size, so that a run can be resumed from its ``state_dict``.

    Args:
        from_batches: Whether to keep examples for `learn`.
    """

    usual: Tensor
    weight: Tensor
    bias: Tensor
    concepts: Tensor
    labels: Tensor
    counts: Tensor

    def __init__(self, n_slots: int, decisions: int, options: int, from_batches: bool) -> None:
        super().__init__()
        room = _MOST_FROM_BATCHES * from_batches
        self.register_buffer("usual", torch.zeros(n_slots))
        self.register_buffer("weight", torch.zeros(decisions, options, n_slots))
        self.register_buffer("bias", torch.zeros(decisions, options))
        self.register_buffer("concepts", torch.zeros(room, n_slots))
        self.register_buffer("labels", torch.zeros(room, decisions, dtype=torch.int32))
        # How many examples it holds, and how many it was last fitted on.
        self.register_buffer("counts", torch.zeros(2, dtype=torch.long))

    def learn(self, concepts: Tensor, labels: Tensor) -> None:
        """Keep a batch while there is room, and fit again whenever the examples have doubled."""
        count, fitted_on = self.counts.tolist()
        new = _labelled(labels)[: len(self.labels) - count]
        if not len(new):
            return
        end = count + len(new)
        self.concepts[count:end].copy_(concepts[new])
        self.labels[count:end].copy_(columns(labels)[new])
        self.counts[0] = end
        if end > 2 * fitted_on or end == len(self.labels):
            self.counts[1] = end
            self.fit(self.concepts[:end], self.labels[:end])

    def fit(self, concepts: Tensor, labels: Tensor) -> None:
        known = _labelled(labels)
        known = known[:: max(1, math.ceil(len(known) / _MOST_ROWS))]
        concepts, labels = concepts[known].float().cpu(), columns(labels)[known].long().cpu()
        self.usual.copy_(concepts.nanmean(0).nan_to_num(0.5))
        centred = self._centred(concepts)
        for at, column in enumerate(labels.T):
            self._fit(at, centred[column != UNKNOWN_CLASS], column[column != UNKNOWN_CLASS])

    def _fit(self, decision: int, centred: Tensor, labels: Tensor) -> None:
        if len(classes := labels.unique()) < 2:
            return
        with quiet_fitting():
            fitted = LogisticRegression(C=10, max_iter=200).fit(centred.numpy(), labels.numpy())
        weight, bias = torch.zeros(self.weight.shape[1:]), torch.full(self.bias.shape[1:], _UNSEEN)
        # With two classes there is one row, for the second class against the first.
        rows = classes[-len(fitted.coef_) :]
        weight[rows], bias[classes] = torch.from_numpy(fitted.coef_).float(), 0.0
        bias[rows] = torch.from_numpy(fitted.intercept_).float()
        self.weight[decision].copy_(weight)
        self.bias[decision].copy_(bias)

    def _centred(self, concepts: Tensor) -> Tensor:
        return (concepts - self.usual.to(concepts)).nan_to_num(0.0)

    def forward(self, concepts: Tensor, labels: Tensor) -> Tensor:
        """B×D×K: the log of how far each option is allowed. A sample's own always is."""
        logits = self._centred(concepts) @ self.weight.flatten(0, 1).to(concepts).T
        logits = logits.unflatten(1, self.bias.shape) + self.bias.to(concepts)
        allowed = (logits - logits.amax(2, keepdim=True) - math.log(_LIKELY_ENOUGH)).clamp(-30, 0)
        own = torch.arange(logits.shape[2], device=labels.device) == columns(labels)[..., None]
        return allowed.masked_fill(own, 0.0)


def _labelled(labels: Tensor) -> Tensor:
    return (columns(labels) != UNKNOWN_CLASS).any(1).nonzero().flatten()
