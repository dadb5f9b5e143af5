"""Data augmentation that removes shortcuts: each image gets all the chosen cues from a donor."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from xbottleneck.base.errors import DataError, UsageError
from xbottleneck.base.text import joined, shape_text
from xbottleneck.data.filters import enlarged
from xbottleneck.patterns.cells import CellReader
from xbottleneck.patterns.dictionary import Dictionary
from xbottleneck.patterns.pattern import Pattern
from xbottleneck.swaps.cue import PATTERN, WHOLE_SPOT, CheckedCue
from xbottleneck.swaps.experiment import LEAST_DONORS
from xbottleneck.swaps.pixels import Pixels
from xbottleneck.swaps.spot import SpotFinder, widened
from xbottleneck.swaps.subject import SURE, feathered, resized


@dataclass(frozen=True, eq=False)
class Target:
    """A cue, or some patterns, that one class is to stop relying on.

    Attributes:
        class_index: The class, or None for those that were too small for tests of their own.
        cue: None for patterns. A spot has `WHOLE_SPOT`.
        is_shown: Whether the audit showed that the model relies on it.
    """

    class_index: int | None
    cue: CheckedCue | None
    patterns: tuple[Pattern, ...] = ()
    is_shown: bool = False

    @property
    def is_local(self) -> bool:
        """Whether it lies in a part of each image that the model must locate."""
        return self.cue is None or self.cue is WHOLE_SPOT

    @property
    def cue_name(self) -> str:
        return PATTERN if self.cue is None else self.cue.name

    @property
    def title(self) -> str:
        if self.cue is not None:
            return f"the {self.cue.name}"
        titles, more = [one.title for one in self.patterns[:2]], len(self.patterns) - 2
        named = joined(titles + [f"{more} more"] * (more > 0))
        return f"pattern{'s' * (more >= 0)} {named}"


class Locator:
    """Finds where some patterns or spots lie in an image, from the audited model."""

    def __init__(
        self,
        reader: CellReader,
        dictionary: Dictionary,
        pixels: Pixels,
        spots: SpotFinder,
        targets: Sequence[Target],
    ) -> None:
        self._reader, self._dictionary, self._pixels = reader, dictionary, pixels
        self._nearest: dict[int, Tensor] = {}
        self._spots = spots
        self._classes = [t.class_index or 0 for t in targets if t.patterns]

    def _read(self, images: Tensor) -> Tensor:
        """B×classes×cells: the id of the class's pattern that each cell shows, or -1."""
        found = []
        for part in images.split(self._reader.batch_size):
            cells, _ = self._reader.read(torch.arange(len(part)), self._pixels.as_inputs(part))
            each = [self._dictionary.nearest(cells.unit_features, at) for at in self._classes]
            found.append(torch.stack([ids.where(is_near, -1) for ids, is_near in each], 1))
        return torch.cat(found)

    def _masks(self, nearest: Tensor, patterns: Sequence[Pattern]) -> Tensor:
        ids = torch.tensor([one.id for one in patterns])
        return torch.isin(nearest, ids).any(1).unflatten(1, self._reader.grid)

    def in_images(self, images: Tensor, targets: Sequence[Target]) -> Tensor:
        """B×h×w masks of where any of the targets lies."""
        return self._joined(
            targets, lambda: self._read(images), partial(self._spots.in_images, images)
        )

    def in_rows(self, rows: Tensor, targets: Sequence[Target]) -> Tensor:
        def nearest() -> Tensor:
            return self._pixels.cached(self._nearest, rows, lambda _, images: self._read(images))

        return self._joined(targets, nearest, partial(self._spots.in_rows, rows))

    def _joined(
        self,
        targets: Sequence[Target],
        nearest: Callable[[], Tensor],
        spots: Callable[[int], Tensor],
    ) -> Tensor:
        each = [widened(spots(one.class_index or 0)) for one in targets if one.cue is WHOLE_SPOT]
        if patterns := [pattern for one in targets for pattern in one.patterns]:
            cells = self._masks(nearest(), patterns)
            each.append(enlarged(cells, each[0].float())[:, 0] > 0 if each else cells)
        return torch.stack(each).any(0)


class Sparing:
    """Keeps the classes that are allowed to rely on a cue out of the swaps.

    Such a class neither gives nor takes any cue that is removed for another class, because cues
    overlap: the background contains the border. The exception is when no other images are left to
    swap with. The class then swaps with the repaired classes only.

    Args:
        marks: N×classes: the classes of each row of the data.
        allowed: The classes that may rely on some cue.
        repaired: For each cue's name, the classes for which it is removed.
        pools: The rows that donors come from.
        classify: A function from a batch of the model's inputs to its B×classes predictions.

    Attributes:
        pools: The same pools, without the rows that give no cue.
    """

    def __init__(
        self,
        marks: Tensor,
        allowed: set[int],
        repaired: Mapping[str, Collection[int]],
        pools: Sequence[Tensor],
        classify: Callable[[Tensor], Tensor],
    ) -> None:
        self.marks, self.classify = marks, classify
        self._spared = {cue: sorted(allowed.difference(own)) for cue, own in repaired.items()}
        self._partners: dict[str, list[int]] = {}
        gives = torch.zeros(len(marks), dtype=torch.bool)
        for cue, own in repaired.items():
            is_free = ~marks[:, self._spared[cue]].any(1)
            has_enough = sum(int(is_free[pool].sum()) >= LEAST_DONORS for pool in pools) >= 2
            self._partners[cue] = [] if has_enough else sorted(own)
            gives |= is_free | (not has_enough)
        self.pools = [pool[gives[pool]] for pool in pools if gives[pool].any()]

    def is_swapped(self, cue: str, marks: Tensor, donors: Tensor) -> Tensor:
        """B: whether each image takes the cue, given its classes and its donor's row."""
        either = marks | self.marks[donors]
        return ~either[:, self._spared[cue]].any(1) | either[:, self._partners[cue]].any(1)


class Swaps:
    """Gives each image the cues of a donor whose class is drawn at random.

    Call it on a batch of the model's inputs in your own training loop. It draws from torch's
    generator, and needs no labels.

    Args:
        regions: Locates patterns and spots. It is needed only if a target is one of those.
        pools: The rows that donors come from. Each pool is as likely as any other.
        sparing: Which classes to leave alone, if any.
    """

    def __init__(
        self,
        targets: Sequence[Target],
        pixels: Pixels,
        regions: Locator | None,
        pools: Sequence[Tensor],
        sparing: Sparing | None = None,
    ) -> None:
        cues = {one.cue.name: one.cue for one in targets if one.cue and not one.is_local}
        # The background goes last, so that the tone is still measured on an image's own background.
        # The border goes first, or a frame would never come without the tone that it implies.
        self._cues = sorted(
            cues.values(), key=lambda cue: (cue.needs_subject, cue.name != "border")
        )
        self._local = [one for one in targets if one.is_local]
        self._pixels, self.pools, self._sparing = pixels, pools, sparing
        self._regions = regions if self._local else None
        self._takes_masks = any(cue.takes_masks for cue in self._cues)

    def donors(self, turns: Tensor) -> Tensor:
        """A random row for each turn, from pool number ``turn % len(pools)``."""
        sizes = torch.tensor([len(pool) for pool in self.pools])
        which = turns % len(sizes)
        offsets = (torch.rand(len(turns), dtype=torch.float64) * sizes[which]).long()
        return torch.cat(list(self.pools))[(sizes.cumsum(0) - sizes)[which] + offsets]

    def random_donors(self, count: int) -> Tensor:
        return self.donors(torch.randint(len(self.pools), (count,)))

    def between(self, hosts: Tensor, donors: Tensor) -> Tensor:
        """B×C×H×W pixels of the ``hosts`` rows, with the cues of the ``donors`` rows."""
        images = self._pixels.images(hosts)
        masks = self._pixels.masks(hosts) if self._takes_masks else images
        own = self._regions.in_rows(hosts, self._local) if self._regions else None
        marks = self._sparing.marks[hosts] if self._sparing else None
        return self._swapped(images, masks, own, donors, marks)

    def alone(self, rows: Tensor) -> Tensor:
        """The cues of some rows on a flat grey image, which has no subject."""
        grey = torch.full_like(self._pixels.images(rows), 0.5)
        return self._swapped(grey, torch.zeros_like(grey[:, :1]), None, rows)

    def __call__(self, x: Tensor, masks: Tensor | None = None) -> Tensor:
        """The batch with other images' cues, on its own device.

        Args:
            x: B×C×H×W, preprocessed as for the audited model.
            masks: B×1×H×W, where the subject is. They are needed if you gave the audit masks.
        """
        shape = self._pixels.shape
        if not (isinstance(x, Tensor) and x.is_floating_point() and x.shape[1:] == shape):
            is_tensor, wanted = isinstance(x, Tensor), shape_text(shape)
            got = f"{shape_text(x.shape)} of {x.dtype}" if is_tensor else type(x).__name__
            raise DataError(f"The swaps take preprocessed batches of B×{wanted}; got {got}.")
        images = self._pixels.from_inputs(x.detach())
        if masks is not None:
            if masks.ndim not in (3, 4) or masks.shape[:-2].numel() != len(x):
                raise UsageError(f"masks must be B×1×H×W; got {shape_text(masks.shape)}.")
            masks = resized(masks.reshape(len(x), 1, *masks.shape[-2:]).to(images), shape[1:])
        elif self._takes_masks:
            masks = self._pixels.masks_in(images)
        own = self._regions.in_images(images, self._local) if self._regions else None
        donors = self.random_donors(len(x))
        marks = self._sparing.classify(x.detach().cpu()) if self._sparing else None
        swapped = self._swapped(images, images if masks is None else masks, own, donors, marks)
        return self._pixels.as_inputs(swapped).to(x)

    def _swapped(
        self,
        images: Tensor,
        masks: Tensor,
        own: Tensor | None,
        donors: Tensor,
        marks: Tensor | None = None,
    ) -> Tensor:
        """``own`` says where the images have the patterns. ``marks`` are their classes."""

        def unless_spared(cue: str, swapped: Tensor, before: Tensor) -> Tensor:
            if self._sparing is None or marks is None:
                return swapped
            is_swapped = self._sparing.is_swapped(cue, marks, donors)
            return swapped.where(is_swapped[:, None, None, None].to(before.device), before)

        given = self._pixels.images(donors)
        donor_masks = self._pixels.masks(donors) if self._takes_masks else given
        # A rim of the old background would come along with a loose mask, and be learned again.
        is_sure = masks > SURE
        masks = masks.where(is_sure | ~is_sure.any((1, 2, 3), keepdim=True), 0)
        for cue in self._cues:
            images = unless_spared(cue.name, cue.swap(images, given, masks, donor_masks), images)
        if self._regions is None:
            return images
        regions = self._regions.in_rows(donors, self._local)
        pasted = feathered(enlarged(regions if own is None else regions | own, images))
        return unless_spared(self._local[0].cue_name, images.lerp(given, pasted), images)
