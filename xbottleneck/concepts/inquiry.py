"""The effect of intervening on each concept, and the policies that choose the next question."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Protocol, cast

import torch
from torch import Tensor, nn
from torch.nn import functional

from xbottleneck.base import registry
from xbottleneck.base.errors import NotApplicable, PluginError, UsageError, blaming, check_choice
from xbottleneck.base.registry import ChoiceLike
from xbottleneck.base.text import quote
from xbottleneck.concepts.heads import Bottleneck, Encoding, one_hot_slots
from xbottleneck.concepts.propagation import Propagation, propagated
from xbottleneck.data.schema import Concepts
from xbottleneck.models.task import UNKNOWN_CLASS, Task, columns

# Small enough to stay in a CPU's caches.
_VALUES_AT_ONCE = 2**19
# The answers that `expected_change` draws, and the corrections that `term_table` is tested on.
_DRAWS, _TRIALS = 8, 8


@dataclass(frozen=True, eq=False)
class Questions:
    """The concepts or groups that a person can be asked about.

    They are sorted by name, so that all models of the same concepts number them alike.

    Attributes:
        names: The names of the q questions.
        of_concept: The index of the question that each of the n concepts belongs to.
        of_slot: The index of the question that each of the k slots belongs to.
    """

    names: list[str]
    of_concept: Tensor
    of_slot: Tensor

    @classmethod
    def of(cls, concepts: Concepts, by: str) -> "Questions":
        by_group = check_choice("by", by, ("group", "concept")) == "group"
        own = [concept.group if by_group else concept.name for concept in concepts]
        position = {name: at for at, name in enumerate(sorted(set(own)))}
        indices = torch.tensor([position[name] for name in own], dtype=torch.long)
        widths = torch.tensor([len(concept.slots) for concept in concepts], dtype=torch.long)
        return cls(list(position), indices, indices.repeat_interleave(widths))

    @cached_property
    def slots(self) -> Tensor:
        """q×k: the slots that each question's answer sets."""
        return torch.arange(len(self))[:, None] == self.of_slot

    def total(self, values: Tensor) -> Tensor:
        """B×n×… summed within each question: B×q×…."""
        room = values.new_zeros(len(values), len(self), *values.shape[2:])
        return room.index_add_(1, self.of_concept.to(values.device), values)

    def __len__(self) -> int:
        return len(self.names)


def logits_under(
    head: Bottleneck,
    encoding: Encoding,
    rows: Tensor,
    corrections: Tensor,
    propagation: Propagation | None = None,
) -> Tensor:
    """R×classes logits of R rows of an encoding, under R×k corrections. Rows may repeat."""
    size, state, parts = max(1, _VALUES_AT_ONCE // head.code_width), encoding.state, []
    own = None if propagation is None else head.classify(encoding)
    for some, given in zip(rows.split(size), corrections.split(size), strict=True):
        chosen = Encoding(encoding.logits[some], None if state is None else state[some])
        if propagation is not None and own is not None:
            chosen = propagation(chosen, given, own[some])
        parts.append(head.classify(chosen, given))
    return torch.cat(parts).float()


def slot_terms(head: Bottleneck, code: Tensor) -> Tensor:
    """B×k×classes: each slot's term in every logit. The class layer must be linear."""
    width = len(head.layout.owner) * head.slot_width
    weight = cast(nn.Linear, head.predictor).weight[:, :width].float()
    parts = (one.unflatten(1, (-1, head.slot_width)) for one in (code[:, :width].float(), weight))
    return torch.einsum("bkm,ckm->bkc", *parts)


def concept_terms(head: Bottleneck, code: Tensor) -> Tensor:
    """B×n×classes: the same for each concept."""
    slots = slot_terms(head, code)
    room = slots.new_zeros(len(code), len(head.layout.real), slots.shape[2])
    return room.index_add_(1, head.layout.owner, slots)


def moves_if(
    head: Bottleneck,
    encoding: Encoding,
    corrections: Tensor,
    given: Tensor,
    parts: Tensor,
    propagation: Propagation | None = None,
) -> Tensor:
    """B×parts×classes: the change in the logits if only one part of the concepts is answered.

    Args:
        given: The B×k corrections once every part is answered.
        parts: The index of the part that each of the n concepts belongs to.
    """
    parts, updated = parts.to(given.device), propagated(encoding, corrections, propagation)
    before = head.code(updated, corrections)
    now, count = head.predictor(before).float(), int(parts.max()) + 1
    moves, of_slot = now.new_zeros(len(now), count, now.shape[1]), parts[head.layout.owner]
    if type(head.predictor) is nn.Linear and propagation is None:
        # If the concepts' effects add up, one pass gives the change for every part. Correcting
        # half of the parts at once tests whether they do.
        terms, half = concept_terms(head, head.code(encoding, given) - before), parts % 2 == 0
        real = head.classify(encoding, given.where(half[head.layout.owner], corrections)).float()
        if _agrees(now + (terms * half[:, None]).sum(1), real, before.dtype):
            return moves.index_add_(1, parts, terms)
    elif type(head.predictor) is nn.Linear and propagation is not None:
        # The shortcut is tested on one part for each input.
        found = _propagated_moves(propagation, encoding, corrections, given, parts)
        rows = torch.arange(len(now), device=now.device)
        asked = found.abs().amax(2).argmax(1)
        own = given.where(of_slot == asked[:, None], corrections)
        real = logits_under(head, encoding, rows, own, propagation)
        if _agrees(now + found[rows, asked], real, before.dtype):
            return found
    pairs = torch.cartesian_prod(torch.arange(len(now)), torch.arange(count)).to(now.device)
    for rows, asked in (some.T for some in pairs.split(max(1, _VALUES_AT_ONCE // given.shape[1]))):
        own = given[rows].where(of_slot == asked[:, None], corrections[rows])
        moves[rows, asked] = logits_under(head, encoding, rows, own, propagation) - now[rows]
    return moves


def _propagated_moves(
    propagation: Propagation, encoding: Encoding, corrections: Tensor, given: Tensor, parts: Tensor
) -> Tensor:
    """`moves_if` for a head whose class logits are linear in each slot's probability."""
    head, layout, count = propagation.head, propagation.head.layout, int(parts.max()) + 1
    ends = (head.code(encoding, torch.full_like(given, value)) for value in (1.0, 0.0))
    slopes = slot_terms(head, torch.sub(*ends))
    before, after = map(propagation.evidence, (corrections, given))
    # The last part is no concept at all, which gives the present state.
    evidence = before.sum(1, keepdim=True).repeat(1, count + 1, 1, 1)
    evidence.index_add_(1, parts, after - before)
    logits = encoding.logits[:, None] + propagation.shifts(head.classify(encoding), evidence)
    is_asked = parts[layout.owner] == torch.arange(count + 1, device=parts.device)[:, None]
    each = given[:, None].where(is_asked, corrections[:, None])
    chances = layout.correct(logits.flatten(0, 1), each.flatten(0, 1)).view_as(logits)
    return ((chances[:, :-1] - chances[:, -1:]) @ slopes).float()


def _agrees(summed: Tensor, real: Tensor, dtype: torch.dtype) -> bool:
    """Whether logits that were summed from terms equal the real ones, up to rounding."""
    # In half precision, the model's own logits are rounded by more than the usual allowance.
    allowance = max(1e-4, 2 * torch.finfo(dtype).eps) * real.abs().max().clamp(min=10)
    return bool((summed - real).abs().max() <= allowance)


def value_moves(
    head: Bottleneck,
    encoding: Encoding,
    corrections: Tensor,
    propagation: Propagation | None = None,
) -> Tensor:
    """B×n×v×classes: the change in the logits if one concept is set to one value. Padding is 0."""
    layout, (count, width) = head.layout, head.layout.real.shape
    parts, moves = torch.arange(count, device=corrections.device), []
    for value in range(width):
        chosen = (layout.real.sum(1) - 1).clamp(max=value)
        answers = one_hot_slots(layout, chosen[None]).to(corrections).expand_as(corrections)
        moves.append(moves_if(head, encoding, corrections, answers, parts, propagation))
    return torch.stack(moves, 2) * layout.real[..., None]


@dataclass(frozen=True, eq=False)
class Inquiry:
    """The state of B inputs during a series of interventions. A policy gives B×q scores for it.

    If the model propagates corrections, `logits`, `concept_probs` and `logits_if` include that.

    Attributes:
        questions: The questions, with their ``names`` and their q×k ``slots``.
        open: B×q: true for the questions that may still be asked.
        corrections: B×k: the answers so far, and NaN elsewhere.
        generator: A seeded random generator, on the CPU.
        task: ``task.probabilities(logits)`` works for single-label and multi-label models.
    """

    head: Bottleneck
    encoding: Encoding
    questions: Questions
    open: Tensor
    corrections: Tensor
    generator: torch.Generator
    truth: tuple[Tensor, Tensor] | None = None
    task: Task = field(default_factory=Task)
    _propagation: Propagation | None = None

    @cached_property
    def _updated(self) -> Encoding:
        return propagated(self.encoding, self.corrections, self._propagation)

    @property
    def logits(self) -> Tensor:
        """The B×classes logits, under the answers so far."""
        return self.head.classify(self._updated, self.corrections).float()

    @property
    def concept_probs(self) -> Tensor:
        """The B×k concept probabilities, under the answers so far."""
        return self.head.layout.correct(self._updated.logits.float(), self.corrections)

    @property
    def answers(self) -> Tensor:
        """The B×k answers that the person will give. Only an oracle should use them."""
        return self._known()[0]

    @property
    def labels(self) -> Tensor:
        """The B true classes, or B×C true labels. Only an oracle should use them."""
        return self._known()[1]

    def _known(self) -> tuple[Tensor, Tensor]:
        if self.truth is None:
            raise UsageError("This policy needs the true answers, so it works only in a curve.")
        return self.truth

    def logits_if(self, answers: Tensor) -> Tensor:
        """B×q×classes: the logits if only one open question gets its part of the B×k answers."""
        now, parts = self.corrections, self.questions.of_concept
        given = now.where(~now.isnan(), answers)
        moves = moves_if(self.head, self.encoding, now, given, parts, self._propagation)
        return self.logits[:, None] + moves * self.open[..., None]


class Policy(Protocol):
    """An intervention policy. The open question with the highest score is asked next.

    A policy that supports multi-label models has the attribute ``many_labels = True``.
    """

    def __call__(self, inquiry: Inquiry, /) -> Tensor:
        """B×q scores."""
        ...


def policy_named(given: ChoiceLike) -> Callable[[Inquiry], Tensor]:
    """A function that gives the B questions that a registered policy would ask next."""
    choice = registry.choose("policies", given)
    name, policy = choice.name, registry.make("policies", choice)

    def choose(inquiry: Inquiry) -> Tensor:
        if inquiry.task.many_labels and not getattr(policy, "many_labels", False):
            raise UsageError(
                f"The policy {quote(name)} does not declare many_labels = True, so it may not suit "
                'a multi-label model. Choose another, such as "expected_change".'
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


def _for_any_task(policy: Any) -> Policy:
    policy.many_labels = True
    return policy


@_for_any_task
def random(inquiry: Inquiry) -> Tensor:
    """A random order. For one seed it is the same order for every model."""
    return torch.rand(inquiry.open.shape, generator=inquiry.generator)


@_for_any_task
def uncertain(inquiry: Inquiry) -> Tensor:
    """The summed entropy of each question's concepts."""
    layout = inquiry.head.layout
    entropy = torch.special.entr(layout.grid(inquiry.concept_probs).clamp(min=0)).sum(-1)
    return inquiry.questions.total(entropy)


@_for_any_task
def expected_change(inquiry: Inquiry) -> Tensor:
    """How far the class probabilities would move, averaged over the answers that the model expects.

    A group can have too many answers to list, so this uses importance sampling. Each concept's
    draws are stratified over a flattened distribution, so that unlikely answers are tried too.
    """
    layout, probabilities = inquiry.head.layout, inquiry.task.probabilities
    now = probabilities(inquiry.logits)[:, None]
    chances = layout.grid(inquiry.concept_probs).clamp(min=0)
    members = inquiry.questions.of_concept
    # The larger a group, the less each of its concepts can be flattened before weights explode.
    power = 1 - 0.75 / members.bincount()[members].to(chances).sqrt()
    tried = functional.normalize(chances ** power[:, None], p=1, dim=-1)
    shift = torch.rand(_DRAWS, len(power), generator=inquiry.generator).argsort(0).to(chances)
    changes, log_weights = [], []
    for level in (shift + 0.5) / _DRAWS:
        value = (tried.cumsum(-1) < level[:, None]).sum(-1, keepdim=True)
        answers = layout.slots(torch.zeros_like(chances).scatter_(2, value, 1.0))
        changes.append((probabilities(inquiry.logits_if(answers)) - now).abs().sum(2))
        ratios = (chances / tried).gather(2, value)[..., 0]
        log_weights.append(inquiry.questions.total(ratios.log()))
    return (torch.stack(changes) * torch.stack(log_weights).softmax(0)).sum(0)


@_for_any_task
def oracle(inquiry: Inquiry) -> Tensor:
    """How likely the true labels are after each answer: the most that one question can do."""
    logits = inquiry.task.by_decision(inquiry.logits_if(inquiry.answers))
    labels = columns(inquiry.labels)[:, None]
    true = functional.one_hot(labels.clamp(min=0), logits.shape[3]).bool()
    odds = (logits * true).sum(3) - logits.masked_fill(true, -torch.inf).logsumexp(3)
    return inquiry.task.truth_score(odds, labels != UNKNOWN_CLASS)


def term_table(head: Bottleneck, encoding: Encoding) -> Tensor:
    """For one input, n×(1+v)×classes: each concept's term as predicted, then under each value.

    A plugin's head may mix its concepts, so the table is tested on random sets of corrections.
    """
    layout, predictor = head.layout, head.predictor
    if type(predictor) is not nn.Linear:
        raise NotApplicable("its class layer is not linear")
    (n, v), device = layout.real.shape, layout.owner.device
    counts = layout.real.sum(1)

    def corrections(picks: Tensor) -> Tensor:
        """R×k from R×n, where 0 leaves a concept alone and 1 is its first value."""
        values = one_hot_slots(layout, (picks - 1).clamp(min=0))
        return values.masked_fill(picks[:, layout.owner] == 0, torch.nan)

    picks = torch.arange(v + 1, device=device)[:, None].minimum(counts)
    codes = torch.cat([head.code(encoding, given[None]) for given in corrections(picks)])
    table = concept_terms(head, codes).transpose(0, 1).contiguous()

    draws = torch.randint(2**31, (_TRIALS, n), generator=torch.Generator().manual_seed(0))
    picks = draws.to(device) % (counts + 1)
    changes = (table - table[:, :1])[torch.arange(n, device=device), picks].sum(1)
    real = logits_under(head, encoding, picks.new_zeros(_TRIALS), corrections(picks))
    own = head.classify(encoding)
    if not _agrees(own.float() + changes, real, own.dtype):
        raise NotApplicable("the effects of its concepts do not add up")
    return table.cpu()


def propagation_link(head: Bottleneck, encoding: Encoding, table: Tensor) -> str:
    """How one input's class logits follow the concepts that were not corrected, for the page.

    The answer is what their terms are linear in: ``"probability"``, ``"choice"`` (the likeliest
    value) or ``"logit"``. Each is tested on random changes to the concept logits.

    Args:
        table: The input's `term_table`.
    """
    layout = head.layout
    generator, rows = torch.Generator().manual_seed(0), layout.owner.new_zeros(_TRIALS)
    shifts = 4 * torch.randn(_TRIALS, len(layout.owner), generator=generator)
    logits = encoding.logits + shifts.to(encoding.logits)
    real = head.classify(Encoding(logits, None if encoding.state is None else encoding.state[rows]))
    terms, own = table[:, 1:].to(real.device), head.classify(encoding).float()
    guesses = {"logit": (logits - encoding.logits).float() @ logit_slopes(head, encoding)}
    for name, link in (("probability", lambda chances: chances), ("choice", layout.harden)):
        after, before = (
            layout.grid(link(layout.probabilities(one))) for one in (logits, encoding.logits)
        )
        guesses[name] = (after - before).flatten(1).float() @ terms.flatten(0, 1)
    for name in ("probability", "choice", "logit"):
        if _agrees(own + guesses[name], real.float(), real.dtype):
            return name
    raise NotApplicable("its head is not linear in the concepts that a correction updates")


def logit_slopes(head: Bottleneck, encoding: Encoding) -> Tensor:
    """k×classes: how one input's class logits change when a slot's logit rises by one."""
    raised = Encoding(encoding.logits + 1, encoding.state)
    return slot_terms(head, head.code(raised, None) - head.code(encoding, None))[0]
