"""How a model is run, and where each part of that came from."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

from xbottleneck.backbone.decoding import Decoding
from xbottleneck.backbone.preprocessing import Preprocessing
from xbottleneck.backbone.transform import Pipeline
from xbottleneck.base.names import plain, printable, quote_all, shape_text

DECLARED, STORED, FOUND, ASSUMED = "declared", "stored", "found", "assumed"
PREPROCESSING = ("input_size", "crop_mode", "crop_pct", "interpolation", "mean", "std")
# What weights are called that came from no checkpoint file.
OWN_WEIGHTS = "the model's own"
UNCHECKED = "Unchecked: it was not run on labelled images."


@dataclass(frozen=True)
class Origins:
    """What a backbone remembers of its set-up, beside the values themselves.

    Attributes:
        of: For each field of `Preprocessing`, ``weights``, ``classes`` and the decoding, whether it
            was declared by the user, stored with the model, found by the check, or only assumed.
        weights: What the weights are called.
        check: A sentence on what the check showed.
        is_settled: Whether the set-up is fixed, so that no later check may change it.
    """

    of: Mapping[str, str] = field(default_factory=dict)
    weights: str = OWN_WEIGHTS
    check: str = UNCHECKED
    is_settled: bool = False

    def __getitem__(self, part: str) -> str:
        return self.of.get(part, ASSUMED)

    def updated(self, of: Mapping[str, str] | None = None, **changes: Any) -> Self:
        return dataclasses.replace(self, of={**self.of, **(of or {})}, **changes)


@dataclass(frozen=True, repr=False)
class Setup:
    """The set-up that a result was measured with. It prints as one line.

    Attributes:
        values: ``weights``, ``size``, ``resize``, ``statistics`` and ``classes``; and where they
            apply, ``crop``, ``interpolation``, ``decoding`` and ``bit_depth``.
        origins: For each, ``"declared"``, ``"stored"``, ``"found"`` or ``"assumed"``.
        check: What the check showed, or why there was none.
    """

    values: Mapping[str, Any]
    origins: Mapping[str, str]
    check: str

    @classmethod
    def of(
        cls,
        pipeline: Pipeline | None,
        shape: Sequence[int],
        decoding: Decoding,
        origins: Origins,
        classes: Sequence[str],
    ) -> Self:
        """``pipeline`` is None if the inputs were tensors."""
        values: dict[str, Any] = {"weights": origins.weights, **_values(pipeline, shape)}
        reading = {"decoding": decoding.mode or "viewer", "bit_depth": decoding.bit_depth}
        values |= {
            name: value for name, value in reading.items() if pipeline and name in origins.of
        }
        values["classes"] = list(classes)
        fields = {"size": "input_size", "resize": "crop_mode", "crop": "crop_pct"}
        fields["statistics"] = "mean" if origins["mean"] != DECLARED else "std"
        sources = {name: origins[fields.get(name, name)] for name in values}
        if pipeline is None:
            sources |= dict.fromkeys(_values(None, shape), DECLARED)
        return cls(values, sources, origins.check)

    def to_dict(self) -> dict[str, Any]:
        parts = {n: {"value": value, "origin": self.origins[n]} for n, value in self.values.items()}
        return {**parts, "check": self.check, "text": str(self)}

    def __repr__(self) -> str:
        parts = [f"{_text(name, one)} ({self.origins[name]})" for name, one in self.values.items()]
        return printable(f"Set-up: {'; '.join(parts)}. {self.check}")


def _values(pipeline: Pipeline | None, shape: Sequence[int]) -> dict[str, Any]:
    if pipeline is None:
        return dict.fromkeys(("size", "resize", "statistics"), "as in the tensors")
    size = list(shape[1:])
    if isinstance(pipeline, Preprocessing):
        crop = {} if pipeline.crop_pct == 1 else {"crop": pipeline.crop_pct}
        values = {"size": size, "resize": pipeline.crop_mode, **crop}
        statistics = {"mean": list(pipeline.mean), "std": list(pipeline.std)}
        return {**values, "interpolation": pipeline.interpolation, "statistics": statistics}
    own, colours = f"by {pipeline.name}", pipeline.colours
    measured = colours and {"mean": list(colours.mean), "std": list(colours.std)}
    return {"size": size, "resize": own, "statistics": measured or own}


def numbers_text(values: Sequence[float]) -> str:
    """As ``--mean`` takes them."""
    texts = [f"{value:.4g}" for value in values]
    return ",".join(texts[:1] if len(set(texts)) == 1 else texts)


def _text(name: str, value: Any) -> str:
    if name == "classes":
        return f"class order {quote_all(value, 6) if value else 'by number'}"
    if isinstance(value, dict):
        return f"{name} mean {numbers_text(value['mean'])} and std {numbers_text(value['std'])}"
    if isinstance(value, list):
        return f"{name} {shape_text(value)}"
    return f"{name} {value:.4g}" if isinstance(value, float) else f"{plain(name)} {value}"
