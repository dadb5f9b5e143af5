"""A linear probe on a judge's features that tells the subject from the background.

It is fitted on the masks of a few images. After that it needs no segmentation model.
"""

from collections.abc import Callable
from typing import cast

import torch
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV
from torch import Tensor, nn

from xbottleneck.base.quiet import quiet_fitting
from xbottleneck.data.filters import pooled
from xbottleneck.debate.judge import Fitting
from xbottleneck.debate.recipe import PatternRecipe
from xbottleneck.features.runner import Runner
from xbottleneck.swaps.audited import SubjectSource
from xbottleneck.swaps.pixels import Pixels

# A place is said to be on the subject, or off it, only if that is at least this likely.
SURE = 0.75
_IMAGES, _FEWEST_PLACES = 48, 10
# A place is on the subject if the mask covers this much of it, relative to the best-covered place.
_COVERED = 0.3


class SubjectProbe(nn.Module):
    """Maps …×C `directions` to the probability of being on the subject. Before `fit` it is 0.5."""

    weight: Tensor
    bias: Tensor

    def __init__(self, width: int) -> None:
        super().__init__()
        self.register_buffer("weight", torch.zeros(width))
        self.register_buffer("bias", torch.zeros(()))

    def forward(self, unit_features: Tensor) -> Tensor:
        return (unit_features @ self.weight + self.bias).sigmoid()

    @torch.no_grad()
    def fit(
        self,
        job: Fitting,
        grid: tuple[int, int],
        read: Callable[[Tensor], Tensor],
    ) -> None:
        """Fit on a few images, by the audit's masks if it has them, unless they have no subject.

        Args:
            read: Maps a batch to its B×places×C unit features.
        """
        own: SubjectSource = "auto", job.data, job.rows()[0]
        source = job.audit.subject_source(own) if job.audit else own
        if source is None or not cast(PatternRecipe, job.recipe).subject:
            return
        subject, data, rows = *source[:2], source[2][:_IMAGES]
        runner = Runner(job.classifier.backbone, data.inputs)
        pixels = Pixels(runner, job.classifier, rows)
        pixels.find_subject(subject, data, rows)
        masks = pixels.masks(rows)[:, 0].cpu()
        if not (has_mask := masks.amax((1, 2)) > SURE).any():
            return
        rows, masks = rows[has_mask], masks[has_mask]
        cover = pooled(masks, grid).flatten(1)
        is_on = (cover > _COVERED * cover.amax(1, keepdim=True)).flatten()
        if min(is_on.sum(), (~is_on).sum()) < _FEWEST_PLACES:
            return
        places = torch.cat(list(runner.each(rows, lambda _, x: read(x).cpu()))).flatten(0, 1)
        with quiet_fitting():
            strengths = {"C": [1, 10, 100, 1000]}
            search = GridSearchCV(LogisticRegression(), strengths, scoring="neg_log_loss", cv=3)
            fitted = search.fit(places.numpy(), is_on.numpy()).best_estimator_
        self.weight.copy_(torch.from_numpy(fitted.coef_[0]))
        self.bias.fill_(float(fitted.intercept_[0]))


def side_of(chance: Tensor) -> Tensor:
    """+1 for clearly on the subject, -1 for clearly off it, and otherwise 0."""
    return (chance >= SURE).int() - (chance <= 1 - SURE).int()
