"""What a command prints: its result on standard output, and all else on standard error."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any, TextIO

from pydantic_core import to_json
from rich.console import Console, RenderableType

from retinue.coordinator.run import reader_of
from retinue.protocol.errors import ConfigError
from retinue.protocol.status import Status
from retinue.reports.terminal import WIDTH, as_text, visible

if TYPE_CHECKING:
    from retinue.blackboard.values import Value
    from retinue.coordinator.run import Run
    from retinue.cost.preview import Preview
    from retinue.evaluation import Diff, Evaluation
    from retinue.evaluation.results import Forecast
    from retinue.monitoring import Stats

UNWRAPPED = 1000  # the width of a piped table, which keeps each row on one line, for grep
BAD_INPUT = 2
EXIT_CODES = {
    Status.COMPLETED: 0,
    Status.FAILED: 1,
    Status.OVER_BUDGET: 3,
    Status.EXHAUSTED: 4,
    Status.WAITING: 5,
    Status.CANCELLED: 130,
}


class Printer:
    """Keeps standard output to itself, for the rest of the process.

    What a team's code, its subprocesses or Ray's actors print goes to standard error instead.
    """

    def __init__(self, as_json: bool = False, html: Path | None = None) -> None:
        self.as_json = as_json
        self._html = _writable(html) if html else None
        sys.stdout.flush()
        self._descriptor = os.dup(1)
        os.dup2(2, 1)
        sys.stdout = sys.stderr

    @property
    def is_terminal(self) -> bool:
        return os.isatty(self._descriptor)

    def text(self, text: str) -> None:
        """Exact when piped. A terminal gets a last line break, and no control codes."""
        with self._open() as file:
            file.write(visible(text).removesuffix("\n") + "\n" if file.isatty() else text)

    def json(self, data: Any) -> None:
        self.text(to_json(data, indent=2).decode() + "\n")

    def lines(self, lines: Iterable[str]) -> None:
        """Each as soon as it is known, for a text that may not fit in memory."""
        with self._open() as file:
            is_terminal = file.isatty()
            file.writelines(f"{visible(line) if is_terminal else line}\n" for line in lines)

    def view(self, view: RenderableType, piped_width: int = WIDTH) -> None:
        with self._open() as file:
            _draw(view, file, piped_width)

    def report(self, subject: Diff | Evaluation | Stats) -> None:
        if self.as_json:
            self.text(subject.to_json() + "\n")
        else:
            self.view(subject)

    def result(self, run: Run[Any]) -> None:
        """A completed run's output: text as it is, and anything else as JSON."""
        if (reader := reader_of(run)).paged_output:
            self._json_pages(reader.output_pages())
            return
        value = reader.output
        if isinstance(value.data, str) and value.shape is None:
            self.text(value.data)
        else:
            self.json(value.data)

    def page(self, subject: Preview | Run[Any] | Evaluation | Forecast) -> None:
        if self._html:
            write_file(self._html, subject.to_html())

    def page_without_content(self, run: Run[Any]) -> None:
        if self._html:
            write_file(self._html, run.to_html(content=False))

    def _json_pages(self, pages: Iterable[Value]) -> None:
        """As `json` would write the list or dict that they make up."""
        with self._open() as file:
            end = ""
            for page in pages:
                text = to_json(page.data, indent=2).decode()
                text = visible(text) if file.isatty() else text
                file.write(("," if end else text[0]) + text[1:-2])
                end = text[-2:]
            file.write(f"{end}\n")

    def _open(self) -> TextIO:
        return open(self._descriptor, "w", encoding="utf-8", newline="", closefd=False)


def say(line: str) -> None:
    """Not wrapped, so that a command in it can be copied."""
    print(visible(line), file=sys.stderr, flush=True)


def say_view(view: RenderableType) -> None:
    _draw(view, sys.stderr, WIDTH)


def write_file(path: Path, text: str) -> None:
    try:
        path.write_text(text, encoding="utf-8")
    except OSError as error:
        raise ConfigError(f"Cannot write {path}: {error.strerror}.") from None
    say(f"Wrote {path}")


def console_on(terminal: TextIO) -> Console:
    return Console(file=terminal, markup=False, emoji=False, highlight=False)


def _draw(view: RenderableType, file: TextIO, piped_width: int) -> None:
    if file.isatty():
        console_on(file).print(view)
    else:
        print(as_text(view, piped_width), file=file, flush=True)


def _writable(path: Path) -> Path:
    """Tried now, so that a bad name is found before anything is spent."""
    path = Path(os.path.expanduser(path)).absolute()  # a tool may change the working folder
    if os.path.isfile(path) and path.suffix.lower() not in (".html", ".htm"):
        raise ConfigError(f"--html would overwrite {path}, which is not named as a page is.")
    existed = os.path.lexists(path)
    try:
        path.open("a").close()
    except OSError as error:
        raise ConfigError(f"Cannot write {path}: {error.strerror}.") from None
    if not existed:
        path.unlink()
    return path
