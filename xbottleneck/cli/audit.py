"""The commands ``audit`` and ``remove``."""

from pathlib import Path
from typing import Annotated, Any

import typer

import xbottleneck as xb
from xbottleneck.base.changes import together
from xbottleneck.base.errors import UsageError
from xbottleneck.base.files import Output, discard_unedited
from xbottleneck.base.text import quote
from xbottleneck.cli import classifiers, options
from xbottleneck.cli.options import MAIN, OUT, OUTPUT, TRAINING, HelpPanel

_STATUS = {"pass": 0, "shortcut": 3, "cannot tell": 4}
_TESTS = HelpPanel("Tests and verdict")
_PATTERNS = HelpPanel("Patterns and page")
_AS_AUDITED = HelpPanel("Options to repeat from the audit")


@options.grouped("checkpoint", "classes", "transform", "table")
def audit(
    context: typer.Context,
    model: classifiers.Model,
    folder: options.Folder,
    *,
    out: Annotated[Path, MAIN("The folder for the report and the audit.", *OUT)] = Path("audit"),
    only: Annotated[list[str] | None, _TESTS("Audit only this class. Repeatable.")] = None,
    cue: Annotated[
        list[str] | None,
        _TESTS(
            "Test this cue, not the defaults: NAME[:OPTION=VALUE,…] or FILE.py:NAME. Repeatable."
        ),
    ] = None,
    subject: Annotated[
        str, _TESTS("How to locate the subject: auto, a folder of masks, boxes (CUB's) or none.")
    ] = "auto",
    by: Annotated[list[str] | None, _TESTS("Measure accuracy by this column. Repeatable.")] = None,
    threshold: Annotated[
        float | None,
        _TESTS(
            "A cue is a shortcut if it changes this fraction more predictions than a control.",
            show_default="0.1",
        ),
    ] = None,
    budget: Annotated[
        int | None,
        _TESTS("Test at most this many classes, most suspect first.", min=1, show_default="200"),
    ] = None,
    baseline: Annotated[
        str | None, _TESTS("An older audit of the same images. Only new shortcuts then count.")
    ] = None,
    names: Annotated[bool, _PATTERNS("Guess names for patterns. Needs xbottleneck[text].")] = True,
    named: Annotated[
        int | None, _PATTERNS("How many patterns to name.", min=0, show_default="the suspects")
    ] = None,
    phrases: Annotated[Path | None, _PATTERNS("A file of candidate names, one per line.")] = None,
    effects: Annotated[bool, _PATTERNS("Measure the effect of hiding each pattern.")] = True,
    debate: Annotated[bool, _PATTERNS("Show a debate for each image on the page.")] = True,
    images: Annotated[int, _PATTERNS("How many images the page shows.", min=1)] = 16,
    setup: classifiers.ModelOptions,
    backbone: classifiers.Backbone = None,
    tables: options.Tables,
    allow: Annotated[
        list[str] | None,
        MAIN("Waive a test: CUE, CUE:CLASS, groups, sources or marks.json. Repeatable."),
    ] = None,
    fail: Annotated[
        bool, MAIN("Exit with 3 for a shortcut, or 4 if the audit cannot tell.", "--fail")
    ] = False,
    run: options.RunOptions,
    examples: options.Examples = None,
    file_names: options.FileNames = True,
    overwrite: options.Overwrite = False,
    as_json: options.Json = False,
) -> None:
    """Test a classifier for spurious correlations (shortcuts).

    The audit swaps cues, such as the background, between images of different classes, and counts
    the predictions that change. It prints a verdict, and writes an HTML report with examples.
    """
    from xbottleneck.api.storage import check_target, discard
    from xbottleneck.auditing.display import MOST_LISTED
    from xbottleneck.cli.next_steps import next_steps
    from xbottleneck.display.canvas import picture_output
    from xbottleneck.features.patches import reading_once
    from xbottleneck.patterns.pattern import listed_patterns
    from xbottleneck.reporting.rendering import page_output

    out, saving = out.expanduser(), dict[str, Any](examples=examples, overwrite=overwrite)
    older = None if baseline is None else _baseline(baseline, out)
    for name in ("audit", "debate"):
        check_target(out / name, name, overwrite)
    proof, crops = (picture_output(out / f"{n}.png", overwrite) for n in ("findings", "patterns"))
    page = page_output(out / "report.html", "report", overwrite).path
    net = classifiers.classifier(model, setup, backbone, tables.many_labels)
    data, how = tables.images(folder), run._asdict()
    options.check_outside(out, folder, data)
    options.say_data(data)
    context.with_resource(reading_once())
    result = xb.audit(
        net,
        data,
        cues=[classifiers.cue(text) for text in cue] if cue else None,
        subject=None if subject == "none" else subject,
        allow=allow or (),
        baseline=older,
        by=by,
        classes=only or None,
        names=names and (options.lines(phrases) or True),
        effects=effects,
        **options.without_none(threshold=threshold, budget=budget, named=named, examples=examples),
        **how,
    )
    debater = None
    if debate and result.has_map and not result.task.many_labels:
        # The page knows the labels, so it has no need of precedents, which are slow to find.
        debater = xb.wrap_with_debate(result, precedents=0, subject=subject != "none")
        xb.fit(debater, data, **how)
    shown: dict[str, Any] = {"images": images, "split": "all", "title": "What the model relies on"}
    shown |= {"file_names": file_names, "commands": next_steps(context, out), **how}
    with together():
        with options.afterwards():
            xb.save(result, out / "audit", **saving)
            if debater is None:
                discard(out / "debate", "debate", overwrite)
            else:
                xb.save(debater, out / "debate", **saving)
        patterns = listed_patterns(result.patterns)[:MOST_LISTED]
        for picture, drawn in ((proof, result.causes + result.questions), (crops, patterns)):
            if any(one.examples for one in drawn):
                result.plot(picture.path, None if picture is proof else drawn, overwrite=overwrite)
            else:
                picture.discard()
        xb.report(result, data, page, debate=debater, baselines=[], overwrite=overwrite, **shown)
    text, record = options.text_of(result), {**result.to_dict(), "report": str(page)}
    if older is not None:
        changes = xb.Differences.between(older.findings, result.findings)
        text += f"\n\nAgainst the baseline:\n{changes}"
        record["against"] = changes.to_dict()
    text += f"\n\nThe audit is saved in {out / 'audit'}. For the full results, open {page}"
    options.emit(text, as_json, record)
    if fail and (status := _STATUS[result.verdict]):
        raise typer.Exit(status)


def _baseline(given: str, out: Path) -> Any:
    """Read an older audit's config alone, since its model may need code that is now gone."""
    from xbottleneck.api.storage import from_config
    from xbottleneck.auditing.results import saved_baseline

    folder = Path(classifiers.audit_folder(given)).expanduser()
    if folder.resolve() == (out / "audit").resolve():
        raise UsageError(
            f"The new audit would replace the baseline in {folder}. Give another folder with --out."
        )
    return from_config(folder, saved_baseline)


@options.grouped()
def remove(
    context: typer.Context,
    audit: Annotated[str, typer.Argument(help="The folder that `audit` wrote, or a saved audit.")],
    folder: Annotated[Path | None, typer.Argument(help="The images that were audited.")] = None,
    *,
    out: Annotated[Path, MAIN("The folder for the repaired model.", *OUT)],
    only: Annotated[
        list[str] | None, MAIN("Remove only this cue, as CUE or CUE:CLASS. Repeatable.")
    ] = None,
    pattern: Annotated[list[int] | None, MAIN("Remove this pattern, by id. Repeatable.")] = None,
    marks: Annotated[Path | None, MAIN("The marks.json from the audit's page.")] = None,
    finetune: Annotated[bool, MAIN("Train every layer, not only the last.")] = False,
    epochs: Annotated[int | None, TRAINING("The number of epochs for --finetune.", min=1)] = None,
    learning_rate: Annotated[float | None, TRAINING("The learning rate for --finetune.")] = None,
    by: Annotated[
        list[str] | None, TRAINING("Balance groups by this column, not the audit's. Repeatable.")
    ] = None,
    protect_missing: Annotated[
        bool, TRAINING("Preserve the accuracy of classes that have few images or none.")
    ] = True,
    cue: Annotated[list[str] | None, _AS_AUDITED("Your own cue, as given to `audit`.")] = None,
    subject: Annotated[
        str | None, _AS_AUDITED("Your folder of masks, as given to `audit`.")
    ] = None,
    backbone: classifiers.Backbone = None,
    transform: classifiers.Transform = None,
    tables: options.Tables,
    seed: options.Seed = 0,
    device: options.Device = "auto",
    force: Annotated[bool, OUTPUT("Save the model even if it got worse.", "--force")] = False,
    file_names: options.FileNames = True,
    overwrite: options.Overwrite = False,
    as_json: options.Json = False,
) -> None:
    """Repair an audited model by removing its shortcuts."""
    from xbottleneck.api.storage import check_target, holds_model
    from xbottleneck.auditing.removal import chosen_by
    from xbottleneck.cli.next_steps import after_repair
    from xbottleneck.models.building import CHECKPOINT_NAMES, as_checkpoint, checkpoint_name
    from xbottleneck.reporting.rendering import page_output

    check_target(out := out.expanduser(), "repaired", overwrite)
    # The page holds the user's images, so it stays outside the model's folder, which gets shared.
    page = Path(f"{out.resolve()}.html")
    earlier_page = page_output(page, "report", overwrite)
    loaded = classifiers.saved_audit(audit, backbone, transform)
    weights = Output(out / checkpoint_name(loaded.backbone), "checkpoint", overwrite)
    what = [*_named_findings(loaded, only or []), *(pattern or ()), *([marks] if marks else [])]
    if not chosen_by(loaded, what := what or loaded.shortcuts)[0]:
        found = (
            "Every shortcut is marked as fine"
            if loaded.shortcuts
            else "The audit found no shortcut"
        )
        reason = (
            f"{found}, so nothing was removed or written. To remove something else, name it with "
            "--only, --pattern or --marks."
        )
        options.emit(reason, as_json, {"verdict": "no better", "reason": reason})
        return
    how = options.without_none(epochs=epochs, learning_rate=learning_rate, subject=subject)
    if subject == "none":
        how["subject"] = None
    data = None if folder is None else tables.images(folder)
    repaired = loaded.remove(
        what,
        data,
        finetune,
        by=by,
        cues=[classifiers.cue(text) for text in cue or ()],
        protect_missing=protect_missing,
        seed=seed,
        device=device,
        **how,
    )
    options.emit(repaired, as_json)

    def report(page: Path) -> None:
        assert data is not None
        shown: dict[str, Any] = {"split": "test" if "test" in data.splits else "all"}
        shown |= {"title": "The repaired model", "baselines": [], "file_names": file_names}
        shown["commands"] = after_repair(context, out)
        xb.report(repaired, data, page, seed=seed, device=device, overwrite=overwrite, **shown)

    if repaired.is_worse and not force:
        # A refused repair gets a page too, which must not replace the page of a saved one.
        page = page.with_stem(f"{page.stem}-refused") if holds_model(out) else page
        if data is not None:
            report(page)
            options.say(f"For the full results, open {page}")
        repaired.require_accepted()
    has_weights = repaired.classifier.wrapped is None
    with together():
        saved = xb.save(repaired.accept(), out, overwrite=overwrite)
        if has_weights:
            weights.write(lambda: as_checkpoint(repaired.backbone))
        # An earlier repair's weights may be in the other kind of file.
        stale = {out / name for name in CHECKPOINT_NAMES} - {weights.path if has_weights else None}
        discard_unedited(stale, "checkpoint")
        if data is None:
            earlier_page.discard()
        else:
            report(page)
    options.say(f"Saved the repaired model to {saved}")
    if has_weights:
        options.say(f"To use it in your own code, load the weights in {weights.path}")
    if data is not None:
        options.say(f"For the full results, open {page}")


def _named_findings(audit: Any, entries: list[str]) -> list[Any]:
    """The findings that `--only` names. A pattern's finding counts only if it is a shortcut."""
    from xbottleneck.auditing.marks import Allowed

    found, cues = [], list(dict.fromkeys(one.cue for one in audit.findings))
    for entry in entries:
        named = Allowed(entry, cues, audit.classes, "--only")
        own = [
            one
            for one in audit.findings
            if named.has(one.cue, one.class_name and audit.classes.index(one.class_name))
            if one.pattern is None or one.is_shortcut
        ]
        if not own:
            raise UsageError(f"The audit has no finding to remove for {quote(entry)}.")
        found += own
    return found
