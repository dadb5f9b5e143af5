"""One check of a data set after it is read, for what no single column shows."""

from collections.abc import Hashable, Sequence

import numpy as np
import pandas as pd

from xbottleneck.base.errors import itemize, warn
from xbottleneck.base.names import printable, quote, quote_all
from xbottleneck.data.dataset import Data
from xbottleneck.data.listing import Listing
from xbottleneck.data.slots import SlotLayout
from xbottleneck.data.tables.headings import names_a_case
from xbottleneck.data.tables.roles import one_to_one

# In fewer rows than this, a column may be constant, or match the class, by chance.
_LEAST_ROWS = 12
_LEAST_SUBJECTS = 5


def review(data: Data, listing: Listing, splits: np.ndarray, is_sparse: bool) -> tuple[str, ...]:
    """Warn of each fault. Returns those that a reader of scores must know."""
    unlabelled = (~data.task.is_known(data.labels)).nonzero().flatten().tolist()
    has_column = not {"class", "label"}.isdisjoint(listing.roles.values())
    if unlabelled and not is_sparse and (has_column or len(unlabelled) < len(data)):
        cause = 'their cells are empty, or say "NA" or the like. If such a word is a class, list '
        cause += "the words that do mean unknown in unknown=[...]"
        warn(
            f"{len(unlabelled):,} of {len(data):,} images, such as {listing.paths[unlabelled[0]]}, "
            f"have no label: {cause if has_column else 'they are in no class folder'}."
        )
    if not is_sparse:
        _review_concepts(data, listing.is_per_class)
    return tuple(
        note
        for name, ids in listing.subjects.items()
        for note in _review_subjects(name, ids, splits)
    )


def _review_concepts(data: Data, is_per_class: bool) -> None:
    constant, twins, labels = [], [], data.labels.numpy()
    indices = SlotLayout(data.concepts).indices(data.concept_values).numpy().T
    for concept, own in zip(data.concepts, indices, strict=True):
        if (own >= 0).sum() < _LEAST_ROWS:
            continue
        if len(np.unique(own[own >= 0])) == 1:
            constant.append(concept.name)
        elif labels.ndim == 1 and not is_per_class and one_to_one(own, labels):
            twins.append(concept.name)
    if constant:
        warn(
            f"Only one value of {quote_all(constant)} is ever given, so a model cannot learn to "
            "tell it, and it gets no score. Leave it out with concepts=; or, if an empty cell "
            'means no, pass blank="no".'
        )
    if twins:
        warn(
            f"The values of {quote_all(twins)} match the classes one to one. If that is the class "
            "under another name, it explains nothing: leave it out with concepts=."
        )


def is_subject(name: str, ids: np.ndarray) -> bool:
    """A site's or a camera's id is no subject, and nor is a column with a handful of values."""
    return names_a_case(name) and len(np.unique(ids[ids >= 0])) >= _LEAST_SUBJECTS


def _review_subjects(name: str, ids: np.ndarray, splits: np.ndarray) -> list[str]:
    counts = pd.Series(splits[ids >= 0]).groupby(ids[ids >= 0]).nunique()
    # A column with a handful of values, such as a site's id, is no subject.
    if not (shared := int((counts > 1).sum())) or len(counts) < _LEAST_SUBJECTS:
        return []
    note = (
        f"{shared:,} of the {len(counts):,} values of {quote(name)} are in more than one split. "
        "If it tells whom an image is of, that flatters the scores."
    )
    warn(f"{note} Keep each in one split; where the split is ours, pass group={quote(name)}.")
    return [note]


def report_leaks(
    paths: Sequence[object], identities: Sequence[Hashable], splits: np.ndarray
) -> tuple[str, ...]:
    first: dict[Hashable, int] = {}
    leaks = []
    for row, identity in enumerate(identities):
        earlier = first.setdefault(identity, row)
        if splits[earlier] != splits[row]:
            again = "also" if paths[earlier] == paths[row] else f"a copy, {paths[row]}, is"
            leak = f"{paths[earlier]} is in {splits[earlier]}, and {again} in {splits[row]}."
            leaks.append(printable(leak))
    if not leaks:
        return ()
    note = f"The same image is in two splits ({len(leaks):,} in all), which flatters the scores."
    warn(f"{note} Keep each in one split:{itemize(leaks, 5)}")
    return (note,)
