"""``audit`` and ``remove``."""

from pathlib import Path
from typing import Annotated, Any

import typer

import xbottleneck as xb
from xbottleneck.base import parallel
from xbottleneck.base.errors import UsageError
from xbottleneck.base.text import quote
from xbottleneck.cli import classifiers, options


@options.shared
def audit(
    context: typer.Context,
    model: classifiers.Model,
    folder: options.Folder,
    out: Annotated[
        Path, typer.Option("--out", "-o", help="A folder for the page, the audit and a debate.")
    ] = Path("audit"),
    setup: classifiers.Setup = classifiers.NOTHING_SAID,
    backbone: classifiers.Backbone = None,
    only: Annotated[
        list[str] | None, typer.Option(help="A class to audit; repeat for more.")
    ] = None,
    tables: options.Tables = options.NO_TABLES,
    cue: Annotated[
        list[str] | None,
        typer.Option(
            help="NAME[:OPTION=VALUE,…] or FILE.py:NAME, in place of the usual; repeat it."
        ),
    ] = None,
    subject: Annotated[
        str, typer.Option(help="Where it is: auto, a folder of masks, boxes (CUB's), or none.")
    ] = "auto",
    allow: Annotated[
        list[str] | None,
        typer.Option(help="Fair evidence: CUE, CUE:CLASS or the page's marks.json; repeat it."),
    ] = None,
    by: Annotated[
        list[str] | None, typer.Option(help="A column to measure accuracy within; repeat for more.")
    ] = None,
    threshold: Annotated[
        float | None,
        typer.Option(help="The share of flips, beyond the control's, that counts: 0.1."),
    ] = None,
    baseline: Annotated[
        str | None, typer.Option(help="An older audit, to tell what is new, gone or changed.")
    ] = None,
    fail: Annotated[
        bool,
        typer.Option(
            "--fail", help="Exit with 3 for a shortcut; with --baseline, a new or larger one."
        ),
    ] = False,
    names: Annotated[bool, typer.Option(help="Guess names. It needs the extra text.")] = True,
    named: Annotated[int | None, typer.Option(min=0, help="How many patterns to name: 12.")] = None,
    phrases: Annotated[
        Path | None, typer.Option(help="Your own phrases to name with, one to a line.")
    ] = None,
    effects: Annotated[bool, typer.Option(help="Measure what hiding each pattern does.")] = True,
    debate: Annotated[bool, typer.Option(help="Show a debate for each image on the page.")] = True,
    images: Annotated[int, typer.Option(min=1, help="How many the page shows.")] = 50,
    seed: options.Seed = 0,
    cache: options.Cache = True,
    device: options.Device = "auto",
    examples: options.Examples = None,
    file_names: options.FileNames = True,
    overwrite: options.Overwrite = False,
    as_json: options.Json = False,
) -> None:
    """Test a classifier for shortcuts, find what each class relies on, and write a page."""
    from xbottleneck.api.storage import check_target, discard
    from xbottleneck.cli.next_steps import next_steps
    from xbottleneck.cues.findings import UNCLEAR, Differences
    from xbottleneck.patterns.display import MOST_LISTED, listed_patterns
    from xbottleneck.reporting.rendering import page_output

    out, saving = out.expanduser(), dict[str, Any](examples=examples, overwrite=overwrite)
    page, pictures = out / "report.html", (out / "findings.png", out / "patterns.png")

    def check_targets() -> None:
        for name in ("audit", "debate"):
            check_target(out / name, name, overwrite)
        for picture in pictures:
            options.check_plot(picture, overwrite)
        page_output(page, "report", overwrite)

    check_targets()
    older = None if baseline is None else _findings_of(baseline)
    net = classifiers.classifier(model, setup, backbone, tables.many_labels)
    data, how = tables.images(folder), dict[str, Any](seed=seed, cache=cache, device=device)
    options.check_outside(out, folder, data)
    options.say(repr(data))
    asked: dict[str, Any] = {"threshold": threshold, "named": named}
    result = xb.audit(
        net,
        data,
        cues=[classifiers.cue(text) for text in cue] if cue else None,
        subject=None if subject == "none" else subject,
        allow=allow or (),
        by=by,
        classes=only or None,
        names=names and (options.lines(phrases) or True),
        effects=effects,
        **{name: value for name, value in asked.items() if value is not None},
        **how,
    )
    parallel.from_first(check_targets)  # a person may have edited one during the work
    xb.save(result, out / "audit", **saving)

    def discard_stale() -> None:
        discard(out / "debate")
        for file in (page, pictures[0]):
            file.unlink(missing_ok=True)

    parallel.from_first(discard_stale)
    if result.shortcuts and examples != 0:
        result.plot(pictures[0], overwrite=overwrite)
    result.plot(pictures[1], listed_patterns(result.patterns)[:MOST_LISTED], overwrite=overwrite)
    debater = xb.wrap_with_debate(result) if debate and not result.many_labels else None
    if debater is not None:
        xb.fit(debater, data, **how)
        xb.save(debater, out / "debate", **saving)
    shown: dict[str, Any] = {"images": images, "split": "all", "title": "What the model relies on"}
    shown |= {
        "file_names": file_names,
        "overwrite": overwrite,
        "commands": next_steps(context, out),
    }
    xb.report(result, data, page, debate=debater, baselines=[], **shown, **how)
    text = f"{result}\n\nThe audit is saved in {out / 'audit'}. Open its page in a browser: {page}"
    record, is_bad = {**result.to_dict(), "report": str(page)}, bool(result.shortcuts)
    if older is not None:
        changes = Differences.between(older, result.findings)
        text += f"\n\nAgainst the baseline:\n{changes}"
        record["against"], is_bad = changes.to_dict(), changes.is_worse
    options.emit(text, record, as_json)
    if fail and is_bad:
        raise typer.Exit(3)
    if fail and not any(one.has_control for one in result.findings):
        raise UsageError("No cue could be tested, so --fail cannot pass this model.")
    if fail and any(one.verdict == UNCLEAR and not one.allowed for one in result.findings):
        options.say("It passes, but some tests are unclear. Look at them on the page.")


def _findings_of(baseline: str) -> list[Any]:
    """From its config alone, since its model may need code that is no longer at hand."""
    from xbottleneck.api.storage import saved_config
    from xbottleneck.patterns.trials import saved_findings

    return saved_findings(saved_config(Path(classifiers.audit_folder(baseline)).expanduser()))


@options.shared
def remove(
    context: typer.Context,
    audit: Annotated[str, typer.Argument(help="The folder that `audit` wrote, or a saved audit.")],
    out: Annotated[Path, typer.Option("--out", "-o", help="Where to save the repaired model.")],
    folder: Annotated[
        Path | None, typer.Argument(help="The images, best those that were audited.")
    ] = None,
    only: Annotated[
        list[str] | None,
        typer.Option(help="A cue to remove, as CUE or CUE:CLASS, in place of all shortcuts."),
    ] = None,
    pattern: Annotated[list[int] | None, typer.Option(help="An id; repeat for more.")] = None,
    marks: Annotated[Path | None, typer.Option(help="The marks from the page.")] = None,
    finetune: Annotated[bool, typer.Option(help="Train every layer, not only the last.")] = False,
    epochs: Annotated[int | None, typer.Option(min=1, help="With --finetune.")] = None,
    learning_rate: Annotated[float | None, typer.Option(help="With --finetune.")] = None,
    by: Annotated[
        list[str] | None, typer.Option(help="A column of groups, if not the audit's; repeat it.")
    ] = None,
    cue: Annotated[
        list[str] | None, typer.Option(help="A cue of your own again, as the audit was given it.")
    ] = None,
    subject: Annotated[str | None, typer.Option(help="Likewise, your masks.")] = None,
    force: Annotated[bool, typer.Option("--force", help="Save it even if it is worse.")] = False,
    backbone: classifiers.Backbone = None,
    transform: classifiers.Transform = None,
    tables: options.Tables = options.NO_TABLES,
    seed: options.Seed = 0,
    device: options.Device = "auto",
    file_names: options.FileNames = True,
    overwrite: options.Overwrite = False,
    as_json: options.Json = False,
) -> None:
    """Repair an audited model, so that it no longer relies on its shortcuts."""
    from xbottleneck.api.storage import check_target
    from xbottleneck.backbone.building import as_checkpoint, checkpoint_name
    from xbottleneck.base.files import Output
    from xbottleneck.cli.next_steps import after_repair
    from xbottleneck.patterns.repair.request import chosen_by
    from xbottleneck.reporting.rendering import page_output

    check_target(out.expanduser(), "repaired", overwrite)
    # Not within the model's folder, which is shared without its owner's images.
    page = Path(f"{out.expanduser().resolve()}.html")
    page_output(page, "report", overwrite)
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
        options.emit(reason, {"verdict": "no better", "reason": reason}, as_json)
        return
    how: dict[str, Any] = {"epochs": epochs, "learning_rate": learning_rate, "subject": subject}
    how = {
        name: None if value == "none" else value for name, value in how.items() if value is not None
    }
    data = None if folder is None else tables.images(folder)
    repaired = loaded.remove(
        what,
        data,
        finetune,
        by=by,
        cues=[classifiers.cue(text) for text in cue or ()],
        seed=seed,
        device=device,
        **how,
    )
    options.emit(str(repaired), repaired.to_dict(), as_json)
    try:
        saved = xb.save(repaired.accept() if force else repaired, out, overwrite=overwrite)
        options.say(f"Saved the repaired model to {saved}")
        if repaired.classifier.wrapped is None:
            file = weights.write(lambda: as_checkpoint(repaired.backbone))
            options.say(f"Its weights, for your own code, are in {file}")
    finally:  # a model that is refused as worse has its page too
        if data is not None:
            shown: dict[str, Any] = {"split": "test" if "test" in data.splits else "all"}
            shown |= {"title": "The repaired model", "baselines": [], "file_names": file_names}
            shown["commands"] = after_repair(context, out)
            xb.report(repaired, data, page, seed=seed, device=device, overwrite=overwrite, **shown)
            options.say(f"Before and after, in a browser: {page}")


def _named_findings(audit: Any, entries: list[str]) -> list[Any]:
    """Those of some cues. Of the patterns, only the suspects."""
    from xbottleneck.cues.marks import Allowed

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
