"""Three tests of a saliency map whose right answer is known, on the user's own model and images."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from sklearn.metrics import roc_auc_score
from torch import Tensor
from torch.nn import functional

from xbottleneck.base.errors import NotApplicable, XBottleneckError, check_choice
from xbottleneck.base.seeding import sample as drawn
from xbottleneck.models.classifier import FrozenClassifier
from xbottleneck.models.probing import copy_of, has_batch_norm
from xbottleneck.saliency.metrics import energy, pointing, rank_correlation
from xbottleneck.saliency.request import in_batches, of_target
from xbottleneck.saliency.trial import Bench, MapTrial, Sample, trial_on

# A tile is recognised if its class is more likely than all the others together.
_CONFIDENT, _MOST_TILES = 0.5, 64
_CELLS = 4
_TRAINING_IMAGES, _CHECKED_IMAGES, _BATCH, _STEPS = 160, 32, 16, 20
# The learning rates with batch norm and without it. A ResNet's rate would wreck a transformer.
_RATES = 1e-4, 2e-5
# A mark's side, as a share of the image's. A copy goes by the marks if it ranks images this well.
_MARK, _LEAST_AUC, _MOST_ROUNDS = 1 / 8, 0.99, 12


def mosaic(trial: MapTrial, scale: str = "auto") -> Tensor:
    """The share of the positive map in the target's tile, among four of different classes.

    This is the grid pointing game (Böhle et al., 2021). Chance is a quarter. An image that the
    model does not recognise as a tile gets no value.

    Args:
        scale: ``"half"`` shrinks the mosaic to the model's input size, which costs a quarter as
            much. ``"auto"`` does so only for a model that takes no other size.
    """
    is_halved = check_choice("scale", scale, ("auto", "half")) == "half"
    is_halved = is_halved or trial.sample.bench.once(_has_one_size)
    is_used, mosaics = trial.sample.once(_mosaics, is_halved)
    values = torch.full((len(trial.x),), torch.nan)
    if mosaics is not None:
        values[is_used] = energy(trial_on(trial, mosaics)).cpu()
    return values


def _tiled(tiles: Tensor, is_halved: bool) -> Tensor:
    """Join B×4×C×H×W tiles, in reading order."""
    whole = torch.cat([torch.cat(list(row), 3) for row in tiles.transpose(0, 1).chunk(2)], 2)
    return functional.avg_pool2d(whole, 2) if is_halved else whole


def _has_one_size(bench: Bench) -> bool:
    try:
        in_batches(bench.score, bench.batch(bench.pool[:1]).repeat(1, 1, 2, 2))
    except XBottleneckError:
        return True
    return False


def _recognised(bench: Bench, x: Tensor, is_halved: bool) -> Tensor:
    """Each image's predicted class, or -1 unless four tiles of it are confidently that class."""
    score = bench.score
    classes = in_batches(score, x).argmax(1)
    alone = _tiled(x[:, None].expand(-1, 4, -1, -1, -1), is_halved)
    chances = of_target(score.probabilities(in_batches(score, alone)), classes)
    return classes.where(chances > _CONFIDENT, -1).cpu()


def _tiles(bench: Bench, is_halved: bool) -> tuple[Tensor, Tensor]:
    """Recognised images to put beside a target, and their classes."""
    if bench.score.task.many_labels:
        raise NotApplicable("one image of a multi-label model can have several classes")
    parts, rows = [], bench.pool[: 8 * _MOST_TILES]
    for own in rows.split(_MOST_TILES):
        classes = _recognised(bench, x := bench.batch(own), is_halved)
        parts.append([part[classes >= 0] for part in (x.cpu(), classes)])
        x, classes = map(torch.cat, zip(*parts, strict=True))
        if len(classes.unique()) >= 4 and len(x) >= _MOST_TILES // 4:
            break
    if (count := len(classes.unique())) < 4:
        raise NotApplicable(f"it needs four classes that the model recognises, and finds {count}")
    return x, classes


def _mosaics(sample: Sample, is_halved: bool) -> tuple[Tensor, Sample | None]:
    bench = _own_bench(sample)
    others, classes = bench.once(_tiles, is_halved)
    targets = _recognised(bench, sample.x, is_halved)
    if not (is_used := targets >= 0).any():
        return is_used, None
    tiles, masks = [], []
    for x, row, target in zip(
        sample.x[is_used], sample.rows[is_used], targets[is_used], strict=True
    ):
        generator = bench.generator(int(row))
        shuffled = drawn((classes != target).nonzero()[:, 0], None, generator).tolist()
        three = list({int(classes[at]): at for at in shuffled}.values())[:3]
        order = torch.randperm(4, generator=generator)
        tiles.append(torch.cat([x[None], others[three].to(x)])[order])
        masks.append((order == 0).to(x)[:, None, None, None].expand(-1, 1, *x.shape[1:]))
    x, inside = (_tiled(torch.stack(one), is_halved) for one in (tiles, masks))
    rows, target = sample.rows[is_used], targets[is_used].to(x.device)
    return is_used, Sample(bench, bench.score, rows, x, inside[:, 0] > 0.5, given_target=target)


def _own_bench(sample: Sample) -> Bench:
    if sample.score is not sample.bench.score:
        raise NotApplicable("the marks have replaced the model's classes")
    return sample.bench


class _Training:
    """Fine-tunes every layer of a copy, in evaluation mode, on a few of the training images.

    Attributes:
        x: The images to train on, on the CPU. ``held`` are others, on the model's device.
    """

    def __init__(self, bench: Bench) -> None:
        data, self.generator = bench.data, bench.generator()
        rows = drawn(data.rows("train" if "train" in data.splits else "all"), None, self.generator)
        count = min(_CHECKED_IMAGES, len(rows) // 4)
        if count < 2:
            raise NotApplicable("it needs at least eight images to fine-tune a copy on")
        self.held = bench.batch(rows[:count])
        self.x = bench.batch(rows[count:][:_TRAINING_IMAGES]).cpu()
        self._dtype, self.copy = bench.score.backbone.dtype, copy_of(bench.score)
        self._weights = [one for one in self.copy.model.parameters() if one.is_floating_point()]
        backbone = self.copy.backbone
        self.rate = _RATES[backbone.source.is_known and not has_batch_norm(backbone.net)]
        self._optimizer = torch.optim.Adam([{"params": self._weights}])

    @torch.enable_grad()
    def run(self, loss: Callable[[Tensor, Tensor], Tensor]) -> FrozenClassifier:
        """Take a few steps on ``loss(positions, inputs)``, and return the copy, frozen again."""
        self.copy.float()
        for weight in self._weights:
            weight.requires_grad_()
        for step in range(_STEPS):
            self._optimizer.param_groups[0]["lr"] = self.rate * min(1, (step + 1) / 5)
            at = torch.randint(len(self.x), (_BATCH,), generator=self.generator)
            value = loss(at, self.copy.backbone.arrange(self.x[at].float()))
            if not value.requires_grad:
                raise NotApplicable("it fine-tunes a copy, and the model has no gradient")
            value.backward()
            torch.nn.utils.clip_grad_norm_(self._weights, 1.0)
            self._optimizer.step()
            self._optimizer.zero_grad()
        return self.copy.requires_grad_(False).to(self._dtype)


def single_deletion(trial: MapTrial) -> Tensor:
    """The rank correlation of the map's sums over 16 cells with the falls from blanking each.

    The maps are of a copy that was briefly fine-tuned with blank cells, so that a blank is not
    itself a surprise (Hesse et al., 2024). Chance is zero.
    """
    sample, falls = trial.sample.once(_blanked)
    maps = trial_on(trial, sample).maps
    sums = torch.stack([(maps * cell).sum((1, 2)) for cell in _cells(sample.x)], 1)
    return rank_correlation(sums, falls).where(falls.std(1).cpu() > 0, torch.nan)


def _cells(x: Tensor) -> Tensor:
    """16×H×W masks."""
    down, across = (torch.arange(side, device=x.device) * _CELLS // side for side in x.shape[2:])
    numbers = torch.arange(_CELLS**2, device=x.device)[:, None, None]
    return down[:, None] * _CELLS + across == numbers


def _used_to_blanks(bench: Bench) -> FrozenClassifier:
    """The copy learns the model's own answers for the whole images, so no labels are needed."""
    training, score = _Training(bench), bench.score
    answers = in_batches(lambda x: score.logits(score.backbone.arrange(x)), training.x)
    cells, blank = _cells(training.held), score.backbone.colour_scale(training.held)[0].float()

    def loss(at: Tensor, x: Tensor) -> Tensor:
        holes = cells[torch.randint(len(cells), (len(x),), generator=training.generator)]
        holes[::2] = False
        logits = training.copy.logits(blank.where(holes[:, None], x))
        return score.task.soft_losses(logits, score.task.probabilities(answers[at])).mean()

    training.run(loss)
    return training.run(loss)


def _blanked(sample: Sample) -> tuple[Sample, Tensor]:
    """The inputs with the fine-tuned copy, and the B×16 falls in its target's logit."""
    bench, x = _own_bench(sample), sample.x
    own = Sample(bench, bench.once(_used_to_blanks), sample.rows, x, sample.masks)
    blank, scores = own.score.backbone.colour_scale(x)[0], own.logits(x)
    own.given_target = scores.argmax(1)
    after = [of_target(own.logits(blank.where(cell, x)), own.target) for cell in _cells(x)]
    return own, of_target(scores, own.target)[:, None] - torch.stack(after, 1)


def planted_mark(trial: MapTrial) -> Tensor:
    """Whether the map's peak is on the target's mark, in an image that has two classes' marks.

    A copy is fine-tuned until one small mark decides its first class, and another its second. A map
    that ignores the model or the target cannot tell them apart, and scores a half at most.
    """
    is_planted = trial.score is not trial.sample.bench.score
    return pointing(trial if is_planted else trial_on(trial, trial.sample.once(planted)))


class _Marks(NamedTuple):
    """Two C×s×s marks, in the units of the model's input."""

    pixels: Tensor

    @classmethod
    def like(cls, x: Tensor) -> "_Marks":
        """A magenta and black chequer, and green and white bars, in the range of these inputs."""
        side = max(2, round(_MARK * min(x.shape[2:])))
        steps = torch.arange(side) * min(4, side) // side % 2
        is_green = (torch.arange(x.shape[1]) % 3 == 1)[:, None, None]
        chequer = (steps[:, None] != steps) & ~is_green
        bars = (steps[:, None] == 1).expand(side, side) | is_green
        low, high = (one[:, None, None].cpu() for one in (x.amin((0, 2, 3)), x.amax((0, 2, 3))))
        return cls(high.where(torch.stack([chequer, bars]), low))

    def on(self, x: Tensor, present: Tensor, generator: torch.Generator) -> tuple[Tensor, Tensor]:
        """Paste the marks that are B×2 ``present``. Also give B×2×H×W masks, with some tolerance.

        The two lie in different quarters of the image.
        """
        x, side = x.clone(), self.pixels.shape[-1]
        masks = torch.zeros(len(x), 2, *x.shape[2:], dtype=torch.bool, device=x.device)
        for row in range(len(x)):
            quarters = torch.randperm(4, generator=generator)[:2].tolist()
            for mark, quarter in enumerate(quarters):
                starts, margin = [], side // 2
                for half, size in zip(divmod(quarter, 2), x.shape[2:], strict=True):
                    room = max(1, size // 2 - side - 2 * margin + 1)
                    starts.append(
                        half * (size // 2) + int(torch.randint(room, (), generator=generator))
                    )
                down, across = (slice(at, at + side + 2 * margin) for at in starts)
                masks[row, mark, down, across] = True
                if present[row, mark]:
                    inner = slice(margin, margin + side)
                    x[row, :, down, across][:, inner, inner] = self.pixels[mark].to(x)
        return x, masks


def _going_by_marks(bench: Bench) -> tuple[FrozenClassifier, _Marks]:
    """Each mark is present at random, and raises its own class's score and no other."""
    training = _Training(bench)
    if min(training.x.shape[2:]) < 8:
        raise NotApplicable("the images are too small for two marks")
    marks, generator = _Marks.like(training.x), training.generator

    def loss(_: Tensor, x: Tensor) -> Tensor:
        present = torch.rand(len(x), 2, generator=generator) < 0.5
        scores = training.copy(marks.on(x, present, generator)[0])
        found = functional.binary_cross_entropy_with_logits(scores[:, :2], present.to(scores))
        return found + functional.softplus(scores[:, 2:].logsumexp(1)).mean() / 2

    def auc(copy: FrozenClassifier, mark: int) -> float:
        """How well its score tells held-out images with both marks from those with the other."""
        present = torch.ones(2 * len(training.held), 2, dtype=torch.bool)
        present[::2, mark] = False
        x = marks.on(training.held.repeat_interleave(2, 0), present, generator)[0]
        return roc_auc_score(present[:, mark], in_batches(copy, x)[:, mark].float().cpu())

    training.rate *= 2
    for _ in range(_MOST_ROUNDS):
        copy = training.run(loss)
        if (least := min(auc(copy, 0), auc(copy, 1))) >= _LEAST_AUC:
            return copy, marks
        training.rate *= 1.5  # a small model needs a far higher rate than a pretrained one
    raise NotApplicable(f"a copy of the model did not learn the marks (an AUC of {least:.2f})")


def planted(sample: Sample) -> Sample:
    """The inputs with both marks, the copy that goes by them, and one of them as the target."""
    bench = sample.bench
    (copy, marks), parts = bench.once(_going_by_marks), []
    for x, row in zip(sample.x.split(1), sample.rows.tolist(), strict=True):
        generator = bench.generator(row)
        marked, masks = marks.on(x, torch.ones(1, 2), generator)
        target = torch.randint(2, (1,), generator=generator)
        parts.append((marked, masks[:, int(target)], target.to(x.device)))
    x, masks, targets = map(torch.cat, zip(*parts, strict=True))
    named = copy.selecting(copy.selection, ["chequered mark", "striped mark", *copy.names[2:]])
    return Sample(bench, named, sample.rows, x, masks, sample.is_first, targets)
