"""A concept embedding head that trains on sequences of corrections, and learns what to ask."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

import xbottleneck as xb

_SHUT = -1e9


class InterventionAware(xb.ConceptEmbedding):
    """In each step of training it asks a few questions, and learns from where they lead.

    Args:
        embedding_size: As for a CEM.
        questions: How many it asks in a row. Each is about one group of concepts.
        policy_weight: Of the loss for not asking what an oracle would.
        width: Of the policy's hidden layer.
    """

    members: Tensor

    def __init__(
        self,
        in_features: int,
        concepts: xb.Concepts,
        n_classes: int,
        embedding_size: int = 16,
        questions: int = 3,
        policy_weight: float = 1.0,
        width: int = 128,
    ) -> None:
        super().__init__(in_features, concepts, n_classes, embedding_size)
        for name, value in (("questions", questions), ("width", width)):
            if not isinstance(value, int) or value < 1:
                raise xb.UsageError(f"{name} must be a whole number of at least 1; got {value!r}.")
        groups = [concept.group for concept in concepts for _ in concept.slots]
        members = torch.tensor(
            [[own == group for own in groups] for group in dict.fromkeys(groups)]
        )
        self.register_buffer("members", members.float(), persistent=False)
        self.questions, self.policy_weight = min(questions, len(members)), policy_weight
        slots = len(groups)
        self.policy = nn.Sequential(
            nn.Linear(self.code_width + 2 * slots, width), nn.LeakyReLU(), nn.Linear(width, slots)
        )

    def class_parameters(self) -> Iterator[nn.Parameter]:
        yield from super().class_parameters()
        yield from self.policy.parameters()

    def scores(self, encoding: xb.Encoding, corrections: Tensor) -> Tensor:
        """B×k: how much each slot is worth asking about. A question's slots add up."""
        chances = self.layout.correct(encoding.logits, corrections)
        state = [
            self.code(encoding, corrections),
            4 * chances * (1 - chances),
            ~corrections.isnan(),
        ]
        return self.policy(torch.cat([part.detach().to(chances) for part in state], 1))

    def loss(self, encoding: xb.Encoding, labels: Tensor, concepts: Tensor, task: Any) -> Tensor:
        if type(self.predictor) is not nn.Linear or labels.ndim > 1:
            raise xb.UsageError("The intcem head needs a linear predictor, and one class an image.")
        members, weight = self.members.to(encoding.logits), self.predictor.weight
        has_answer = ((~concepts.isnan()).to(members) @ members.T > 0) & (labels >= 0)[:, None]
        # Under a linear layer, each answer adds the same to the logits whatever came before.
        change = self.code(encoding, concepts) - self.code(encoding, None)
        slots = (
            one.unflatten(1, (-1, self.slot_width)) for one in (change.detach(), weight.detach())
        )
        moves = members @ torch.einsum("bkm,ckm->bkc", *slots).to(members)

        def given(asked: Tensor) -> Tensor:
            return concepts.masked_fill(asked.to(members) @ members == 0, torch.nan)

        # A person may have made some corrections already, but mostly few.
        asked = torch.rand(has_answer.shape) < torch.rand(len(labels), 1).square() / 2
        asked, total = asked.to(labels.device), encoding.logits.new_zeros(())
        start, truth = self.classify(encoding).detach(), labels.clamp(min=0)[:, None, None]
        for _ in range(self.questions):
            is_open = has_answer & ~asked
            after = (start + (moves * asked[..., None]).sum(1))[:, None] + moves
            own = after.gather(2, truth.expand(-1, len(members), 1))
            odds = own[..., 0] - after.scatter(2, truth.expand_as(own), _SHUT).logsumexp(2)
            oracle = odds.masked_fill(~is_open, _SHUT).argmax(1)
            scores = (self.scores(encoding, given(asked)) @ members.T).float()
            scores = scores.masked_fill(~is_open, _SHUT)
            misses = functional.cross_entropy(scores, oracle, reduction="none") * is_open.any(1)
            total = total + self.policy_weight * misses.sum() / self.questions
            drawn = torch.multinomial(scores.detach().softmax(1).cpu(), 1).to(labels.device)
            asked = asked.scatter(1, drawn, True)
        return total + task.loss(self.classify(encoding, given(asked)).float(), labels)


def learned(inquiry: xb.Inquiry) -> Tensor:
    """The question that the intcem head has learnt to ask."""
    if not isinstance(inquiry.head, InterventionAware):
        raise xb.UsageError('The policy "intcem" needs a model with the head "intcem".')
    scores = inquiry.head.scores(inquiry.encoding, inquiry.corrections)
    return scores @ inquiry.questions.slots.to(scores).T


@xb.hookimpl
def register_bottlenecks(register: xb.Register) -> None:
    register("intcem", InterventionAware)


@xb.hookimpl
def register_policies(register: xb.Register) -> None:
    register("intcem", lambda: learned)
