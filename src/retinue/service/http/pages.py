"""The list of runs and the page of one, which `retinue serve` and `retinue ui` both show."""

from __future__ import annotations

import asyncio
import base64
import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache
from importlib.resources import files
from typing import Any, Literal, NamedTuple, get_args
from urllib.parse import urlencode

from jinja2 import ChoiceLoader, Environment, PackageLoader
from markupsafe import Markup
from pydantic import BaseModel, Field

from retinue.coordinator.run import Run, reader_of
from retinue.coordinator.runs import open_run
from retinue.cost.budget import Cost, total_cost
from retinue.journal.losses import read_losses
from retinue.journal.ownership import is_at_work
from retinue.journal.records import Pending
from retinue.journal.transcript.disclosure import Disclosure
from retinue.protocol.errors import RetinueError
from retinue.reports import html
from retinue.reports.listings import text_of
from retinue.service.config import Client
from retinue.service.http.redaction import redacted_run
from retinue.service.listing import Filter, ListedRun, find_runs, waiting_among
from retinue.service.request_state import UNFINISHED, Phase
from retinue.store.base import Store
from retinue.store.journal import Journal

PAGE_RUNS = 50
_SHORT_ARGUMENT = 200


class ListQuery(BaseModel):
    """A form sends an empty value for a filter that is not set."""

    status: Literal[Phase, ""] = ""
    lane: str = Field("", max_length=128)
    task: str = Field("", max_length=200, description="Text to find in the task.")
    page: int = Field(1, ge=1, le=10**6)

    def link(self, page: int) -> str:
        fields = self.model_dump() | {"page": page}
        return "?" + urlencode({name: value for name, value in fields.items() if value})


@dataclass(frozen=True)
class Viewer:
    """Who is looking, and at what."""

    title: str
    client: Client | None = None
    """None may see every run of the store, and decide none."""
    lanes: Sequence[str] = ()
    disclosure: Disclosure = field(default_factory=Disclosure)

    @property
    def is_end_user(self) -> bool:
        return self.client is not None and self.client.access == "own"


class Row(NamedTuple):
    """What the list and the run's own page both say, so that they cannot differ."""

    run: ListedRun
    task: str
    costs: list[Cost]
    has_warnings: bool
    is_abandoned: bool

    @property
    def cost(self) -> Cost:
        return total_cost(self.costs)

    @property
    def is_priced(self) -> bool:
        previews = [each.state.start.preview for each in self.run.begun if each.state]
        return all(role.priced for preview in previews for role in preview.roles)


async def list_page(store: Store, ids: Sequence[str], viewer: Viewer, query: ListQuery) -> str:
    """`ids` are newest first. The runs that wait for a person go ahead of the rest."""
    waiting = await waiting_among(store, ids)
    ordered = waiting if query.status == "waiting" else [*dict.fromkeys([*waiting, *ids])]
    mask = viewer.disclosure.text
    wanted = Filter(query.status or None, query.lane or None, query.task.strip(), mask)
    found = await find_runs(store, ordered, wanted, (query.page - 1) * PAGE_RUNS, PAGE_RUNS)
    rows, unreadable = [], found.unreadable
    for run in found.runs:
        try:
            rows.append(await _row(store, run, viewer))
        except RetinueError:  # it is damaged, or is being deleted
            unreadable.append(run.id)
    return await asyncio.to_thread(
        _render,
        "runs.html",
        viewer=viewer,
        query=query,
        rows=rows,
        unreadable=unreadable,
        has_more=found.has_more,
        is_filtered=bool(wanted),
        waiting=len(waiting),
        statuses=get_args(Phase),
    )


async def run_page(store: Store, run: ListedRun, viewer: Viewer, content: bool = True) -> str:
    row = await _row(store, run, viewer)
    latest = await open_run(store, run.begun[-1].id) if run.begun else None
    warnings = await run.request.intake_warnings(store) if run.request else []
    return await asyncio.to_thread(_run_page, row, latest, warnings, viewer, content)


def refusal_page(message: str, text: str) -> str:
    """For a decision that was not taken. `text` is what was typed, so that it is not lost."""
    return _render("refusal.html", message=message, typed=text)


async def _row(store: Store, run: ListedRun, viewer: Viewer) -> Row:
    has_warnings = is_abandoned = False
    if (state := run.main.state) and run.status == "completed":
        has_warnings = bool((await read_losses(Journal(store, run.id), state))[1])
        has_warnings |= bool(run.request and await run.request.intake_warnings(store))
    elif state and run.status == "running" and not run.request:  # a server resumes its own
        is_abandoned = not await is_at_work(store, state)
    task = await run.task(store, viewer.disclosure.text)
    return Row(run, task, await run.costs(store), has_warnings, is_abandoned)


def _run_page(
    row: Row,
    latest: Run[Any] | None,
    intake_warnings: list[str],
    viewer: Viewer,
    content: bool,
) -> str:
    listed, redact = row.run, viewer.disclosure.redact
    closed = listed.request.closed if listed.request else None
    if latest and redact:
        latest = redacted_run(latest, redact)
    report = ""
    if latest and not viewer.is_end_user:
        # The page has its own way to decide, and nobody resumes an intake.
        has_steps = latest.id == listed.id and not latest.pending
        report = html.run_page(
            latest, viewer.disclosure, content=content, is_embedded=True, has_steps=has_steps
        )
    has_stopped = not closed and listed.status not in UNFINISHED
    return _render(
        "served_run.html",
        viewer=viewer,
        row=row,
        content=content,
        closed=closed and viewer.disclosure.message(closed.reason),
        intake_warnings=[*map(viewer.disclosure.message, intake_warnings)],
        latest=latest,
        pending=latest.pending if latest and has_stopped else (),
        report=Markup(report),
    )


def _arguments(request: Pending) -> list[tuple[str, str]]:
    """The short ones come first, so that a long text cannot bury an amount."""
    texts = [(name, text_of(value)) for name, value in (request.arguments or {}).items()]
    return sorted(texts, key=lambda each: len(each[1]) > _SHORT_ARGUMENT)


def _render(template: str, **context: Any) -> str:
    return _environment().get_template(template).render(context)


@cache
def _environment() -> Environment:
    reports = html.environment()
    assert reports.loader
    jinja = reports.overlay(loader=ChoiceLoader([PackageLoader(__package__), reports.loader]))
    style = files(__package__).joinpath("templates/controls.css").read_text("utf-8")
    jinja.globals = reports.globals | {
        "controls_style": Markup(style),
        "controls_hash": Markup(base64.b64encode(hashlib.sha256(style.encode()).digest()).decode()),
        "arguments_of": _arguments,
        "output_of": lambda run: reader_of(run).output.data,
    }
    return jinja
