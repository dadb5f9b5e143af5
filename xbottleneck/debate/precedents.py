"""Precedents, the most alike labelled images of a class, and the doubt that they raise."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from PIL import Image
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import StratifiedKFold
from torch import Tensor, nn
from torch.nn import functional

from xbottleneck.base.quiet import quiet_fitting
from xbottleneck.base.statistics import errors_above

CITED = 3
# An image this alike is the same image, which cannot be its own precedent.
_SAME = 0.995
# A calibration needs this many mistakes, and this many correct predictions.
_FEWEST, _FOLDS = 10, 5


@dataclass(frozen=True, eq=False)
class Precedent:
    """A labelled training image that one side cites.

    Attributes:
        player: ``"pro"`` or ``"con"``.
        class_name: Its label, which is that side's class.
        row: Its row in the data that the debate was fitted on.
        similarity: The cosine between its features and those of the debated image.
        image: A small picture of it, or None if the debate was saved without pictures.
    """

    player: str
    class_name: str
    row: int
    similarity: float
    image: Image.Image | None = field(repr=False)


class Precedents(nn.Module):
    """The features, the label and the row of each of N training images."""

    mean: Tensor
    features: Tensor
    labels: Tensor
    rows: Tensor

    def __init__(self, size: int, width: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(width))
        self.register_buffer("features", torch.zeros(size, width))
        self.register_buffer("labels", torch.zeros(size, dtype=torch.long))
        self.register_buffer("rows", torch.zeros(size, dtype=torch.long))

    def __len__(self) -> int:
        return len(self.rows)

    def keep(self, embeddings: Tensor, labels: Tensor, rows: Tensor) -> None:
        self.mean.copy_(embeddings.mean(0))
        self.features.copy_(functional.normalize(embeddings.to(self.mean) - self.mean, dim=1))
        self.labels.copy_(labels)
        self.rows.copy_(rows)

    def _cosines(self, embeddings: Tensor) -> Tensor:
        cosines = (
            functional.normalize(embeddings.to(self.mean) - self.mean, dim=1) @ self.features.T
        )
        return cosines.masked_fill(cosines > _SAME, -torch.inf)

    def cite(self, embeddings: Tensor, sides: Tensor) -> tuple[Tensor, Tensor]:
        """B×2×3 cosines and positions of the B×2 classes' precedents. A missing one is at -1."""
        own = self._cosines(embeddings)[:, None].where(self.labels == sides[..., None], -torch.inf)
        cosines, positions = functional.pad(own, (0, CITED), value=-torch.inf).topk(CITED)
        return cosines, positions.where(cosines.isfinite(), -1)

    def lead(self, embeddings: Tensor, predictions: Tensor) -> Tensor:
        """B: the predicted class's mean cosine minus the best other class's, or NaN if unknown.

        It is the best of all other classes, so that doubt does not depend on the choice of rival.
        """
        cosines, classes = self._cosines(embeddings), self.labels.unique()
        nearest = (cosines[:, self.labels == one] for one in classes)
        tops = (one.topk(min(CITED, one.shape[1])).values for one in nearest)
        means = torch.stack([one.where(one.isfinite(), torch.nan).nanmean(1) for one in tops], 1)
        is_own, means = classes == predictions.to(classes)[:, None], means.nan_to_num(-torch.inf)
        own, other = (means.where(side, -torch.inf).amax(1) for side in (is_own, ~is_own))
        return (own - other).where((own - other).isfinite(), torch.nan)


def odds_against(logits: Tensor) -> Tensor:
    """B: the model's own log-odds that its prediction is wrong."""
    ranked = logits.double().sort(1, descending=True).values
    return ranked[:, 1:].logsumexp(1) - ranked[:, 0]


class Calibration(NamedTuple):
    """Logistic regressions of the classifier's mistakes, fitted on held-out labelled images.

    Attributes:
        size, mistakes: The numbers of those images, and of the mistakes among them.
        plain: The intercept, and the weight of `odds_against`. None if the images were too few.
        cited: The same, and the weight of `Precedents.lead`. None if precedents did not help.
    """

    size: int
    mistakes: int
    plain: list[float] | None = None
    cited: list[float] | None = None

    @classmethod
    def fit(cls, logits: Tensor, leads: Tensor, labels: Tensor) -> Self:
        wrong = (logits.argmax(1) != labels).numpy()
        counts, odds = (len(wrong), int(wrong.sum())), odds_against(logits)
        if not _is_enough(wrong):
            return cls(*counts)
        both, is_known = torch.stack([odds, leads.double()], 1).numpy(), ~leads.isnan().numpy()
        plain = _regression(both[:, :1], wrong)
        if plain[1] <= 0:  # by chance, on few images; it must not reverse the model's confidence
            plain = [float(np.log(wrong.mean() / (1 - wrong.mean()))), 1e-3]
        both, wrong = both[is_known], wrong[is_known]
        helps = (
            _is_enough(wrong)
            and errors_above(_losses(both[:, :1], wrong), _losses(both, wrong)) > 1
        )
        return cls(*counts, plain, _regression(both, wrong) if helps else None)

    def doubt(self, logits: Tensor, leads: Tensor) -> Tensor:
        """B: the chance that each prediction is wrong."""
        odds, (intercept, slope) = odds_against(logits.cpu()), self.plain or (0, 1)
        found = intercept + slope * odds
        if self.cited:
            cited = self.cited[0] + self.cited[1] * odds + self.cited[2] * leads.cpu()
            found = cited.where(cited.isfinite(), found)
        return found.sigmoid().float().to(logits.device)

    def basis(self, has_precedents: bool, are_unseen: bool) -> str:
        """What the doubt rests on, as a sentence."""
        if self.plain is None:
            return (
                "That is the model's own figure, and may be too low. To calibrate it, the held-out "
                f"images must include {_FEWEST} wrong and {_FEWEST} correct predictions."
            )
        source = "the most alike labelled images and the model's" if self.cited else "the model's"
        found = f"That comes from {source} confidence, calibrated on {self.size:,} held-out images."
        found += " That assumes that the model was not trained on them." * (not are_unseen)
        return found + " Similar images did not improve it." * (has_precedents and not self.cited)


def _is_enough(wrong: np.ndarray) -> bool:
    return min(wrong.sum(), (~wrong).sum()) >= _FEWEST


def _regression(inputs: np.ndarray, wrong: np.ndarray) -> list[float]:
    """The intercept and the weights. The penalty is the same whatever the inputs' scales."""
    mean, spread = inputs.mean(0), inputs.std(0).clip(min=1e-9)
    with quiet_fitting():
        fitted: Any = LogisticRegression(C=10).fit((inputs - mean) / spread, wrong)
    weights = fitted.coef_[0] / spread
    return [float(fitted.intercept_[0] - weights @ mean), *weights.tolist()]


def _losses(inputs: np.ndarray, wrong: np.ndarray) -> Tensor:
    """Each image's log loss, under a regression that was fitted without it."""
    odds = np.zeros(len(wrong))
    for train, test in StratifiedKFold(_FOLDS).split(inputs, wrong):
        intercept, *weights = _regression(inputs[train], wrong[train])
        odds[test] = intercept + inputs[test] @ weights
    return torch.from_numpy(np.logaddexp(0, np.where(wrong, -odds, odds)))
