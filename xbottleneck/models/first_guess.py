"""The first guess at a model's preprocessing and input shape, before any image is seen."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from xbottleneck.base.errors import UsageError, XBottleneckError, check_count
from xbottleneck.base.text import shape_text
from xbottleneck.models.declaration import (
    ASSUMED,
    DECLARED,
    PREPROCESSING,
    STORED,
    UNCHECKED,
    Declaration,
    Origins,
)
from xbottleneck.models.preprocessing import Decoding, Preprocessing
from xbottleneck.models.sources.plain import LIKELY_SIDES, Source
from xbottleneck.models.transform import Pipeline, Transform, is_processor

# Input shapes to try, each with the user's transform that produces it, if there is one.
Shapes = Mapping[tuple[int, ...], Transform | None]


def first_guess(source: Source) -> tuple[Pipeline, Origins]:
    declared = source.declared
    if declared.inherited:
        pipeline, origins = declared.inherited
        is_changed = declared.preprocessing or _says_size(declared)
        origins = origins.updated(reads_images=True) if declared.preprocessing else origins
        return pipeline, origins.updated(check=UNCHECKED) if is_changed else origins
    pipeline = Transform(declared.transform) if declared.transform else source.preprocessing()
    origin = STORED if source.stores_preprocessing(pipeline) else ASSUMED
    origins = Origins(dict.fromkeys(PREPROCESSING, origin) | {"weights": DECLARED})
    if (file := declared.checkpoint) is None:
        return pipeline, origins
    facts = {"weights": DECLARED if file.is_chosen else ASSUMED}
    facts |= {"input_size": STORED} if file.input_size else {}
    if file.transform_input:
        value, facts["transform_input"] = file.transform_input
        origins = origins.updated(transform_input=value)
    return pipeline, origins.updated(facts, weights=file.name)


def first_decoding(declared: Declaration) -> Decoding:
    """Use plain Pillow for a model that the user trained, as their training most likely did."""
    is_own = declared.checkpoint or (declared.transform and not is_processor(declared.transform))
    return declared.decoding.over(Decoding("pillow" if is_own else None))


def said_origins(source: Source, earlier: Origins) -> dict[str, str]:
    """Return the origins of the declared settings and of the class names."""
    declared = source.declared
    said = [*(PREPROCESSING if declared.transform else declared.preprocessing)]
    said += ["input_size"] * _says_size(declared)
    if not declared.inherited:
        said += ["decoding"] * bool(declared.decoding.mode)
        said += ["bit_depth"] * bool(declared.decoding.bit_depth)
    said += ["classes"] * (declared.classes is not None and "classes" not in earlier.of)
    is_stored = "classes" not in earlier.of and declared.classes is None and source.class_names()
    return ({"classes": STORED} if is_stored else {}) | dict.fromkeys(said, DECLARED)


def _says_size(declared: Declaration) -> bool:
    """Whether an image size was declared. Three numbers are a tensor's shape instead."""
    size = declared.input_size
    return size is not None and not (isinstance(size, Sequence) and len(size) == 3)


def likely_inputs(source: Source, own: Pipeline, size: int | Sequence[int] | None) -> Shapes:
    """Return the input shapes to try the model on, the most likely first."""
    sides = () if size is None else tuple(size) if isinstance(size, Sequence) else (size, size)
    if size is not None and len(sides) not in (2, 3):
        raise UsageError(f"input_size must be a side, or height and width; got {size!r}.")
    sides = tuple(check_count("input_size", side) for side in sides)
    if source.declared.transform:
        return _of_transform(source.declared.transform, sides)
    if len(sides) == 3:
        return {Preprocessing((sides[0], sides[1], sides[2])).input_size: None}
    height, width = sides or own.input_size[1:]
    full = Preprocessing((own.input_size[0], height, width)).input_size
    return dict.fromkeys(source.likely_shapes(full) if source.is_known or not sides else [full])


def _of_transform(function: Callable[..., Any], sides: tuple[int, ...]) -> Shapes:
    """Find the shapes that a transform gives, which may depend on the image's size and mode."""
    found: dict[tuple[int, ...], Transform] = {}
    errors = []
    for mode in ("RGB", "L"):
        for side in sides[-1:] or LIKELY_SIDES:
            transform = Transform(function, mode, side)
            try:
                found.setdefault(transform.input_size, transform)
            except XBottleneckError as error:
                errors.append(error)
    if not found:
        raise errors[0]
    first = next(iter(found.values()))
    first.require_repeatable()
    if len(sides) == 2 and first.has_one_size and first.input_size[1:] != sides:
        raise UsageError(
            f"input_size is {shape_text(sides)}, but the transform gives "
            f"{shape_text(first.input_size[1:])}. Leave input_size out."
        )
    if len(sides) == 3:
        return {sides: next((one for n, one in found.items() if n[0] == sides[0]), first)}
    return found
