"""`annotate`: concept labels from words."""

import dataclasses
import os
from collections.abc import Sequence

import torch
from torch import Tensor

from xbottleneck.base.checks import check_seed
from xbottleneck.base.devices import DeviceLike, choose_device
from xbottleneck.base.errors import DataError, warn
from xbottleneck.base.seeding import seeded
from xbottleneck.data.alignment import align_concepts
from xbottleneck.data.as_data import DataLike, as_data
from xbottleneck.data.dataset import Data
from xbottleneck.data.model_labels import lay_under
from xbottleneck.data.schema import Concept, Concepts
from xbottleneck.features.cache import CacheLike
from xbottleneck.labelling import wording
from xbottleneck.labelling.annotators import AnnotatorLike, CheckedAnnotator, Query
from xbottleneck.labelling.checks import check_words
from xbottleneck.labelling.table import LabelsOutput


def annotate(
    data: DataLike,
    concepts: wording.WordsLike,
    *,
    annotator: AnnotatorLike = "siglip",
    template: str | Sequence[str] = wording.TEMPLATE,
    phrases: wording.Phrases | None = None,
    control: bool = True,
    out: str | os.PathLike[str] | None = None,
    overwrite: bool = False,
    device: DeviceLike = "auto",
    seed: int = 0,
    cache: CacheLike = True,
    progress: bool = True,
) -> Data:
    """New `Data`, with soft concept labels made from text wherever a person has given none.

    They are marked as model-labelled. `fit` learns from them, and nothing is scored against them.

    Args:
        data: Pictures or a folder. Its own concepts and labels are kept.
        concepts: A list of phrases (yes/no), a dict of name to values, ``data.concepts``, or a
            text file with one on each line.
        annotator: One of ``xb.available("annotators")``, or a name and a dict of its options; a
            transformers image-text model, by name or folder; or an object with ``embed_images``
            and ``embed_texts``.
        template: A sentence with ``{}`` where a phrase goes, or a list of them.
        phrases: One or more phrasings in place of a name, under ``"concept"`` for a yes/no concept
            and under ``"concept=value"`` for a value.
        control: Annotate meaningless words too, for `evaluate` to compare these with.
        out: A CSV file to write, which a person can edit and `load_images` reads.
        overwrite: Replace that file even if it holds something that ``data`` lacks.
        device: Where the annotator runs. ``"auto"`` takes an accelerator if there is one.
        seed: Seeds the meaningless words, and the split of a folder.
        cache: False to cache no image embeddings, or a folder to cache them in.
        progress: Show progress bars on standard error.
    """
    templates, ask = wording.check_templates(template), CheckedAnnotator(annotator)
    data = as_data(data, seed=check_seed(seed), progress=progress)
    if data.inputs.tensor_shape is not None:
        raise DataError(
            "An annotator needs pictures, but these inputs are tensors, already preprocessed for "
            "another model. Give the folder, or a data set with no transform."
        )
    words = wording.as_words(concepts, data.concepts, phrases)
    named, questions = words.concepts, wording.as_questions(words.concepts)
    kept = [named[c.name] if c in named else c for c in data.concepts]
    every = Concepts([*kept, *(c for c in named if c not in data.concepts)])
    given = align_concepts(data, every, data.person_values)
    output = None if out is None else LabelsOutput(out, data, overwrite)
    place = choose_device(device)
    neutral = wording.fill(templates, [""])

    def answers(asked: Concepts, phrasings: list[list[str]]) -> Tensor:
        texts = [wording.fill(templates, own) for own in phrasings]
        with seeded(seed):
            query = Query(data.inputs, asked, texts, neutral, place, cache, progress)
            return ask(query)

    def merged(new: Tensor, old: Tensor | None) -> Tensor:
        values = (
            torch.full_like(given, torch.nan) if old is None else align_concepts(data, every, old)
        )
        for concept in named:
            block = new[:, questions.span(concept.name)]
            if concept.is_yes_no:
                yes, no = (torch.tensor(concept.encode(word)) for word in ("yes", "no"))
                block = block * yes + (1 - block) * no
            values[:, every.span(concept.name)] = block
        return values

    values = answers(questions, wording.slot_phrases(words))
    controls = torch.full_like(values, torch.nan)
    if control:
        made_up = wording.meaningless_phrases(len(questions.slots), seed)
        controls = answers(_renamed(questions, made_up), made_up)
    earlier = data.model_labels
    values, record = lay_under(
        given,
        merged(values, earlier.values if earlier else None),
        merged(controls, earlier.control if earlier else None),
    )
    result = dataclasses.replace(data, concept_values=values, concepts=every, model_labels=record)
    if record is not None and (failures := check_words(result).describe_failures()):
        warn(f"{failures} Reword them, or label images for them.")
    if output is not None:
        output.write_labels(result)
    return result


def _renamed(concepts: Concepts, phrases: list[list[str]]) -> Concepts:
    """Concepts of the same shape and groups, named by a phrase for each slot."""
    groups, renamed = {name: f"group {at}" for at, name in enumerate(concepts.groups)}, []
    for concept in concepts:
        own = tuple(phrase for (phrase,) in phrases[concepts.span(concept.name)])
        renamed.append(Concept(own[0], own if concept.values else None, groups[concept.group]))
    return Concepts(renamed)
