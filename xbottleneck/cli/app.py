"""The command's entry point, which turns a user's mistake into one message."""

import io
import sys
import warnings
from typing import Annotated, Any

import typer

from xbottleneck.base.errors import XBottleneckError, XBottleneckWarning
from xbottleneck.base.version import __version__
from xbottleneck.cli import (
    audit,
    cache,
    compare,
    debate,
    demo,
    export,
    inspecting,
    labelling,
    models,
    plugins,
    report,
    reproduce,
)

_FLAGS = {
    "image=": "--image",
    "label=": "--label",
    "group=": "--group",
    "blank=": "--blank",
    "minus_one=": "--minus-one",
    "unknown=": "--unknown",
    "many_labels=True": "--many-labels",
    "many_labels=False": "--one-label",
    "concepts=.": "--concept NAME",
    "concepts={": "--concept NAME=VALUE,VALUE",
    "classes=": "--classes FILE",
    "input_size=": "--input-size",
    "points=": "--points FILE",
    "bit_depth=": "--bit-depth",
    "preprocessing=": "--transform FILE.py:NAME",
    "overwrite=True": "--overwrite",
    "refit=False": "--no-refit",
    "mimic=": "--mimic",
    "backbone=": "--backbone MODULE:FUNCTION",
}

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.command("demo")(demo.demo)
app.command("audit")(audit.audit)
app.command("remove")(audit.remove)
app.command("inspect")(inspecting.inspect)
app.command("annotate")(labelling.annotate)
app.command("label")(labelling.label)
app.command("fit")(models.fit)
app.command("explain")(models.explain)
app.command("evaluate")(models.evaluate)
app.command("debate")(debate.debate)
app.command("compare")(compare.compare)
app.command("report")(report.report)
studies = typer.Typer(no_args_is_help=True, help="Run a paper's experiments, and resume them.")
studies.command("concepts")(reproduce.concepts)
studies.command("debates")(reproduce.debates)
app.add_typer(studies, name="reproduce")
app.command("export")(export.export)
app.command("cache")(cache.cache)
app.command("plugins")(plugins.list_plugins)


def _show_version(wanted: bool) -> None:
    if wanted:
        typer.echo(__version__)
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    """Find out what an image classifier relies on, why it decides, and how far to believe that."""


def _with_flags(message: object) -> str:
    """The library's messages name Python keywords; say which options those are here."""
    flags = [flag for keyword, flag in _FLAGS.items() if f" {keyword}" in str(message)]
    return f"{message} (As an option: {' or '.join(flags)}.)" if flags else str(message)


def main(arguments: list[str] | None = None) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A name that the terminal's encoding lacks is spelt out, rather than ending the run.
        sys.stdout.reconfigure(errors="backslashreplace")
    with warnings.catch_warnings():
        usual = warnings.showwarning

        def show(message: Warning | str, category: type[Warning], *place: Any) -> None:
            if issubclass(category, XBottleneckWarning):
                typer.echo(f"Warning: {_with_flags(message)}", err=True)
            else:
                usual(message, category, *place)

        warnings.simplefilter("default", XBottleneckWarning)
        warnings.showwarning = show  # type: ignore[assignment]
        try:
            app(arguments, prog_name="xbottleneck")
        except XBottleneckError as error:
            typer.echo(f"Error: {_with_flags(error)}", err=True)
            raise SystemExit(1) from None
