"""``fit(ignore=...)``: training also on images whose cues are swapped in from other images."""

import hashlib
import math
from collections.abc import Generator, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from xbottleneck.base.errors import UsageError
from xbottleneck.base.progress import progress_bar
from xbottleneck.base.registry import is_choice
from xbottleneck.base.seeding import sample, seeded
from xbottleneck.base.text import quote
from xbottleneck.concepts.network import ConceptNetwork
from xbottleneck.concepts.settings import ConceptSettings
from xbottleneck.data.dataset import Data, image_shape
from xbottleneck.features.cache import through_cache
from xbottleneck.features.extraction import store_for
from xbottleneck.features.runner import Runner
from xbottleneck.models.probing import evaluating
from xbottleneck.swaps.augmentation import Swaps, Target
from xbottleneck.swaps.cue import DEFAULT_CUES, PATTERN, SPOT, checked_cues, listed_cues
from xbottleneck.swaps.pixels import Pixels
from xbottleneck.swaps.subject import is_auto
from xbottleneck.training.batches import InputBatches

# On frozen features, each image is swapped up to _MOST_TURNS times, to give _SWAPS images in all.
_SWAPS, _MOST_TURNS, _SHARD_ROWS = 2048, 8, 256
# Raise this when a built-in cue changes, so that cached features are computed again.
_VERSION = 2


class Ignoring:
    """The swaps of one call of `fit`. Any training image may be the donor, whatever its class.

    Attributes:
        names: The names of the ignored cues.
    """

    def __init__(
        self, model: ConceptNetwork, data: Data, train: Tensor, settings: ConceptSettings
    ) -> None:
        listed = listed_cues(settings.ignore)
        if model.mimic:
            raise UsageError("A mimic must follow its classifier, so it cannot take ignore=.")
        if any(one in listed or (one, {}) in listed for one in (PATTERN, SPOT)):
            raise UsageError(
                "ignore= takes cues. For patterns or spots, audit the model and use remove."
            )
        image_shape(data)
        cues, self._model, self._settings = checked_cues(listed), model, settings
        self.names = [cue.name for cue in cues]
        self._runner = Runner(model.backbone, data.inputs, len(data), reduced=True)
        self._turns = min(math.ceil(_SWAPS / len(train)), _MOST_TURNS)
        self.pixels = Pixels(self._runner, model, sample(train, None, 0))
        if any(cue.takes_masks for cue in cues):
            notes = self.pixels.find_subject(settings.subject, data, data.rows("all"))
            for cue in (cue for cue in cues if cue.needs_subject and not self.pixels.has_subject):
                why = notes[0].partition(". ")[0]
                raise UsageError(f"To ignore {quote(cue.name)}, fit must know the subject. {why}.")
        self.swaps = Swaps([Target(None, cue) for cue in cues], self.pixels, None, [train])
        # The cache cannot detect a change to the user's own cue, masks or places.
        is_known = is_auto(settings.subject) and not model.places and all(map(is_choice, listed))
        is_known &= set(self.names) <= set(DEFAULT_CUES)
        self._cache = settings.cache if is_known and not settings.finetune else False

    def features(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """The rows, repeated once for each swap, and the features of the swapped images.

        Every seed gets the same donors, so that the features are computed once.
        """
        model, inputs, hosts = self._model, self._runner.inputs, rows.repeat_interleave(self._turns)
        with seeded(0):
            donors = self.swaps.random_donors(len(hosts))

        def stamp(at: int) -> bytes:
            pair = b"".join(inputs.stamp(int(one[at])) for one in (hosts, donors))
            return hashlib.sha256(
                pair + repr((self.names, self.pixels.has_subject, _VERSION)).encode()
            ).digest()

        def computed(positions: Tensor) -> Generator[Tensor, None, None]:
            embed = model.embed if model.places or self._settings.finetune else self._runner.quickly
            with progress_bar("Swapping cues", len(positions), self._settings.progress) as bar:
                for at in positions.split(self._runner.batch_size) if len(positions) else ():
                    x = self.swapped(hosts[at], donors[at], int(at[0]))
                    with torch.no_grad(), evaluating(model):
                        found = embed(x).float().cpu()
                    yield found
                    bar.advance(len(at))

        store = store_for(self._runner, "swaps", self._cache)
        shards = through_cache(store, stamp, len(hosts), computed, _SHARD_ROWS)
        positions, features = map(torch.cat, zip(*shards, strict=True))
        return hosts, features[positions.argsort()]

    def swapped(self, hosts: Tensor, donors: Tensor | None, seed: int) -> Tensor:
        """The swapped images, as inputs for the model. Donors are drawn if none are given."""
        with seeded(seed):  # a user's cue may draw at random too
            donors = self.swaps.random_donors(len(hosts)) if donors is None else donors
            return self.pixels.as_inputs(self.swaps.between(hosts, donors))


@dataclass(eq=False)
class HalfSwapped(InputBatches):
    """Batches in which every second image gets a new donor's cues instead of augmentation."""

    ignoring: Ignoring

    def inputs(self, parts: list[Tensor]) -> Iterator[Tensor]:
        start = int(torch.randint(2**31, ())) if self.shuffle else 0
        for at, x in zip(parts, super().inputs(parts), strict=True):
            swapped = self.ignoring.swapped(self.rows[at[::2]], None, start + int(at[0]))
            if swapped.shape[1:] != x.shape[1:]:
                raise UsageError("With ignore=, augment must keep the size of the model's input.")
            x[::2] = swapped.to(x)
            yield x
