"""Resumable studies. Each run is stored in its own file, so an interruption loses at most one."""

import dataclasses
import functools
import hashlib
import json
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from xbottleneck.base import parallel
from xbottleneck.base.changes import together
from xbottleneck.base.errors import StorageError, first_line, parse_json
from xbottleneck.base.files import Output, write_file
from xbottleneck.base.progress import say
from xbottleneck.base.seeding import sample
from xbottleneck.base.statistics import Estimate, mean
from xbottleneck.base.version import __version__
from xbottleneck.data.dataset import Data
from xbottleneck.display.markdown import MarkdownTable, records_csv, tables_markdown

Record = dict[str, Any]


@dataclass(frozen=True, repr=False)
class Study:
    """A finished study. It prints as its tables, in Markdown.

    Attributes:
        runs: Each run's settings and results. ``pandas.DataFrame(study.runs)`` makes a table.
        tables: The summaries over seeds.
        files: The files written: the tables, the runs as CSV, and any pictures.
    """

    runs: list[dict[str, Any]]
    tables: list[MarkdownTable]
    files: list[Path]

    def to_dict(self) -> dict[str, Any]:
        tables = {table.title: table.rows for table in self.tables}
        return {"runs": self.runs, "tables": tables, "files": list(map(str, self.files))}

    def __repr__(self) -> str:
        return tables_markdown(self.tables)

    _repr_markdown_ = __repr__


def digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def identity(data: Data) -> str:
    """A digest of a data set's labels, splits and a sample of its inputs, wherever it is kept."""
    state = hashlib.sha256()
    for part in (data.labels, data.concept_values, *data.splits.values()):
        state.update(part.contiguous().numpy().tobytes())
    for row in range(0, len(data), max(1, len(data) // 16)):
        item = data.inputs[row]
        state.update((item.double().numpy() if isinstance(item, torch.Tensor) else item).tobytes())
    return state.hexdigest()[:16]


def subset(data: Data, sizes: Mapping[str, int]) -> Data:
    """The data with at most ``sizes`` rows in each split. Every call gives the same rows."""
    generator = torch.Generator().manual_seed(0)
    splits = {name: sample(rows, sizes[name], generator) for name, rows in data.splits.items()}
    return dataclasses.replace(data, splits=splits)


class RunFolder:
    """A folder of runs, named by their settings so that several processes can fill it.

    Args:
        summaries: The names of the files that will be written when the runs are done.
    """

    def __init__(
        self, folder: str | os.PathLike[str], summaries: Sequence[str], overwrite: bool
    ) -> None:
        self.folder, self.overwrite = Path(folder).expanduser(), overwrite
        self.outputs = {
            name: Output(self.folder / name, "picture" if ".png" in name else "summary", overwrite)
            for name in summaries
        }
        try:
            (self.folder / "runs").mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise StorageError(
                f"{self.folder} cannot hold a study: {first_line(error)}. Choose another folder."
            ) from error

    def results(
        self,
        plan: Sequence[Record],
        compute: Callable[[Record], Record],
        progress: bool,
        is_current: Callable[[Record], bool] = lambda _: True,
    ) -> list[Record]:
        """Each run's settings and results, which are computed unless current ones are on disk."""
        runs, unique = [], {digest(settings): settings for settings in plan}
        for number, (name, settings) in enumerate(unique.items(), 1):
            results = parallel.from_first(functools.partial(self._read, name))
            if results is None or not is_current(results):
                if progress:
                    shown = (f"{n} {v}" for n, v in settings.items() if v is not None)
                    say(f"Run {number:,} of {len(unique):,}: {', '.join(shown)}")
                record = {"library_version": __version__, "settings": settings}
                text = json.dumps(record | {"results": compute(settings)}, indent=1)
                file = self.folder / f"runs/{name}.json"
                parallel.from_first(functools.partial(write_file, file, text.encode()))
                results = json.loads(text)["results"]
            runs.append(settings | results)
        return runs

    def _read(self, name: str) -> Record | None:
        try:
            return dict(parse_json((self.folder / f"runs/{name}.json").read_bytes())["results"])
        except (OSError, ValueError, KeyError, TypeError):
            return None  # a damaged run is made again

    def finish(
        self,
        name: str,
        runs: list[Record],
        tables: list[MarkdownTable],
        pictures: Sequence[Path] = (),
    ) -> Study:
        with together():
            summary = self.write(f"{name}.md", tables_markdown(tables) + "\n")
            table = self.write(f"{name}.csv", records_csv(runs))
        return Study(runs, tables, [summary, table, *pictures])

    def write(self, name: str, text: str) -> Path:
        return self.outputs[name].write_text(text)


def where(runs: Iterable[Record], **settings: Any) -> list[Record]:
    return [run for run in runs if all(run.get(n) == value for n, value in settings.items())]


def distinct(runs: Iterable[Record], *names: str) -> list[Record]:
    """The combinations of some settings, in the order that they first occur."""
    found = dict.fromkeys(tuple(run[name] for name in names) for run in runs)
    return [dict(zip(names, values, strict=True)) for values in found]


def cell(
    runs: Sequence[Record], name: str, digits: int = 2, scale: float = 1.0, interval: bool = False
) -> str:
    """A table cell with the mean over seeds. ``interval`` adds ± half of its 95% interval."""
    values = [run[name] for run in runs if run.get(name) is not None]
    if not values:
        return ""
    value = mean(values)
    shown = [value, value.high - value] if interval and isinstance(value, Estimate) else [value]
    return " ± ".join(f"{scale * part:.{digits}f}" for part in shown)
