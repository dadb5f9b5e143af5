"""A linear head's logits as a table, from which any set of corrections can be added up."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from xbottleneck.base.errors import NotApplicable
from xbottleneck.concepts.heads.base import Bottleneck, Encoding
from xbottleneck.concepts.inquiry import concept_terms, logits_under

_TRIALS = 8


def term_table(head: Bottleneck, encoding: Encoding) -> Tensor:
    """For one input, n×(1+v)×classes: each concept's term as read, then under each of its values.

    A plugin's head may mix its concepts, so the table is tried on random sets of corrections.
    """
    layout, predictor = head.layout, head.predictor
    if type(predictor) is not nn.Linear:
        raise NotApplicable("its class layer is not linear")
    (n, v), device = layout.real.shape, layout.owner.device
    counts = layout.real.sum(1)

    def corrections(picks: Tensor) -> Tensor:
        """R×k from R×n, where 0 leaves a concept alone and 1 is its first value."""
        values = layout.slots(functional.one_hot((picks - 1).clamp(min=0), v)).float()
        return values.masked_fill(picks[:, layout.owner] == 0, torch.nan)

    picks = torch.arange(v + 1, device=device)[:, None].minimum(counts)
    codes = torch.cat([head.code(encoding, given[None]) for given in corrections(picks)])
    table = concept_terms(head, codes).transpose(0, 1).contiguous()

    draws = torch.randint(2**31, (_TRIALS, n), generator=torch.Generator().manual_seed(0))
    picks = draws.to(device) % (counts + 1)
    changes = (table - table[:, :1])[torch.arange(n, device=device), picks].sum(1)
    real = logits_under(head, encoding, picks.new_zeros(_TRIALS), corrections(picks))
    own = head.classify(encoding)
    # In half precision, the model's own logits are rounded by more than the usual allowance.
    allowance = max(1e-4, 2 * torch.finfo(own.dtype).eps)
    if (own.float() + changes - real).abs().max() > allowance * real.abs().max().clamp(min=10):
        raise NotApplicable("the effects of its concepts do not add up")
    return table.cpu()
