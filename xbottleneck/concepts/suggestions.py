"""What a person could do next with one explanation: answer a question, or change the class."""

import torch
from torch import Tensor
from torch.nn import functional

from xbottleneck.base.choices import ChoiceLike
from xbottleneck.concepts.heads.base import Encoding
from xbottleneck.concepts.inquiry import Inquiry, logits_under, policy_named
from xbottleneck.concepts.network import ConceptNetwork
from xbottleneck.concepts.questions import Questions
from xbottleneck.concepts.results import Counterfactual

_RIVALS_TRIED = 3


def next_question(
    model: ConceptNetwork, encoding: Encoding, corrections: Tensor, policy: ChoiceLike, by: str
) -> str | None:
    choose, questions = policy_named(policy), Questions.of(model.concepts, by)
    is_open = (questions.slots.to(corrections.device) & corrections.isnan()).any(1)[None]
    if not is_open.any():
        return None
    generator = torch.Generator().manual_seed(0)
    inquiry = Inquiry(
        model.head, encoding, questions, is_open, corrections, generator, task=model.task
    )
    return questions.names[int(choose(inquiry))]


def smallest_change(
    model: ConceptNetwork, encoding: Encoding, corrections: Tensor, target: int
) -> Counterfactual | None:
    """The fewest further concepts to set so that the class changes. Given ones are left alone.

    With many labels, it is the label ``target`` that must change.

    Each concept's values are tried alone, and then the most telling ones together. With a linear
    class layer their effects add, so no smaller set exists. Otherwise it is a good guess, checked.
    """
    head, layout, task = model.head, model.head.layout, model.task
    decision = task.decision_about(target)
    names = task.options(model.classes)[decision]

    def logits(given: Tensor) -> Tensor:
        rows = given.new_zeros(len(given), dtype=torch.long)
        return task.by_decision(logits_under(head, encoding, rows, given))[:, decision]

    def setting(chosen: Tensor, values: Tensor) -> Tensor:
        """R×k corrections, for R×n chosen concepts and their value indices."""
        slots = layout.slots(functional.one_hot(values, layout.real.shape[1])).to(corrections)
        return torch.where(chosen[:, layout.owner], slots, corrections)

    is_free = layout.total((~corrections.isnan()).float())[0] == 0
    concept, value = (layout.real & is_free[:, None]).nonzero(as_tuple=True)
    if not len(concept):
        return None
    now, n = logits(corrections)[0], len(is_free)
    predicted, alone = int(now.argmax()), functional.one_hot(concept, n)
    moves = logits(setting(alone.bool(), alone * value[:, None])) - now
    gains = now.new_full((*layout.real.shape, len(now)), -torch.inf)
    gains[concept, value] = moves - moves[:, predicted, None]
    best, best_value = gains.max(1)
    ranked, order = best.sort(dim=0, descending=True, stable=True)
    lead = now - now[predicted] + ranked.clamp(min=0).cumsum(0)
    needed = (lead <= 0).sum(0)
    # Among rivals that need equally many, the one that then leads by most comes first.
    cost = needed - lead.gather(0, needed.clamp(max=n - 1)[None])[0].sigmoid()
    cost[predicted] = torch.inf

    found: list[Counterfactual] = []
    for rival in cost.argsort()[: min(_RIVALS_TRIED, len(now) - 1)].tolist():
        steps = torch.arange(int((best[:, rival] > 0).sum()), device=now.device)
        if not len(steps):
            continue
        chosen, values = order[:, rival].argsort() <= steps[:, None], best_value[:, rival]
        after = logits(setting(chosen, values.expand_as(chosen))).softmax(1)
        for step in (after.argmax(1) != predicted).nonzero().flatten()[:1].tolist():
            indices, index = order[: step + 1, rival].tolist(), int(after[step].argmax())
            given = {model.concepts[i].name: model.concepts[i].choices[values[i]] for i in indices}
            probability = float(after[step, index])
            found.append(Counterfactual(given, index, names[index], probability))
    return min(found, key=lambda one: len(one.corrections), default=None)
