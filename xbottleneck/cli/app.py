"""The entry point, which reports a user's mistake as one message; and ``cache`` and ``plugins``."""

import io
import os
import re
import sys
import textwrap
import warnings
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

import xbottleneck as xb
from xbottleneck.base import registry
from xbottleneck.base.errors import XBottleneckError, XBottleneckWarning
from xbottleneck.base.files import protecting
from xbottleneck.base.text import printable, table_text
from xbottleneck.base.version import __version__
from xbottleneck.cli import audit, data, debate, demo, models, options, studies

# The option for each Python keyword that the library's messages mention.
_SAME_NAME = (
    "image label group blank minus_one unknown attribute value zeros mask_values input_size"
)
_FLAGS = {f"{name}=": options.flag_of(name) for name in _SAME_NAME.split()} | {
    "many_labels=True": "--many-labels",
    "many_labels=False": "--one-label",
    "concepts=.": "--concept NAME",
    "concepts={": "--concept NAME=VALUE,VALUE",
    "classes=": "--classes FILE",
    "classes=[": "--class-list FILE",
    "points=": "--points FILE",
    "bit_depth=": "--bit-depth",
    "preprocessing=": "--transform FILE.py:NAME",
    "overwrite=True": "--overwrite",
    "protect_missing=False": "--no-protect-missing",
    "mimic=": "--mimic",
    "subject=": "--subject",
    "backbone=": "--backbone MODULE:FUNCTION",
}

# The parameters that say where to write. Any other that names a file is an input.
_OUTPUTS = frozenset({"out", "path", "plot", "csv", "log_dir"})
# The parameters that may name a saved model, or the folder that `audit` wrote one in.
_MODELS = frozenset({"model", "backbone", "also", "audit", "debate", "baseline"})


class _Command(TyperCommand):
    """A command that lists its options by panel, and never overwrites its own inputs."""

    def format_options(self, ctx: Any, formatter: Any) -> None:
        # Typer's own panels need its rich mode, whose boxes leave little room for text.
        panels: dict[str, list[tuple[str, str]]] = {"Arguments": [], options.MAIN.title: []}
        for parameter in self.get_params(ctx):
            usual = "Arguments" if parameter.param_type_name == "argument" else options.OUTPUT.title
            if record := parameter.get_help_record(ctx):
                title = getattr(parameter, "rich_help_panel", None) or usual
                panels.setdefault(title, []).append(record)
        for title in filter(panels.get, panels):
            with formatter.section(title):
                formatter.write_dl(panels[title])

    def invoke(self, ctx: Any) -> Any:
        # `annotate` adds to the table that it read, and checks by itself that nothing is lost.
        written = _OUTPUTS | ({"table", "corrections"} if self.name == "annotate" else set())
        inputs = []
        for name in ctx.params.keys() - written:
            given = ctx.params[name]
            for one in given if isinstance(given, list | tuple) else [given]:
                if isinstance(one, str | Path):
                    path = Path(os.path.expanduser(one))  # noqa: PTH111 - unlike Path's, it never raises
                    configs = [path / "config.json", path / "audit" / "config.json"]
                    inputs += [path, *configs] if name in _MODELS else [path]
        with protecting(inputs):
            return super().invoke(ctx)


app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def cache(
    clear: Annotated[bool, options.MAIN("Empty the cache.", "--clear")] = False,
    as_json: options.Json = False,
) -> None:
    """Show or clear the cache of features and checkpoints."""
    from xbottleneck.features.cache import cache_root

    folder, freed = cache_root(True), xb.clear_cache() if clear else 0
    size = xb.cache_size()
    text = f"Freed {freed / 1e6:,.1f} MB" if clear else f"{size / 1e6:,.1f} MB"
    record = {"folder": str(folder), "bytes": size, "freed": freed}
    options.emit(f"{text} in {folder}", as_json, record)


def list_plugins(as_json: options.Json = False) -> None:
    """List the registered components and any broken plugins."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", XBottleneckWarning)  # the failures are the result here
        found = registry.installed()
    packages = {
        kind: {name: components[name].package for name in sorted(components)}
        for kind, components in found.components.items()
    }
    sections: dict[str, list[tuple[str, ...]]] = {
        kind: [
            (name, one.package, registry.describe(one.example()))
            for name, one in sorted(components.items())
        ]
        for kind, components in found.components.items()
    }
    outside = [
        (kind, *row) for kind, rows in sections.items() for row in rows if row[1] != "xbottleneck"
    ]
    total = sum(map(len, sections.values()))
    answer = (
        f"{total - len(outside)} components are built in, and {len(outside)} come from plugins. "
        f"Plugins that failed to load: {len(found.failures) or 'none'}."
    )
    if not options.wants_details():
        names = [
            ("" if at else kind, line)
            for kind, rows in sections.items()
            for at, line in enumerate(textwrap.wrap(", ".join(row[0] for row in rows), 84))
        ]
        sections = {"Names (--details describes them)": [*names], "From plugins": [*outside]}
    sections["failed"] = [(failure.package, failure.cause) for failure in found.failures]
    text = answer + "".join(
        f"\n\n{title}\n{table_text([list(map(printable, row)) for row in rows])}"
        for title, rows in sections.items()
        if rows
    )
    if registry.plugins_are_off():
        options.say(f"{registry.SWITCH} is set, so outside plugins are off.")
    options.emit(text, as_json, packages, failed=list(map(asdict, found.failures)))


for _command in (
    *(demo.demo, audit.audit, audit.remove, data.inspect, data.annotate, data.label, models.fit),
    *(models.explain, models.evaluate, debate.debate, studies.compare, models.report),
):
    _is_short = _command in (demo.demo, data.label)
    app.command(cls=_Command)(_command if _is_short else options.summarised(_command))
reproduce = typer.Typer(no_args_is_help=True, help="Reproduce a paper's experiments.")
reproduce.command("concepts", cls=_Command)(options.summarised(studies.concepts))
reproduce.command("debates", cls=_Command)(options.summarised(studies.debates))
app.add_typer(reproduce, name="reproduce")
app.command("export", cls=_Command)(models.export)
app.command("cache", cls=_Command)(cache)
app.command("plugins", cls=_Command)(options.summarised(list_plugins))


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
    """Explain an image classifier's predictions, and find and fix its spurious correlations."""


def _with_flags(message: object) -> str:
    """Add the options that correspond to the Python keywords in a message."""
    longest_first = "|".join(map(re.escape, sorted(_FLAGS, key=len, reverse=True)))
    named = re.findall(f" ({longest_first})", str(message))
    flags = [flag for keyword, flag in _FLAGS.items() if keyword in named]
    return f"{message} (As an option: {' or '.join(flags)}.)" if flags else str(message)


def main(arguments: list[str] | None = None) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A name that the terminal's encoding lacks is escaped, rather than ending the run.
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
