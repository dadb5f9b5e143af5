"""The built-in policies. Each scores every question, and the highest open one is asked."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from xbottleneck.concepts.inquiry import Inquiry, Policy
from xbottleneck.data.task import UNKNOWN_CLASS, columns

_DRAWS = 8


def _for_any_task(policy: Any) -> Policy:
    policy.many_labels = True
    return policy


@_for_any_task
def random(inquiry: Inquiry) -> Tensor:
    """Any order. For one seed it is the same order for every model."""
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

    A group can have too many answers to list, so a few are drawn. Each concept's draws are spread
    evenly over a flattened distribution and weighted back, so that unlikely answers are tried too.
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
        log_weights.append(
            inquiry.questions.total((chances / tried).gather(2, value)[..., 0].log())
        )
    return (torch.stack(changes) * torch.stack(log_weights).softmax(0)).sum(0)


@_for_any_task
def oracle(inquiry: Inquiry) -> Tensor:
    """How likely the truth is after each answer: the most that one question can do."""
    logits = inquiry.task.by_decision(inquiry.logits_if(inquiry.answers))
    labels = columns(inquiry.labels)[:, None]
    true = functional.one_hot(labels.clamp(min=0), logits.shape[3]).bool()
    odds = (logits * true).sum(3) - logits.masked_fill(true, -torch.inf).logsumexp(3)
    if not inquiry.task.many_labels:
        return odds[..., 0]  # they stay apart where the probabilities would all round to 1
    return (functional.logsigmoid(odds) * (labels != UNKNOWN_CLASS)).sum(2)
