"""Prometheus metrics. The counters are balances in the store's ledger.

So every process adds to the same ones, they outlive restarts and pruning, and a scrape reads one
row for each series however many runs there have been.
"""

from __future__ import annotations

import math
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import accumulate
from typing import TYPE_CHECKING, Any, NamedTuple

from pydantic_core import from_json, to_json

from retinue.coordinator.runtime import Runtime
from retinue.cost.money import NANOS_PER_USD
from retinue.journal.topics import START
from retinue.monitoring.access import access_to
from retinue.monitoring.run_metrics import Key, RunMetrics
from retinue.protocol.errors import ConfigError
from retinue.store.base import Balance, Claim, Commit, Hold, Record, Settlement, Store
from retinue.store.journal import Journal, Topic
from retinue.tools.contract import SAFE_MODE
from retinue.tools.controls import list_switches

if TYPE_CHECKING:
    from prometheus_client import Metric

SPACE = "metrics"

_MICROS = 10**6
_SUM = "sum"
_SECONDS = (0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 20, 40, 80, 160, 320, 640, 1800, math.inf)
_RATIOS = (0.25, 0.5, 0.8, 0.9, 1.1, 1.25, 2, 4, math.inf)


class _Family(NamedTuple):
    help: str
    role: str = ""
    name: str = ""
    outcome: str = ""
    """These three are the labels that the fields of a `Key` go by."""
    buckets: tuple[float, ...] = ()


_FAMILIES = {
    "runs": _Family("Times that a run ended.", outcome="status"),
    "tasks": _Family("Tasks that roles ended.", "role", outcome="outcome"),
    "plans": _Family("Plans that leads wrote.", "role", outcome="outcome"),
    "model_requests": _Family("Requests to models.", "role", "model", "outcome"),
    "tool_calls": _Family("Tool calls, after their retries.", "role", "tool", "outcome"),
    "memory_reads": _Family("Reads of a layer of memory.", "role", "layer", "outcome"),
    "tokens": _Family("Tokens charged.", "role", "model", "type"),
    "spend_usd": _Family("Dollars charged.", "role", "payee"),
    "previews": _Family("Completed runs, by where the cost fell in the range.", outcome="outcome"),
    "feedback": _Family("Feedback given.", name="about", outcome="outcome"),
    "run_seconds": _Family("Time that runs took, without pauses.", buckets=_SECONDS),
    "task_seconds": _Family("Time that tasks took.", "role", buckets=_SECONDS),
    "model_seconds": _Family("Time that answered requests took.", name="model", buckets=_SECONDS),
    "tool_seconds": _Family("Time that tool calls took.", name="tool", buckets=_SECONDS),
    "cost_over_preview": _Family("A run's cost over its expected cost.", buckets=_RATIOS),
}
_FUNNEL = {
    "turns": _Family("Turns that ended."),
    "turn_tokens": _Family("Tokens of turns, with their intakes and shadows."),
    "conversations": _Family("Conversations.", name="contact", outcome="outcome"),
    "conversation_usd": _Family("Dollars that conversations cost.", outcome="outcome"),
    "resolution_turns": _Family("Turns up to the resolution, in resolved conversations."),
    "handled": _Family("Conversations, by whether they needed a person.", outcome="by"),
    "unresolved": _Family("Conversations left unresolved.", name="cause"),
}
"""Each has a twin, which counts what has since ceased to be true."""
_IN_NANOS = ("spend_usd", "conversation_usd", "conversation_usd_withdrawn")


@dataclass(frozen=True)
class _Counted:
    """All that has been added for one run so far."""

    number: int
    totals: dict[str, int]
    in_funnel: bool = False
    """False if an earlier release counted it. Adding only those that get feedback would mislead."""


_COUNTED = Topic("counted", _Counted)


def metrics(runtime: Runtime) -> str:
    """The store's counters and switches, in Prometheus's text format."""
    try:
        from prometheus_client import generate_latest
    except ImportError:
        raise ConfigError("Metrics need an extra: pip install 'retinue[metrics]'.") from None

    async def read(store: Store) -> _Scrape:
        return _Scrape(await store.balances(SPACE), await list_switches(store))

    return generate_latest(access_to(runtime)(read)).decode()


async def count(store: Store, run: RunMetrics) -> bool:
    """Adds what has not been added yet, so a resume or a second caller counts nothing twice.

    Gives what `is_in_funnel` would.
    """
    space, totals = Journal(store, run.id).space, _totals(run)
    while True:
        (before,) = await _COUNTED.all(store, space, last=1) or [_Counted(0, {})]
        if not (increments := totals - Counter(before.totals)):
            return before.in_funnel
        now = _Counted(before.number + 1, totals | Counter(before.totals), in_funnel=True)
        if await add(store, run.id, _COUNTED.record(now.number, now), increments):
            return True


async def is_in_funnel(store: Store, run_id: str) -> bool:
    return any(each.in_funnel for each in await Journal(store, run_id).all(_COUNTED, last=1))


async def add(
    store: Store, run_id: str, mark: Record, amounts: Mapping[str, int], space: str | None = None
) -> bool:
    """Writes `mark` and adds the amounts, or does neither if it is there.

    It goes in the run's journal, unless another `space` is given.
    """
    space = space or Journal(store, run_id).space
    claims = [Claim(SPACE, scope, 0, None) for scope in amounts]
    hold = Hold(f"{space}/{mark.id}", space, claims, 0)
    settlement = Settlement(hold.id, list(amounts.values()))
    is_new = await store.commit_first(Commit(space, [mark], [hold], [settlement])) is None
    await remove_if_orphaned(store, run_id, mark, space)
    return is_new


async def remove_if_orphaned(
    store: Store, run_id: str, written: Record, space: str | None = None
) -> None:
    """If the run was deleted just before the write, nothing else would ever remove the record."""
    if await store.get(Journal(store, run_id).space, [START.id("start")]) == [None]:
        await store.remove(space or Journal(store, run_id).space, written.topic, [written.id])


def scope_of(team: str, key: Key) -> str:
    return to_json([team, *key]).decode()


def withdrawn(family: str) -> str:
    return f"{family}_withdrawn"


def _totals(run: RunMetrics) -> Counter[str]:
    totals = Counter({scope_of(run.team, key): amount for key, amount in run.counts.items()})
    for key, samples in run.samples.items():
        bounds = _FAMILIES[key.family].buckets
        for position, amount in Counter(bisect_left(bounds, each) for each in samples).items():
            totals[scope_of(run.team, key._replace(outcome=str(bounds[position])))] = amount
        totals[scope_of(run.team, key._replace(outcome=_SUM))] = round(sum(samples) * _MICROS)
    return totals


@dataclass(frozen=True)
class _Scrape:
    balances: Mapping[str, Balance]
    switches: Mapping[str, bool]

    def collect(self) -> Iterator[Metric]:
        from prometheus_client.core import GaugeMetricFamily

        series: defaultdict[str, dict[Any, dict[str, int]]] = defaultdict(dict)
        for scope, balance in sorted(self.balances.items()):
            team, family, role, name, outcome = from_json(scope)
            series[family].setdefault((team, role, name), {})[outcome] = balance.spent
        for name, family in _FAMILIES.items():
            yield _metric(name, family, series[name])
        for name, family in _FUNNEL.items():
            if added := series[name]:
                # With a zero for each series, since PromQL cannot subtract one that is absent.
                twin = series[withdrawn(name)]
                twin = {k: dict.fromkeys(own, 0) | twin.get(k, {}) for k, own in added.items()}
                yield _metric(name, family, added)
                help = f"The part of retinue_{name}_total that no longer holds."
                yield _metric(withdrawn(name), family._replace(help=help), twin)
        yield GaugeMetricFamily("retinue_safe_mode", "1 in safe mode.", self.switches[SAFE_MODE])
        off = GaugeMetricFamily("retinue_tool_off", "1 for a tool that is off.", labels=["tool"])
        for tool in sorted(self.switches.keys() - {SAFE_MODE}):
            off.add_metric([tool], 1)
        yield off


def _metric(
    name: str, family: _Family, series: Mapping[tuple[str, str, str], Mapping[str, int]]
) -> Metric:
    from prometheus_client.core import CounterMetricFamily, HistogramMetricFamily
    from prometheus_client.utils import floatToGoString

    labels = ("team", family.role, family.name, family.outcome)
    title, used = f"retinue_{name}", [label for label in labels if label]

    def values(*fields: str) -> list[str]:
        return [value for label, value in zip(labels, fields, strict=True) if label]

    if not family.buckets:
        counter = CounterMetricFamily(title, family.help, labels=used)
        unit = NANOS_PER_USD if name in _IN_NANOS else 1
        for subject, amounts in series.items():
            for outcome, amount in amounts.items():
                counter.add_metric(values(*subject, outcome), amount / unit)
        return counter
    histogram = HistogramMetricFamily(title, family.help, labels=used)
    for subject, amounts in series.items():
        counts = accumulate(amounts.get(str(bound), 0) for bound in family.buckets)
        buckets = list(zip(map(floatToGoString, family.buckets), counts, strict=True))
        histogram.add_metric(values(*subject, ""), buckets, amounts.get(_SUM, 0) / _MICROS)
    return histogram
