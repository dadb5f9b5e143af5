"""Turning the arguments of `Audit.remove` into a `RepairRequest`, with the audit's defaults."""

import os
from collections import defaultdict
from collections.abc import Iterable
from typing import TypeAlias

import torch

from xbottleneck.auditing.contents import AuditContents
from xbottleneck.auditing.marks import FINE, SHORTCUT, Marks
from xbottleneck.auditing.results import as_saved
from xbottleneck.base.errors import DataError, UsageError
from xbottleneck.base.registry import available
from xbottleneck.base.text import key, quote
from xbottleneck.confounds.groups import ByLike, named_columns
from xbottleneck.data.as_data import DataLike, as_data
from xbottleneck.data.dataset import Data
from xbottleneck.data.schema import Concepts
from xbottleneck.models.task import as_marks
from xbottleneck.patterns.pattern import Pattern
from xbottleneck.repair.request import RepairRequest
from xbottleneck.setup_check.labels import with_own_names
from xbottleneck.swaps.augmentation import Target
from xbottleneck.swaps.cue import DEFAULT_CUES, SPOT, WHOLE_SPOT, CheckedCue, CueLike, checked_cues
from xbottleneck.swaps.experiment import LEAST_DONORS
from xbottleneck.swaps.findings import NO_SIGN, Finding
from xbottleneck.swaps.subject import SubjectLike, is_auto

_One: TypeAlias = Finding | Pattern | int | str | os.PathLike[str]
WhatLike: TypeAlias = _One | Iterable[_One]
# The findings and patterns to remove, and the findings that are marked as fine.
Chosen: TypeAlias = tuple[list[Finding | Pattern], list[Finding]]
AS_AUDITED = "as audited"
_FILTERS = ("tone", "grain", "saturation", "sharpness")


def chosen_by(audit: AuditContents, what: WhatLike) -> Chosen:
    """Look up findings, patterns and files of marks among the audit's own."""
    chosen: list[Finding | Pattern] = []
    fine: list[Finding] = []
    for one in what if isinstance(what, Iterable) and not isinstance(what, str) else [what]:
        if isinstance(one, str | os.PathLike):
            marked = _marked(audit, one)
            chosen, fine = chosen + marked[0], fine + marked[1]
        elif isinstance(one, Finding):
            chosen.append(own_finding(audit, one))
        else:
            chosen.append(audit.pattern(one))
    return list(dict.fromkeys(chosen)), fine


def own_finding(audit: AuditContents, given: Finding) -> Finding:
    """Findings are compared by value, so that a loaded audit accepts those of the original."""
    wanted = as_saved(given)
    for own in audit.findings:
        if as_saved(own) == wanted:
            return own
    raise UsageError(f"{given!r} is from another audit.")


def _marked(audit: AuditContents, path: str | os.PathLike[str]) -> Chosen:
    """Read a file of marks, and give the audit's patterns the names that it holds."""
    marks = Marks.read(path)
    if marks.audit != audit.identity:
        raise DataError(f"{path} is about another audit. Load the one that its report came from.")
    by_key = {(key(cue), key(name or "")): mark for (cue, name), mark in marks.findings.items()}
    tested = {one.key for one in audit.findings}
    for cue, name in (test for test, mark in by_key.items() if mark == SHORTCUT):
        if (cue, name) not in tested:
            raise DataError(f"{path} marks {quote(cue)} for {quote(name)}, which was not tested.")
    patterns = [audit.pattern(at) for at, mark in marks.patterns.items() if mark == SHORTCUT]
    for index, name in marks.names.items():
        audit.pattern(index).name = name

    def mark_of(one: Finding) -> str | None:
        given = marks.patterns.get(one.pattern.id) if one.pattern else by_key.get(one.key)
        return given or (SHORTCUT if one.is_shortcut and marks.has_findings else None)

    shortcuts = [one for one in audit.findings if mark_of(one) == SHORTCUT]
    return [*shortcuts, *patterns], [one for one in audit.findings if mark_of(one) == FINE]


def request_of(
    audit: AuditContents,
    what: WhatLike,
    data: DataLike | None,
    cues: CueLike | Iterable[CueLike] | None,
    subject: SubjectLike,
    by: ByLike,
    progress: bool,
) -> RepairRequest:
    plan, (chosen, fine) = audit.results.plan, chosen_by(audit, what)
    if not chosen:
        raise UsageError("No shortcut or pattern was given or marked, so none can be removed.")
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
    targets, record = _targets(audit, chosen, known), audit.record
    sizes = as_marks(record.classes[record.rows], len(audit.classes)).sum(0)
    small = ((sizes > 0) & (sizes < LEAST_DONORS)).nonzero()[:, 0].tolist()
    return RepairRequest(
        targets=targets,
        classes=audit.classes,
        small_classes=small,
        dictionary=audit.dictionary,
        data=given,
        check=audit.data if is_audited else None,
        cues=list(known.values()),
        allowed={one.key for one in audit.findings if one.allowed or one in fine},
        spared=_spared(audit, fine, targets, small),
        subject=subject,
        has_distinct_subject=audit.results.subject == "auto",
        found_masks=audit.results.found_masks if is_audited and is_auto(subject) else None,
        columns=columns,
        threshold=audit.results.threshold,
    )


def _spared(
    audit: AuditContents, fine: list[Finding], targets: list[Target], small: list[int]
) -> set[int]:
    """The classes with an allowed cue. A test that showed no sign counts if its cue is swapped."""
    swapped = {key(one.cue_name) for one in targets}
    return {
        at
        for one in audit.findings
        # A fair spot or pattern lies on the subject, which the swaps keep.
        if one.cue != SPOT
        if one in fine or (one.allowed and (one.pattern is None or one.pattern.suspect))
        if one.has_control and (one.verdict != NO_SIGN or key(one.cue) in swapped)
        for at in (small if one.class_name is None else [audit.classes.index(one.class_name)])
    }


def _audited_data(audit: AuditContents) -> Data:
    inputs, record = audit.require_images().inputs, audit.record
    if audit.results.plan:
        return audit.results.plan.data
    # An audit in an old format kept whole images, but not its data.
    splits = {"train": record.rows[torch.isin(record.rows, inputs.available())]}
    none, task = torch.empty(len(inputs), 0), audit.task
    return Data(inputs, record.labels.long(), none, Concepts(), audit.classes, splits, task=task)


def _audited_subject(audit: AuditContents, is_audited: bool) -> SubjectLike:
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
    audit: AuditContents, what: list[Finding | Pattern], cues: dict[str, CheckedCue]
) -> list[Target]:
    """A class's patterns are one target, since each may be only a part of a frame or a tint.

    A filter of the whole image is left out if its cause is removed, since it would also change the
    subject for nothing.
    """
    causes = {one.cue for one in what if isinstance(one, Finding) and not one.cause} & set(cues)
    targets: list[Target] = []
    patterns: dict[str, dict[Pattern, None]] = defaultdict(dict)
    for one in what:
        if not isinstance(one, Finding):
            patterns[one.class_name][one] = None
        elif one.pattern is not None:
            patterns[one.pattern.class_name][one.pattern] = None
        elif one.cue == SPOT:
            targets.append(
                Target(audit.classes.index(str(one.class_name)), WHOLE_SPOT, is_shown=True)
            )
        elif one.cause in causes and one.cue in _FILTERS:
            continue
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
