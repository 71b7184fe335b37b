"""Previews and runs as single pages, with no script and nothing to fetch."""

from __future__ import annotations

import base64
import hashlib
import math
from functools import cache
from importlib.resources import files
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup, escape

from retinue.coordinator.estimation.preview import MAX_NODES, limits_of
from retinue.coordinator.run import Run, reader_of
from retinue.cost.money import format_usd
from retinue.cost.preview import Allowance, Preview, as_usd
from retinue.journal.reader import RunReader
from retinue.journal.replies import failure_in
from retinue.journal.topics import HOSTS
from retinue.journal.transcript.disclosure import Disclosure
from retinue.journal.verdicts import read_verdicts
from retinue.protocol.errors import StoreError
from retinue.reports import charts, checks, incidents, listings, preview_wording, transcript
from retinue.reports.formats import (
    UNSAFE_ON_A_PAGE,
    batch_forecast,
    escaped,
    format_count,
    format_seconds,
    reuse_forecast,
    reuse_note,
)
from retinue.reports.next_steps import next_steps
from retinue.reports.timeline import TimeScale, tracks
from retinue.store.sqlite import MEMORY
from retinue.util.text import counted


def preview_page(preview: Preview) -> str:
    budget = Allowance(*(each.limit for each in preview_wording.measures(preview)))
    template = environment().get_template("preview.html")
    return template.render(
        preview=preview, budget=budget, is_free=not preview.usd.high, wording=preview_wording
    )


def run_page(
    run: Run[Any],
    disclosure: Disclosure,
    *,
    content: bool,
    is_embedded: bool = False,
    has_steps: bool = True,
) -> str:
    """An embedded one leaves its header and its pending requests to the page around it."""
    reader = reader_of(run)
    limits = limits_of(reader.state.owner.budget)  # a resume may have replaced the preview's
    budget = Allowance(as_usd(limits.nanos), limits.tokens, limits.seconds)
    is_free = not (run.cost.usd or run.preview.usd.high)
    if not content:
        return _page_without_content(run, budget, is_free, is_embedded)
    try:
        journal, store_error = _journal_views(run, budget, is_free, disclosure), None
        steps = [*next_steps(run)] if has_steps else []
        excerpt = transcript.excerpt(reader, disclosure)
    except StoreError as error:  # the run's own figures still make a report
        journal, excerpt, steps, store_error = None, None, [], str(error)
    template = environment().get_template("run.html")
    return template.render(
        run=run,
        preview=run.preview,
        budget=budget,
        is_free=is_free,
        output=_first_page(reader),
        is_output_paged=reader.paged_output is not None,
        journal=journal,
        excerpt=excerpt,
        steps=steps,
        is_embedded=is_embedded,
        is_in_memory=reader.store.location == MEMORY,
        store_error=store_error,
    )


def _page_without_content(
    run: Run[Any], budget: Allowance, is_free: bool, is_embedded: bool
) -> str:
    try:
        requests, has_more, _ = transcript.chosen(reader_of(run), Disclosure())
        failures, is_unread = len(run.failures), False
    except StoreError:
        requests, has_more, failures, is_unread = [], False, 0, True
    template = environment().get_template("run_without_content.html")
    return template.render(
        run=run,
        preview=run.preview,
        budget=budget,
        is_free=is_free,
        requests=requests,
        has_more=has_more,
        failures=failures,
        is_unread=is_unread,
        is_embedded=is_embedded,
    )


def _first_page(reader: RunReader) -> Any:
    try:
        return next(reader.output_pages()).data
    except StoreError:  # the page says so
        return None


def inline(page: str) -> str:
    """A page in a frame, which keeps its styles and a notebook's apart."""
    return (
        '<iframe sandbox="" title="Retinue report" '
        f'style="width:100%;height:720px;border:0;resize:vertical" srcdoc="{escape(page)}">'
        "</iframe>"
    )


def _journal_views(
    run: Run[Any], budget: Allowance, is_free: bool, disclosure: Disclosure
) -> dict[str, Any]:
    reader = reader_of(run)
    scale = TimeScale.of(reader)
    return {
        "failed": incidents.failed_items(reader, disclosure),
        "decisions": incidents.decisions(reader, disclosure),
        "tools": incidents.tool_uses(reader, disclosure),
        "mask": disclosure.text,
        "scale": scale,
        "tracks": tracks(reader, scale),
        "spending": charts.spending(reader.each_charge(), scale, run.preview, budget, is_free),
        "verdicts": read_verdicts(reader),
        "routes": listings.routes(reader.each_message()),
        "messages": listings.messages(reader),
        "namespaces": listings.namespaces(reader),
        "hosts": listings.hosts(reader.all(HOSTS)),
    }


@cache
def environment() -> Environment:
    jinja = Environment(
        loader=PackageLoader(__package__),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=_visible,
    )
    style = files(__package__).joinpath("templates/style.css").read_text("utf-8")
    jinja.globals |= {
        "style": Markup(style),
        "style_hash": Markup(base64.b64encode(hashlib.sha256(style.encode()).digest()).decode()),
        "MAX_NODES": MAX_NODES,
        "charts": charts,
        "checks": checks,
        "failure_in": failure_in,
        "lacks_a_price": preview_wording.lacks_a_price,
        "listings": listings,
        "transcript": transcript,
    }
    jinja.filters |= {
        "usd": format_usd,
        "number": format_count,
        "seconds": format_seconds,
        "clip": listings.clip_characters,
        "text": listings.text_of,
        "kind": listings.kind_of,
        "counted": counted,
        "reuse_note": reuse_note,
        "batch_forecast": batch_forecast,
        "reuse_forecast": reuse_forecast,
    }
    jinja.tests["finite"] = math.isfinite
    return jinja


def _visible(value: object) -> object:
    return escaped(value, UNSAFE_ON_A_PAGE) if type(value) is str else value
