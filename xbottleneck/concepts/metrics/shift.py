"""Whether corrections still decide on images unlike those that the model was trained on."""

import dataclasses
from collections.abc import Callable

import numpy as np
from PIL import Image, ImageFilter

from xbottleneck.base.checks import check_choice, check_count
from xbottleneck.base.errors import NotApplicable
from xbottleneck.base.seeding import sample
from xbottleneck.concepts.metrics.scores import intervened_accuracy, require_concepts
from xbottleneck.concepts.metrics.trial import Trial
from xbottleneck.data.inputs import Inputs


def _noise(image: Image.Image, row: int) -> Image.Image:
    """In grains of one 224th of the side, which survive resizing."""
    grains = np.random.default_rng(row).normal(0, 40, (224, 224)).astype(np.float32)
    noise = np.asarray(Image.fromarray(grains).resize(image.size, Image.Resampling.NEAREST))
    return Image.fromarray((np.asarray(image) + noise[..., None]).clip(0, 255).astype(np.uint8))


SHIFTS: dict[str, Callable[[Image.Image, int], Image.Image]] = {
    "noise": _noise,
    "blur": lambda image, _: image.filter(ImageFilter.GaussianBlur(min(image.size) / 56)),
    "colour": lambda image, _: Image.merge("RGB", [image.getchannel(band) for band in "GBR"]),
}


class _Shifted(Inputs):
    def __init__(self, inputs: Inputs, shift: str) -> None:
        self._inputs, self._shift = inputs, shift

    def __len__(self) -> int:
        return len(self._inputs)

    def __getitem__(self, row: int) -> Image.Image:
        image = self._inputs[row]
        assert isinstance(image, Image.Image)
        return SHIFTS[self._shift](image.convert("RGB"), row)

    def stamp(self, row: int) -> bytes:
        return self._inputs.stamp(row) + self._shift.encode()


class ShiftedAccuracy:
    """accuracy with every concept corrected, on spoilt images; random is with none corrected

    Args:
        shift: ``"noise"``, ``"blur"`` or ``"colour"``.
        images: The most to measure on.
    """

    many_labels = True

    def __init__(self, shift: str = "noise", images: int = 500) -> None:
        self._shift, self._images = (
            check_choice("shift", shift, SHIFTS),
            check_count("images", images),
        )

    def __call__(self, trial: Trial) -> float:
        return intervened_accuracy(trial.once(self._shifted))

    def control(self, trial: Trial) -> float:
        shifted = trial.once(self._shifted)
        return shifted.accuracy_of(shifted.task.decide(shifted.logits))

    def _shifted(self, trial: Trial) -> Trial:
        require_concepts(trial)
        if trial.data.inputs.tensor_shape is not None:
            raise NotApplicable("the inputs are tensors, and not pictures")
        data = dataclasses.replace(trial.data, inputs=_Shifted(trial.data.inputs, self._shift))
        return trial.on(data, sample(trial.rows, self._images, trial.seed))
