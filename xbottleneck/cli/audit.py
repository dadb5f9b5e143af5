"""``audit`` and ``remove``."""

from pathlib import Path
from typing import Annotated, Any

import typer

import xbottleneck as xb
from xbottleneck.base import parallel
from xbottleneck.base.errors import UsageError
from xbottleneck.cli import classifiers, options


@options.shared
def audit(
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
    names: Annotated[bool, typer.Option(help="Guess names. It needs the extra text.")] = True,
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
    """Find what each class relies on and what may be a shortcut, and write a page about it."""
    from xbottleneck.api.storage import check_target, discard
    from xbottleneck.reporting.rendering import page_output

    out, saving = out.expanduser(), dict[str, Any](examples=examples, overwrite=overwrite)
    page = out / "report.html"

    def check_targets() -> None:
        for name in ("audit", "debate"):
            check_target(out / name, name, overwrite)
        options.check_plot(out / "patterns.png", overwrite)
        page_output(page, "report", overwrite)

    check_targets()
    net = classifiers.classifier(model, setup, backbone, tables.many_labels)
    data, how = tables.images(folder), dict[str, Any](seed=seed, cache=cache, device=device)
    options.check_outside(out, folder, data)
    options.say(repr(data))
    named = names and (options.lines(phrases) or True)
    result = xb.audit(net, data, classes=only or None, names=named, effects=effects, **how)
    parallel.from_first(check_targets)  # a person may have edited one during the work
    xb.save(result, out / "audit", **saving)

    def discard_stale() -> None:
        discard(out / "debate")
        page.unlink(missing_ok=True)

    parallel.from_first(discard_stale)
    result.plot(out / "patterns.png", overwrite=overwrite)
    debater = xb.wrap_with_debate(result) if debate and not result.many_labels else None
    if debater is not None:
        xb.fit(debater, data, **how)
        xb.save(debater, out / "debate", **saving)
    shown: dict[str, Any] = {"images": images, "split": "all", "title": "What the model relies on"}
    shown |= {"file_names": file_names, "overwrite": overwrite}
    xb.report(result, data, page, debate=debater, baselines=[], **shown, **how)
    text = f"{result}\n\nThe audit is saved in {out / 'audit'}. Open its page in a browser: {page}"
    options.emit(text, {**result.to_dict(), "report": str(page)}, as_json)


@options.shared
def remove(
    audit: Annotated[str, typer.Argument(help="The folder that `audit` wrote, or a saved audit.")],
    out: Annotated[Path, typer.Option("--out", "-o", help="Where to save the repaired model.")],
    folder: Annotated[
        Path | None, typer.Argument(help="The images. With labels, the last layer is refitted.")
    ] = None,
    pattern: Annotated[list[int] | None, typer.Option(help="An id; repeat for more.")] = None,
    marks: Annotated[Path | None, typer.Option(help="The marks from the page.")] = None,
    refit: Annotated[bool, typer.Option(help="Refit on the labels; or only project out.")] = True,
    backbone: classifiers.Backbone = None,
    transform: classifiers.Transform = None,
    tables: options.Tables = options.NO_TABLES,
    seed: options.Seed = 0,
    device: options.Device = "auto",
    overwrite: options.Overwrite = False,
    as_json: options.Json = False,
) -> None:
    """Repair an audited model, so that it no longer relies on some patterns."""
    from xbottleneck.api.storage import check_target

    if bool(pattern) == bool(marks):
        raise UsageError("Say which patterns to remove, with either --pattern or --marks.")
    check_target(out.expanduser(), "repaired", overwrite)
    loaded = classifiers.saved_audit(audit, backbone, transform)
    data = folder and tables.images(folder)
    repaired = loaded.remove(marks or pattern, data, refit=refit, seed=seed, device=device)
    options.say(f"Saved the repaired model to {xb.save(repaired, out, overwrite=overwrite)}")
    options.emit(str(repaired), repaired.to_dict(), as_json)
