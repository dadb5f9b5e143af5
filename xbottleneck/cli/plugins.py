"""``plugins``."""

import warnings
from dataclasses import asdict

from xbottleneck.base import registry
from xbottleneck.base.errors import XBottleneckWarning
from xbottleneck.base.names import printable
from xbottleneck.cli import options


def list_plugins(as_json: options.Json = False) -> None:
    """List the registered components, their packages, and any plugin that failed."""
    from xbottleneck.base.text import table_text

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
    sections["failed"] = [(failure.package, failure.cause) for failure in found.failures]
    text = "\n\n".join(
        f"{title}\n{table_text([list(map(printable, row)) for row in rows])}"
        for title, rows in sections.items()
        if rows
    )
    if registry.plugins_are_off():
        options.say(f"{registry.SWITCH} is set, so outside plugins are off.")
    options.emit(text, {**packages, "failed": list(map(asdict, found.failures))}, as_json)
