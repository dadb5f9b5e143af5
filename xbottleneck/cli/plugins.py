"""``plugins``."""

import warnings
from dataclasses import asdict

from xbottleneck import registry
from xbottleneck.cli import options
from xbottleneck.errors import XBottleneckWarning
from xbottleneck.names import printable


def list_plugins(as_json: options.Json = False) -> None:
    """List the registered components, their packages, and any plugin that failed."""
    from xbottleneck.reporting.text import table_text

    with warnings.catch_warnings():
        warnings.simplefilter("ignore", XBottleneckWarning)  # the failures are the result here
        found = registry.installed()
    packages = {
        kind: {name: components[name].package for name in sorted(components)}
        for kind, components in found.components.items()
    }
    sections = {kind: list(names.items()) for kind, names in packages.items()}
    sections["failed"] = [(failure.package, failure.cause) for failure in found.failures]
    text = "\n\n".join(
        f"{title}\n{table_text([list(map(printable, row)) for row in rows])}"
        for title, rows in sections.items()
        if rows
    )
    if registry.plugins_are_off():
        options.say(f"{registry.SWITCH} is set, so outside plugins are off.")
    options.emit(text, {**packages, "failed": list(map(asdict, found.failures))}, as_json)
