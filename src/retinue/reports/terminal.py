"""Previews and runs in a terminal. Every string goes through `plain`, so none is markup."""

from __future__ import annotations

import io
import math
from collections.abc import Iterator, Sequence, Sized
from itertools import groupby, islice
from typing import TYPE_CHECKING, Any

from pydantic_core import to_json
from rich.console import Console, Group, RenderableType
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from retinue.coordinator.run import Run, reader_of
from retinue.cost.money import format_usd
from retinue.journal.losses import failure_names, outer_keys
from retinue.protocol.errors import StoreError, clip
from retinue.protocol.status import Status
from retinue.reports import checks, preview_wording
from retinue.reports.formats import (
    UNSAFE_IN_A_TERMINAL,
    batch_forecast,
    escaped,
    format_count,
    format_seconds,
    reuse_forecast,
    reuse_note,
)
from retinue.util.text import counted

if TYPE_CHECKING:
    from retinue.cost.preview import Node, Preview, Verdict
    from retinue.cost.quality import Check
    from retinue.journal.records import Handover

WIDTH = 80
MAX_LISTED = 20
MAX_STEPS = 8
MAX_CHECKS = MAX_DISAGREEMENTS = 3
MAX_EXCERPT_BYTES = 300

_COLOURS = {Status.COMPLETED: "green", Status.FAILED: "red", Status.RUNNING: "cyan"}
_TONES = {"bad": "red", "warn": "yellow"}


def visible(text: str) -> str:
    """`text` with each character that could steer a terminal spelled out as an escape."""
    return escaped(text.replace("\r\n", "\n"), UNSAFE_IN_A_TERMINAL)


def plain(text: str, style: str = "") -> Text:
    """One line or paragraph. Its line breaks are spelled out, so it cannot pose as other rows."""
    return Text(visible(text).replace("\n", r"\n"), style=style)


def status_text(status: Status) -> Text:
    return plain(status.value, f"bold {_COLOURS.get(status, 'yellow')}")


def table(*headings: str, right: Sequence[int] = ()) -> Table:
    """The columns at the positions in `right` hold figures, which are the last to be wrapped."""
    grid = Table(box=None, pad_edge=False, header_style="dim")
    for position, heading in enumerate(headings):
        is_figure = position in right
        grid.add_column(
            heading, justify="right" if is_figure else "left", no_wrap=is_figure, overflow="fold"
        )
    return grid


def as_text(renderable: RenderableType, width: int = WIDTH) -> str:
    """Without colour, whatever the environment asks for."""
    file = io.StringIO()
    console = Console(
        file=file, width=width, color_system=None, force_terminal=False, force_jupyter=False
    )
    console.print(renderable)
    return "\n".join(line.rstrip() for line in file.getvalue().splitlines())


def preview_view(preview: Preview) -> RenderableType:
    title = f"Preview of {preview.team.name}"
    if preview.runs > 1:
        title += f", for {preview.runs:,} runs"
    tone = _TONES.get(preview_wording.TONES.get(preview_wording.fit(preview), ""), "")
    sections: list[RenderableType] = [
        plain(title, "bold"),
        plain(preview_wording.answer(preview), f"bold {tone}"),
    ]
    if preview.warnings:
        sections.append(section("Warnings", [*map(plain, preview.warnings)]))
    sections += [*_advice(preview), _roles(preview), _ranges(preview)]
    sections += [_verdict(each, preview) for each in preview.fan_outs]
    sections.append(Group(*map(plain, _notes(preview))))
    return spaced(sections)


def run_view(run: Run[Any]) -> RenderableType:
    title = Text.assemble(plain(f"Run {run.id} of {run.team}: ", "bold"), status_text(run.status))
    if run.status is Status.COMPLETED and run.warnings:
        title.append_text(plain(f", with {counted(len(run.warnings), 'warning')}", "bold yellow"))
    sections: list[RenderableType] = [Group(title, plain(run.reason)) if run.reason else title]
    if run.warnings:
        sections.append(section("Warnings", [*map(plain, run.warnings)]))
    if failures := _failures(run):
        sections.append(failures)
    sections += [Group(_costs(run), *map(plain, _cost_notes(run))), *_checks_of(run)]
    if run.pending:
        requests = [
            _entry(f"{each.id}  {each.role}: {each.text}", each.arguments) for each in run.pending
        ]
        sections.append(section("Waiting for a person", requests))
    # Of a run that was only interrupted, the reason says all that there is to say.
    is_stuck = run.status in (Status.FAILED, Status.EXHAUSTED)
    if run.handover and (is_stuck or run.handover.best_answer is not None):
        sections.append(_handover(run.handover))
    if run.compensations:
        effects = [
            _entry(
                f"{each.outcome}: {each.role}'s {each.tool}. {each.reason}".rstrip(), each.arguments
            )
            for each in sorted(run.compensations, key=lambda each: each.outcome == "undone")
        ]
        sections.append(section("Side effects", effects))
    return spaced(sections)


def _advice(preview: Preview) -> Iterator[RenderableType]:
    if driver := preview_wording.driver(preview):
        yield plain(driver)
    if offers := preview_wording.offers(preview):
        grid = table("", "", "", right=(0, 1))
        grid.show_header = False
        for change, price, saved, caveat in offers:
            grid.add_row(plain(price, "bold"), plain(saved), plain(f"{change}. {caveat}"))
        yield section(preview_wording.offers_heading(preview), [grid])
    elif nothing := preview_wording.no_offer(preview):
        yield plain(nothing)


def _roles(preview: Preview) -> Table:
    grid = table("role", "model", "calls", "tokens/call", "cost", "rests on", right=(2, 3, 4))
    for row in preview.roles:
        counts = (row.calls, row.tokens_per_call)
        figures = [format_count(count) if row.model else "-" for count in counts]
        cells = (
            row.name,
            row.model or "(function)",
            *figures,
            _usd(row.usd, row.priced),
            row.basis,
        )
        grid.add_row(*map(plain, cells))
    return grid


def _usd(usd: Any, is_priced: bool) -> str:
    return format_usd(usd) if is_priced or usd else "unpriced"


def _ranges(preview: Preview) -> Table:
    grid = table("", "low", "expected", "high", "at most", "budget", right=range(1, 6))
    for measure in preview_wording.measures(preview):
        name, estimate, limit, _, show = measure
        is_known = name != "cost" or not preview_wording.lacks_a_price(preview)
        if not (is_known or estimate.high):
            continue
        figures = [(estimate.low, ""), (estimate.expected, "bold"), (estimate.high, "")]
        cells = [
            plain(show(figure), f"{style} yellow" if figure > limit else style)
            for figure, style in (*figures, (measure.most, ""))
        ]
        if not is_known:
            name, cells[-1] = "known cost", plain("unknown")
        grid.add_row(plain(name), *cells, plain("none" if math.isinf(limit) else show(limit)))
    return grid


def _checks_of(run: Run[Any]) -> list[RenderableType]:
    try:
        verdicts = run.fan_outs if _may_fan_out(run.preview.team) else []
    except StoreError:  # the run's own figures still make a report
        return []
    ended = [(each, each.check) for each in verdicts if each.check and each.check.cost is not None]
    shown = [_check(*each) for each in ended[:MAX_CHECKS]]
    more = left_out(ended, MAX_CHECKS, " checks, which run.fan_outs lists")
    return [*shown, Group(*more, plain(checks.NOT_ACCURACY))] if ended else []


def _may_fan_out(team: Node) -> bool:
    return team.kind == "FanOut" or any(map(_may_fan_out, team.members))


def _check(verdict: Verdict, check: Check) -> RenderableType:
    has_ended = check.cost is not None
    headings = ("candidate", "for all items", "agreed", "compared")
    grid = table(*headings[: 4 if has_ended else 2], right=(1, 2, 3))
    for each in check.candidates:
        cells = [each.name, checks.format_cost(each.cost * verdict.items, check)]
        if each.agreement is not None:
            cells += [checks.format_share(each.agreement), f"{each.compared:,}"]
        grid.add_row(*map(plain, cells))
    lines: list[RenderableType] = [plain(verdict.reason)] * has_ended
    lines += [*map(plain, checks.sentences(check)), *[grid] * bool(check.candidates)]
    for case in check.disagreements[:MAX_DISAGREEMENTS]:
        answers = (
            f"reference: {clip(case.reference, 120)}",
            f"candidate: {clip(case.candidate, 120)}",
        )
        where = f"the item at position {case.position}"  # which in a dict is not its key
        lines.append(plain(f"They differed on {where}: {clip(case.item, 120)}"))
        lines += [indented(plain(each)) for each in answers]
    return Group(
        plain(f"{verdict.team}: {counted(verdict.items, 'item')}, checked", "bold"), *lines
    )


def _verdict(verdict: Verdict, preview: Preview) -> RenderableType:
    if verdict.check:
        return _check(verdict, verdict.check)
    is_priced = not preview_wording.lacks_a_price(preview)
    cost = "cost" if is_priced else "known cost"
    grid = table("width", "items each", cost, "tokens", "time", "", right=range(5))
    for option in verdict.options:
        is_chosen = option.width == verdict.width
        remarks = ["chosen"] * is_chosen + [f"exceeds the {option.exceeds}"] * bool(option.exceeds)
        cells = (
            f"{option.width:,}",
            f"{option.pack:,}",
            format_usd(option.usd) if is_priced or option.usd else "-",
            format_count(option.tokens),
            format_seconds(option.seconds),
            ", ".join(remarks),
        )
        grid.add_row(*map(plain, cells), style="bold" if is_chosen else "")
    items = counted(verdict.items, "item")
    title = plain(f"{verdict.team}: {items} at width {verdict.width:,}", "bold")
    return Group(title, plain(verdict.reason), *([grid] if verdict.options else []))


def _notes(preview: Preview) -> Iterator[str]:
    if preview.reused:
        yield reuse_forecast(preview.reused)
    if preview.batches:
        yield batch_forecast(preview.batches)
    yield from checks.notes(preview.fan_outs)
    worst = preview.worst_request
    if worst.tokens or worst.usd:
        has_dollars = bool(worst.usd) or not preview_wording.lacks_a_price(preview)
        dollars = f"{format_usd(worst.usd)} and " * has_dollars
        yield (
            f"The worst request reserves {dollars}{format_count(worst.tokens)} tokens. "
            "A budget of the real cost plus this completes."
        )
    yield from filter(None, (preview_wording.ceiling(preview), preview_wording.one_role(preview)))
    if unpriced := sorted({row.model for row in preview.roles if row.model and not row.priced}):
        yield f"No price is known for {', '.join(unpriced)}, so the dollars leave that out."
    if preview.prices:
        yield f"Prices: {'; '.join(preview.prices)}."


def _costs(run: Run[Any]) -> Table:
    headings = ("role", "calls", "est.", "tokens", "est.", "cost", "est.")
    grid = table(*headings, right=range(1, 7))

    def add(*cells: str, style: str = "") -> None:
        styles = ("", *("", "dim") * 3)
        grid.add_row(*map(plain, cells, styles), style=style)

    preview = run.preview
    for row in preview.roles:
        cost = run.cost_by_role[row.name]
        counts = (cost.calls, row.calls, cost.tokens, row.input_tokens + row.output_tokens)
        add(
            row.name,
            *map(format_count, counts),
            _usd(cost.usd, row.priced),
            _usd(row.usd, row.priced),
        )
    if len(preview.roles) > 1:
        calls = sum(row.calls for row in preview.roles)
        counts = (run.cost.calls, calls, run.cost.tokens, preview.tokens.expected)
        is_priced = not preview_wording.lacks_a_price(preview)
        dollars = (_usd(each, is_priced) for each in (run.cost.usd, preview.usd.expected))
        add("total", *map(format_count, counts), *dollars, style="bold")
    return grid


def _cost_notes(run: Run[Any]) -> Iterator[str]:
    if run.seconds is not None:
        expected = format_seconds(run.preview.seconds.expected)
        yield f"It ran for {format_seconds(run.seconds)} (est. {expected})."
    if run.reused.calls:
        yield reuse_note(run.reused)
    if count := run.cost.unconfirmed:
        yield f"Requests that reported no usage, and were charged their worst case: {count:,}."


def _failures(run: Run[Any]) -> RenderableType | None:
    reader = reader_of(run)
    if not (lists := reader.failures):
        return None
    try:
        outer = reader.fetch(lambda board: outer_keys(board, lists[:MAX_LISTED]))
    except StoreError:  # their own keys and reasons are at hand, and the warnings have the rest
        outer = {}
    reasons = (reason for each in lists for _, _, reason in each.failures)
    every = zip(failure_names(lists, outer, lambda key: clip(key, 75)), reasons, strict=True)
    names: dict[str, list[str]] = {}
    for name, reason in islice(every, MAX_LISTED - 1):
        names.setdefault(reason, []).append(name)
    lines = [plain(f"{', '.join(each)}: {_excerpt(reason)}") for reason, each in names.items()]
    lines += left_out(range(sum(len(each.failures) for each in lists)), MAX_LISTED - 1)
    return section("What did not finish", lines)


def _handover(handover: Handover) -> RenderableType:
    lines = [f"Task: {_excerpt(handover.task)}"] if handover.task is not None else []
    steps = [(step, len(list(repeats))) for step, repeats in groupby(handover.trajectory)]
    if earlier := sum(count for _, count in steps[:-MAX_STEPS]):
        lines.append(f"Tried: {earlier:,} earlier steps, then")
    for step, count in steps[-MAX_STEPS:]:
        lines.append(f"Tried: {_excerpt(step)}" + f" ({count:,} times)" * (count > 1))
    if handover.best_answer is not None:
        lines.append(f"Best answer: {_excerpt(handover.best_answer)}")
    title = f"Handover from {handover.role} ({handover.cause.value})"
    return section(title, [plain(line) for line in lines])


def _entry(heading: str, arguments: dict[str, Any] | None) -> RenderableType:
    """Arguments are shown whole, since a person decides on them."""
    if not arguments:
        return plain(heading)
    return Group(plain(heading), indented(plain(_json(arguments))))


def section(title: str, entries: Sequence[RenderableType]) -> RenderableType:
    shown = [*entries[:MAX_LISTED], *left_out(entries, MAX_LISTED)]
    return Group(plain(title, "bold"), *map(indented, shown))


def left_out(items: Sized, shown: int, hint: str = ", which the JSON form lists") -> list[Text]:
    """The last line of a list that was cut short, if it was."""
    return [plain(f"and {len(items) - shown:,} more{hint}")] if len(items) > shown else []


def indented(renderable: RenderableType) -> RenderableType:
    return Padding(renderable, (0, 0, 0, 2), expand=False)


def spaced(sections: Sequence[RenderableType]) -> RenderableType:
    filled = [each for each in sections if not isinstance(each, Group) or each.renderables]
    return Group(*[part for each in filled for part in (Text(), each)][1:])


def _excerpt(value: Any) -> str:
    return clip(value if isinstance(value, str) else _json(value), MAX_EXCERPT_BYTES)


def _json(value: Any) -> str:
    return to_json(value, fallback=str).decode()
