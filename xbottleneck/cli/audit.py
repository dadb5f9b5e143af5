"""``audit``."""

from pathlib import Path
from typing import Annotated, Any

import typer

import xbottleneck as xb
from xbottleneck.base.errors import UsageError
from xbottleneck.cli import classifiers, options

_STATUS = {"pass": 0, "shortcut": 3, "cannot tell": 4}


@options.shared
def audit(
    context: typer.Context,
    model: classifiers.Model,
    folder: options.Folder,
    out: Annotated[
        Path, typer.Option("--out", "-o", help="A folder for the page, the audit and a debate.")
    ] = Path("audit"),
    setup: classifiers.ModelOptions = classifiers.NOTHING_SAID,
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
        typer.Option(help="Waive a test: CUE, CUE:CLASS, groups, sources or marks.json."),
    ] = None,
    by: Annotated[
        list[str] | None, typer.Option(help="A column to measure accuracy within; repeat for more.")
    ] = None,
    threshold: Annotated[
        float | None,
        typer.Option(help="The share of flips, beyond the control's, that counts: 0.1."),
    ] = None,
    baseline: Annotated[
        str | None,
        typer.Option(help="An older audit of the same images. Its shortcuts do not count."),
    ] = None,
    fail: Annotated[
        bool,
        typer.Option(
            "--fail", help="Exit with 0 only for a pass: 3 for a shortcut, 4 if it cannot tell."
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
    from xbottleneck.auditing.display import MOST_LISTED
    from xbottleneck.base.changes import together
    from xbottleneck.cli.next_steps import next_steps
    from xbottleneck.display.canvas import picture_output
    from xbottleneck.patterns.pattern import listed_patterns
    from xbottleneck.reporting.rendering import page_output
    from xbottleneck.swaps.findings import Differences

    out, saving = out.expanduser(), dict[str, Any](examples=examples, overwrite=overwrite)
    older = None if baseline is None else _baseline(baseline, out)
    for name in ("audit", "debate"):
        check_target(out / name, name, overwrite)
    proof, crops = (picture_output(out / f"{n}.png", overwrite) for n in ("findings", "patterns"))
    page = page_output(out / "report.html", "report", overwrite).path
    net = classifiers.classifier(model, setup, backbone, tables.many_labels)
    data, how = tables.images(folder), dict[str, Any](seed=seed, cache=cache, device=device)
    options.check_outside(out, folder, data)
    options.say(repr(data))
    asked: dict[str, Any] = {"threshold": threshold, "named": named, "examples": examples}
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
        **{name: value for name, value in asked.items() if value is not None},
        **how,
    )
    debater = None
    if debate and not result.task.many_labels:
        debater = xb.wrap_with_debate(result)
        xb.fit(debater, data, **how)
    shown: dict[str, Any] = {"images": images, "split": "all", "title": "What the model relies on"}
    shown |= {
        "file_names": file_names,
        "overwrite": overwrite,
        "commands": next_steps(context, out),
    }
    with together():
        xb.save(result, out / "audit", **saving)
        if debater is None:
            discard(out / "debate", "debate", overwrite)
        else:
            xb.save(debater, out / "debate", **saving)
        patterns = listed_patterns(result.patterns)[:MOST_LISTED]
        for picture, drawn in ((proof, result.shortcuts), (crops, patterns)):
            if any(one.examples for one in drawn):
                result.plot(picture.path, None if picture is proof else drawn, overwrite=overwrite)
            else:
                picture.discard()
        xb.report(result, data, page, debate=debater, baselines=[], **shown, **how)
    text = f"{result}\n\nThe audit is saved in {out / 'audit'}. Open its page in a browser: {page}"
    record = {**result.to_dict(), "report": str(page)}
    if older is not None:
        changes = Differences.between(older.findings, result.findings)
        text += f"\n\nAgainst the baseline:\n{changes}"
        record["against"] = changes.to_dict()
    options.emit(text, record, as_json)
    if fail and (status := _STATUS[result.verdict]):
        raise typer.Exit(status)


def _baseline(given: str, out: Path) -> Any:
    """From its config alone, since its model may need code that is no longer at hand."""
    from xbottleneck.api.storage import from_config
    from xbottleneck.auditing.experiments import saved_baseline

    folder = Path(classifiers.audit_folder(given)).expanduser()
    if folder.resolve() == (out / "audit").resolve():
        raise UsageError(
            f"The new audit would replace the baseline in {folder}. Give another folder with --out."
        )
    return from_config(folder, saved_baseline)
