"""The arguments of `Audit.remove`. What is left out is taken from the audit."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Iterable
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

import pandas as pd
import torch

from xbottleneck.base.errors import UsageError
from xbottleneck.base.registry import available
from xbottleneck.base.text import key, quote
from xbottleneck.cues.cue import DEFAULT_CUES, CheckedCue, CueLike, checked_cues
from xbottleneck.cues.findings import Finding
from xbottleneck.cues.groups import ByLike, named_columns
from xbottleneck.cues.subject import SubjectLike
from xbottleneck.data.as_data import DataLike, as_data
from xbottleneck.data.dataset import Data
from xbottleneck.data.schema import Concepts
from xbottleneck.data.task import task_of
from xbottleneck.patterns.repair.swaps import Target
from xbottleneck.patterns.results import Pattern
from xbottleneck.setup_check.labels import with_own_names

if TYPE_CHECKING:
    from xbottleneck.patterns.model import Audit

WhatLike: TypeAlias = (
    Finding | Pattern | int | Iterable[Finding | Pattern | int] | str | os.PathLike[str]
)
AS_AUDITED = "as audited"


class Request(NamedTuple):
    """What is to be removed, and from which images.

    Attributes:
        is_audited: Whether the data is that of the audit.
        cues: All that are tested again.
    """

    targets: list[Target]
    data: Data
    is_audited: bool
    cues: list[CheckedCue]
    subject: SubjectLike
    columns: dict[str, pd.Categorical]


def request_of(
    audit: Audit,
    what: list[Finding | Pattern],
    data: DataLike | None,
    cues: CueLike | Iterable[CueLike] | None,
    subject: SubjectLike,
    by: ByLike,
    progress: bool,
) -> Request:
    plan = audit.results.plan
    if data is None:
        given = _audited_data(audit)
    else:
        given = as_data(data, "train", progress=progress).read_by(audit.backbone)
        given = with_own_names(given, audit.classes)
    is_audited = data is None or audit.is_of(given)
    # A saved audit keeps only the names of its cues.
    names = {one.cue for one in audit.findings} & set(available("cues")) or DEFAULT_CUES
    own = plan.cues if plan else checked_cues(sorted(names))
    known = {key(cue.name): cue for cue in (*own, *checked_cues(cues or ()))}
    if isinstance(subject, str) and subject == AS_AUDITED:
        subject = _audited_subject(audit, is_audited)
    if by is None and plan and is_audited:
        columns = plan.columns
    else:
        by = [n for n in given.columns if n in {g.by for g in audit.groups}] if by is None else by
        columns = named_columns(by, given)
    targets = _targets(audit, what, known)
    return Request(targets, given, is_audited, list(known.values()), subject, columns)


def _audited_data(audit: Audit) -> Data:
    inputs, record = audit.require_images().inputs, audit.record
    if audit.results.audited is not None:
        return audit.results.audited
    splits = {"train": record.rows[torch.isin(record.rows, inputs.available())]}
    none, task = torch.empty(len(inputs), 0), task_of(audit.many_labels)
    return Data(inputs, record.labels.long(), none, Concepts(), audit.classes, splits, task=task)


def _audited_subject(audit: Audit, is_audited: bool) -> SubjectLike:
    plan, kind = audit.results.plan, audit.results.subject
    if kind != "given":
        return kind
    if plan and (is_audited or isinstance(plan.subject, str | os.PathLike)):
        return plan.subject
    raise UsageError(
        "The audit was given masks or boxes, which it does not hold for these images. Give them "
        "again, with subject= or --subject."
    )


def _targets(
    audit: Audit, what: list[Finding | Pattern], cues: dict[str, CheckedCue]
) -> list[Target]:
    """A class's patterns are one target, since each may be only a part of a frame or a tint."""
    targets: list[Target] = []
    patterns: dict[str, dict[Pattern, None]] = defaultdict(dict)
    for one in what:
        if not isinstance(one, Finding):
            patterns[one.class_name][one] = None
        elif one.pattern is not None:
            patterns[one.pattern.class_name][one.pattern] = None
        elif key(one.cue) in cues:
            at = None if one.class_name is None else audit.classes.index(one.class_name)
            targets.append(Target(at, cues[key(one.cue)], is_shown=one.is_shown))
        else:
            raise UsageError(
                f"The cue {quote(one.cue)} has options or code that a saved audit does not hold. "
                "Give it again, with cues= or --cue."
            )
    shown = [one.pattern for one in audit.findings if one.is_shown]
    for name, own in patterns.items():
        is_shown = any(one in shown for one in own)
        targets.append(Target(audit.classes.index(name), None, tuple(own), is_shown))
    return targets
