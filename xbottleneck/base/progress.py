"""Progress bars, on standard error."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from xbottleneck.base import parallel
from xbottleneck.base.text import printable

_SECONDS_BETWEEN_LINES = 20.0


class Bar:
    """One task's progress: a live bar on a terminal, or an occasional line in a log."""

    def __init__(self, title: str, total: int, live: Progress | None, log: Console | None) -> None:
        self._title, self._total, self._live, self._log = title, total, live, log
        self._done, self._note, self._logged = 0, "", time.monotonic()
        self._task = live.add_task(title, total=total, note="") if live else None

    def advance(self, steps: int = 1, note: str | None = None) -> None:
        self._done = min(self._done + steps, self._total)
        self._note = self._note if note is None else note
        if self._live is not None and self._task is not None:
            self._live.update(self._task, completed=self._done, note=self._note)
        elif self._log and time.monotonic() - self._logged > _SECONDS_BETWEEN_LINES:
            self._logged = time.monotonic()
            line = f"{self._title}: {self._done:,}/{self._total:,} {self._note}"
            self._log.print(line.rstrip(), markup=False, highlight=False, soft_wrap=True)


@contextmanager
def progress_bar(title: str, total: int, show: bool = True) -> Iterator[Bar]:
    console, show = Console(stderr=True), show and parallel.rank() == 0
    if not (show and (console.is_terminal or console.is_jupyter)):
        yield Bar(title, total, None, console if show else None)
        return
    columns = (
        TextColumn("{task.description}", markup=False),
        BarColumn(bar_width=20),
        MofNCompleteColumn(),
        TimeRemainingColumn(),
        TextColumn("{task.fields[note]}", markup=False),
    )
    with Progress(*columns, console=console, transient=True, redirect_stdout=False) as live:
        yield Bar(title, total, live, None)


def say(line: str) -> None:
    if parallel.rank() == 0:
        Console(stderr=True).print(printable(line), markup=False, highlight=False, soft_wrap=True)
