"""What a person could do next with one explanation: answer a question, or change the class."""

import torch
from torch import Tensor
from torch.nn import functional

from xbottleneck.base.choices import ChoiceLike
from xbottleneck.concepts.heads.base import Bottleneck, Encoding
from xbottleneck.concepts.inquiry import Inquiry, logits_under, moves_if, policy_named
from xbottleneck.concepts.network import ConceptNetwork
from xbottleneck.concepts.questions import Questions
from xbottleneck.concepts.results import Counterfactual

_RIVALS_TRIED, _SIZES_TRIED = 3, 32
# A question is worth asking only if some answer to it could move a probability by this much.
_LEAST_CHANGE = 0.01


def value_moves(head: Bottleneck, encoding: Encoding, corrections: Tensor) -> Tensor:
    """B×n×v×classes: how the logits move if one concept alone takes one value. 0 for padding."""
    layout, (count, width) = head.layout, head.layout.real.shape
    parts, moves = torch.arange(count, device=corrections.device), []
    for value in range(width):
        chosen = functional.one_hot((layout.real.sum(1) - 1).clamp(max=value), width)
        answers = layout.slots(chosen[None]).to(corrections).expand_as(corrections)
        moves.append(moves_if(head, encoding, corrections, answers, parts))
    return torch.stack(moves, 2) * layout.real[..., None]


def next_question(
    model: ConceptNetwork,
    encoding: Encoding,
    corrections: Tensor,
    moves: Tensor,
    policy: ChoiceLike,
    by: str,
) -> str | None:
    """``moves`` is the one input's `value_moves`."""
    choose, questions, task = policy_named(policy), Questions.of(model.concepts, by), model.task
    now, moves = (
        task.by_decision(model.head.classify(encoding, corrections).float()[0]),
        task.by_decision(moves),
    )
    best = now.argmax(1, keepdim=True)
    leads, gains = (
        now - now.gather(1, best),
        moves - moves.gather(3, best.expand(*moves.shape[:3], 1)),
    )
    # The most and the least that each question could add to each option's lead over the answer.
    ends = (leads + questions.total(one[None])[0] for one in gains.aminmax(dim=1))
    reach = torch.stack([(end.sigmoid() - leads.sigmoid()).abs().amax((1, 2)) for end in ends])
    is_open = (reach.amax(0) >= _LEAST_CHANGE)[None]
    if not is_open.any():
        return None
    generator = torch.Generator().manual_seed(0)
    inquiry = Inquiry(
        model.head, encoding, questions, is_open, corrections, generator, task=model.task
    )
    return questions.names[int(choose(inquiry))]


def smallest_change(
    model: ConceptNetwork, encoding: Encoding, corrections: Tensor, moves: Tensor, target: int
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
    if not is_free.any():
        return None
    now, n, moves = logits(corrections)[0], len(is_free), task.by_decision(moves)[:, :, decision]
    predicted, is_shut = int(now.argmax()), ~(layout.real & is_free[:, None])
    gains = (moves - moves[..., predicted, None]).masked_fill(is_shut[..., None], -torch.inf)
    best, best_value = gains.max(1)
    ranked, order = best.sort(dim=0, descending=True, stable=True)
    lead = now - now[predicted] + ranked.clamp(min=0).cumsum(0)
    needed = (lead <= 0).sum(0)
    # Among rivals that need equally many, the one that then leads by most comes first.
    cost = needed - lead.gather(0, needed.clamp(max=n - 1)[None])[0].sigmoid()
    cost[predicted] = torch.inf

    found: list[Counterfactual] = []
    for rival in cost.argsort()[: min(_RIVALS_TRIED, len(now) - 1)].tolist():
        useful = int((best[:, rival] > 0).sum())
        sizes = {*range(_SIZES_TRIED), int(needed[rival]), useful - 1}
        if not useful:
            continue
        steps = torch.tensor(sorted(size for size in sizes if size < useful), device=now.device)
        chosen, values = order[:, rival].argsort() <= steps[:, None], best_value[:, rival]
        after = logits(setting(chosen, values.expand_as(chosen))).softmax(1)
        for step in (after.argmax(1) != predicted).nonzero().flatten()[:1].tolist():
            indices, index = (
                order[: int(steps[step]) + 1, rival].tolist(),
                int(after[step].argmax()),
            )
            given = {model.concepts[i].name: model.concepts[i].choices[values[i]] for i in indices}
            probability = float(after[step, index])
            found.append(Counterfactual(given, index, names[index], probability))
    return min(found, key=lambda one: len(one.corrections), default=None)
