"""What a policy is shown when it chooses the next concept to ask a person about."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch
from torch import Tensor

from xbottleneck.base import choices
from xbottleneck.base.choices import ChoiceLike
from xbottleneck.base.errors import PluginError, UsageError, blaming
from xbottleneck.base.names import quote
from xbottleneck.concepts.heads.base import Bottleneck, Encoding
from xbottleneck.concepts.questions import Questions
from xbottleneck.data.task import Task

# Small enough to stay in a CPU's caches.
_VALUES_AT_ONCE = 2**19


def logits_under(head: Bottleneck, encoding: Encoding, rows: Tensor, corrections: Tensor) -> Tensor:
    """R×classes, for R rows of an encoding, which may repeat, under R×k corrections."""
    size, state = max(1, _VALUES_AT_ONCE // head.code_width), encoding.state
    parts = [
        head.classify(Encoding(encoding.logits[r], None if state is None else state[r]), given)
        for r, given in zip(rows.split(size), corrections.split(size), strict=True)
    ]
    return torch.cat(parts).float()


@dataclass(frozen=True, eq=False)
class Inquiry:
    """B inputs, part of the way through being corrected. A policy returns B×q scores for it.

    Attributes:
        questions: Their ``names``, and q×k ``slots``.
        open: B×q: true for those that may still be asked.
        corrections: B×k: the answers so far, and NaN elsewhere.
        generator: A seeded source of chance, on the CPU.
        task: Its ``probabilities(logits)`` suit one class and many labels alike.
    """

    head: Bottleneck
    encoding: Encoding
    questions: Questions
    open: Tensor
    corrections: Tensor
    generator: torch.Generator
    truth: tuple[Tensor, Tensor] | None = None
    task: Task = field(default_factory=Task)

    @property
    def logits(self) -> Tensor:
        """B×classes, under the answers so far."""
        return self.head.classify(self.encoding, self.corrections).float()

    @property
    def concept_probs(self) -> Tensor:
        """B×k, under the answers so far."""
        return self.head.layout.correct(self.encoding.logits.float(), self.corrections)

    @property
    def answers(self) -> Tensor:
        """B×k: what the person will say. Only an oracle should look."""
        return self._known()[0]

    @property
    def labels(self) -> Tensor:
        """B true classes, or B×C labels. Only an oracle should look."""
        return self._known()[1]

    def _known(self) -> tuple[Tensor, Tensor]:
        if self.truth is None:
            raise UsageError("This policy needs the true answers, so it works only in a curve.")
        return self.truth

    def logits_if(self, answers: Tensor) -> Tensor:
        """B×q×classes: the logits if each open question, alone, got its part of B×k answers."""
        rows, asked = self.open.nonzero(as_tuple=True)
        slots = self.questions.slots.to(answers.device)[asked] & self.corrections.isnan()[rows]
        given = torch.where(slots, answers[rows], self.corrections[rows])
        logits = self.logits[:, None].repeat(1, len(self.questions), 1)
        logits[rows, asked] = logits_under(self.head, self.encoding, rows, given)
        return logits


class Policy(Protocol):
    """What a policy's factory returns. The highest score among the open questions is asked.

    One that suits many labels says so with the attribute ``many_labels = True``.
    """

    def __call__(self, inquiry: Inquiry, /) -> Tensor:
        """B×q scores."""
        ...


def policy_named(given: ChoiceLike) -> Callable[[Inquiry], Tensor]:
    """A function that gives the B questions that a registered policy would ask next."""
    choice = choices.choose("policies", given)
    name, policy = choice.name, choices.make("policies", choice)

    def choose(inquiry: Inquiry) -> Tensor:
        if inquiry.task.many_labels and not getattr(policy, "many_labels", False):
            raise UsageError(
                f"The policy {quote(name)} does not declare many_labels = True, so it may take the "
                'labels for rival classes. Choose another, such as "expected_change".'
            )
        with blaming(f"The policy {quote(name)}"):
            scores: Any = policy(inquiry)
        if not isinstance(scores, Tensor) or scores.shape != inquiry.open.shape:
            got = tuple(scores.shape) if isinstance(scores, Tensor) else type(scores).__name__
            raise PluginError(
                f"The policy {quote(name)} must give a score for each input and question, "
                f"{tuple(inquiry.open.shape)}; it gave {got}."
            )
        scores = scores.to(inquiry.open.device, torch.float32)
        if scores[inquiry.open].isnan().any():
            raise PluginError(f"The policy {quote(name)} gave a score of NaN.")
        return scores.nan_to_num().masked_fill(~inquiry.open, -torch.inf).argmax(1)

    return choose
