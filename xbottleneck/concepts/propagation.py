"""Propagating an intervention to the concepts that were not corrected.

Concepts go together, because they depend on the class. So a correction is evidence about the class,
and through it about the other concepts. Bayes' rule updates the model's own class probabilities
with the corrections. Each concept's odds are then multiplied by the change in what those
probabilities lead one to expect of it. That keeps what the image showed. The head's class layer
then runs as usual, so the prediction still comes from the concepts.
"""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from xbottleneck.concepts.heads import Bottleneck, Encoding, is_corrected
from xbottleneck.data.schema import SlotLayout
from xbottleneck.models.task import UNKNOWN_CLASS, Task, columns

# The assumed share of corrections that are wrong. Without it, one slip would rule out the class.
ANSWER_ERROR = 0.05
# No value is taken to be impossible for a class.
_SMOOTHING = 0.02


def count_rates(
    layout: SlotLayout, task: Task, n_classes: int, labels: Tensor, concepts: Tensor
) -> Tensor:
    """D×K×n×v: the probability of each concept's values, given each option of each decision.

    Every class also gets one imagined example with the overall rates, so that a rare class has
    rates near those, and a class with no example has exactly those.
    """
    options = task.by_decision(torch.zeros(n_classes)).shape[1]
    real, labels = layout.real.cpu(), columns(labels).long()
    uniform = real / real.sum(1, keepdim=True)
    values = layout.grid(concepts.float()) if len(concepts) else torch.zeros(0, *real.shape)
    values = values.masked_fill(values.isnan().any(2, keepdim=True), 0)
    overall = functional.normalize(values.sum(0) + uniform, p=1, dim=1)
    counts = overall.repeat(labels.shape[1], options, 1, 1)
    for own, column in zip(counts, labels.T, strict=True):
        own.index_add_(0, column[column != UNKNOWN_CLASS], values[column != UNKNOWN_CLASS])
    return functional.normalize(counts, p=1, dim=3).lerp(uniform, _SMOOTHING)


@dataclass(frozen=True, eq=False)
class Propagation:
    """Calling it updates an `Encoding` for some corrections.

    Attributes:
        rates: From `count_rates`.
    """

    head: Bottleneck
    task: Task
    rates: Tensor

    @property
    def answer_rates(self) -> Tensor:
        """D×K×n×v: the probability of each answer, from a person who is sometimes wrong."""
        real, rates = self.head.layout.real, self.rates.float()
        wrong = (1 - rates) * real / (real.sum(1, keepdim=True) - 1)
        return rates.lerp(wrong, ANSWER_ERROR)

    def evidence(self, corrections: Tensor) -> Tensor:
        """B×n×D×K: the log-likelihood of each concept's correction, or 0 where there is none."""
        layout, corrections = self.head.layout, corrections.float()
        # The values that a partial correction leaves open are equally likely answers.
        answers = layout.grid(layout.correct(torch.zeros_like(corrections), corrections))
        chances = torch.einsum("bnv,dknv->bndk", answers, self.answer_rates).float()
        return chances.log() * is_corrected(layout, corrections)[..., None, None]

    def total_evidence(self, corrections: Tensor) -> Tensor:
        """B×D×K: `evidence` summed over the concepts. Whole answers need only one product."""
        layout = self.head.layout
        if not torch.compiler.is_compiling():
            answers = layout.grid(corrections.float()).nan_to_num(0.0)
            is_whole = (answers.amax(2) == 1) == is_corrected(layout, corrections)
            if is_whole.all():
                logs = self.answer_rates.log().where(layout.real, 0)
                return torch.einsum("bnv,dknv->bdk", answers, logs).float()
        return self.evidence(corrections).sum(1)

    def shifts(self, own_logits: Tensor, evidence: Tensor) -> Tensor:
        """B×R×k changes to the concept logits, for R totals of `evidence` about each input.

        Args:
            own_logits: B×classes, with no corrections.
            evidence: B×R×D×K.
        """
        prior = self.task.by_decision(own_logits.float())[:, None]

        def expected(logits: Tensor) -> Tensor:
            rates = torch.einsum("brdk,dknv->brdnv", logits.softmax(3), self.rates.float())
            return rates.float().clamp(min=1e-12).log().sum(2)

        change = expected(prior + evidence) - expected(prior)
        slots = self.head.layout.slots((change - change[..., :1]).flatten(0, 1))
        return slots.view(-1, evidence.shape[1], slots.shape[1])

    def __call__(
        self, encoding: Encoding, corrections: Tensor, own_logits: Tensor | None = None
    ) -> Encoding:
        """``own_logits`` are the class logits with no corrections, if they are known already."""
        own_logits = self.head.classify(encoding) if own_logits is None else own_logits
        shifts = self.shifts(own_logits, self.total_evidence(corrections)[:, None])[:, 0]
        return Encoding(encoding.logits + shifts.to(encoding.logits.dtype), encoding.state)


def propagated(
    encoding: Encoding, corrections: Tensor | None, propagation: Propagation | None
) -> Encoding:
    """The encoding that the head's second half reads under some corrections."""
    if corrections is None or propagation is None:
        return encoding
    return propagation(encoding, corrections)
