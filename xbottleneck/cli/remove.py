"""``remove``."""

from pathlib import Path
from typing import Annotated, Any

import typer

import xbottleneck as xb
from xbottleneck.base.errors import UsageError
from xbottleneck.base.text import quote
from xbottleneck.cli import classifiers, options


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
    protect_missing: Annotated[
        bool, typer.Option(help="Keep the accuracy of classes that have few images or none.")
    ] = True,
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
    from xbottleneck.api.storage import check_target, holds_model
    from xbottleneck.base.changes import together
    from xbottleneck.base.files import Output, discard_unedited
    from xbottleneck.cli.next_steps import after_repair
    from xbottleneck.models.building import CHECKPOINT_NAMES, as_checkpoint, checkpoint_name
    from xbottleneck.repair.request import chosen_by
    from xbottleneck.reporting.rendering import page_output

    check_target(out := out.expanduser(), "repaired", overwrite)
    # Not within the model's folder, which is shared without its owner's images.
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
        protect_missing=protect_missing,
        seed=seed,
        device=device,
        **how,
    )
    options.emit(str(repaired), repaired.to_dict(), as_json)

    def report(page: Path) -> None:
        assert data is not None
        shown: dict[str, Any] = {"split": "test" if "test" in data.splits else "all"}
        shown |= {"title": "The repaired model", "baselines": [], "file_names": file_names}
        shown["commands"] = after_repair(context, out)
        xb.report(repaired, data, page, seed=seed, device=device, overwrite=overwrite, **shown)

    if repaired.is_worse and not force:
        # It has its page too, but never in the place of that of a model which was saved.
        page = page.with_stem(f"{page.stem}-refused") if holds_model(out) else page
        if data is not None:
            report(page)
            options.say(f"Before and after, in a browser: {page}")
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
        options.say(f"Its weights, for your own code, are in {weights.path}")
    if data is not None:
        options.say(f"Before and after, in a browser: {page}")


def _named_findings(audit: Any, entries: list[str]) -> list[Any]:
    """Those of some cues. Of the patterns, only the suspects."""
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
