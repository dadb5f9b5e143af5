"""What a policy is shown when it chooses the next concept to ask a person about."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Protocol, cast

import torch
from torch import Tensor, nn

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


def concept_terms(head: Bottleneck, code: Tensor) -> Tensor:
    """B×n×classes: each concept's term in every logit. The class layer must be linear."""
    layout, width = head.layout, len(head.layout.owner) * head.slot_width
    weight = cast(nn.Linear, head.predictor).weight[:, :width].float()
    parts = (one.unflatten(1, (-1, head.slot_width)) for one in (code[:, :width].float(), weight))
    slots = torch.einsum("bkm,ckm->bkc", *parts)
    return slots.new_zeros(len(code), len(layout.real), len(weight)).index_add_(
        1, layout.owner, slots
    )


def moves_if(
    head: Bottleneck, encoding: Encoding, corrections: Tensor, answers: Tensor, parts: Tensor
) -> Tensor:
    """B×parts×classes: how the logits move if one part of the concepts alone takes its answers.

    Args:
        parts: n: the part that each concept belongs to.
    """
    given, parts = corrections.where(~corrections.isnan(), answers), parts.to(answers.device)
    before, after = head.code(encoding, corrections), head.code(encoding, given)
    now, count = head.predictor(before).float(), int(parts.max()) + 1
    moves = now.new_zeros(len(now), count, now.shape[1])
    if type(head.predictor) is nn.Linear:
        # If a head keeps its concepts apart, one pass gives every part's move. Half of them show
        # whether it does.
        terms, half = concept_terms(head, after - before), parts % 2 == 0
        real = head.classify(encoding, given.where(half[head.layout.owner], corrections)).float()
        allowance = max(1e-4, 2 * torch.finfo(before.dtype).eps) * real.abs().max().clamp(min=10)
        if (now + (terms * half[:, None]).sum(1) - real).abs().max() <= allowance:
            return moves.index_add_(1, parts, terms)
    pairs = torch.cartesian_prod(torch.arange(len(now)), torch.arange(count)).to(now.device)
    for rows, asked in (some.T for some in pairs.split(max(1, _VALUES_AT_ONCE // given.shape[1]))):
        own = given[rows].where(parts[head.layout.owner] == asked[:, None], corrections[rows])
        moves[rows, asked] = logits_under(head, encoding, rows, own) - now[rows]
    return moves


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
        moves = moves_if(
            self.head, self.encoding, self.corrections, answers, self.questions.of_concept
        )
        return self.logits[:, None] + moves * self.open[..., None]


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
