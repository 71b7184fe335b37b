"""Thresholds, and what is done when one is crossed."""

from __future__ import annotations

import logging
import math
import re
import secrets
import time
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import Literal

import httpx

from retinue.coordinator.learning import PLAN
from retinue.monitoring.access import Access
from retinue.monitoring.statistics.definitions import METRICS, format_value, title_of
from retinue.monitoring.statistics.summary import Stats, figure_of, require_metric
from retinue.protocol.errors import ConfigError, clip
from retinue.store.base import Commit
from retinue.store.journal import Topic
from retinue.tools.contract import SAFE_MODE
from retinue.tools.controls import set_switch
from retinue.util.checks import require_amount, require_count
from retinue.util.hashing import digest
from retinue.util.urls import require_http_url

logger = logging.getLogger("retinue")

SPACE = "alerts"
QUIET_SECONDS = 600.0
"""The least time between two firings, so that a figure that hovers at its limit does not flap."""
RETRY_SECONDS = 60.0
WEBHOOK_TIMEOUT = 5.0

_PART = re.compile(r"plan|(role|tool|model|memory):.+")
_RULE = re.compile(r"(\w+)(?:\s+of\s+([^<>]*[^<>\s]))?\s*([<>])\s*(\d+\.?\d*|\.\d+)\s*(%?)")


@dataclass(frozen=True)
class Threshold:
    """A limit on one metric, such as `success_rate`. Give either `above` or `below`."""

    metric: str
    _: KW_ONLY
    above: float | None = None
    """It is crossed when the metric is higher than this."""
    below: float | None = None
    """It is crossed when the metric is lower than this."""
    about: str | None = None
    """A part of the team, such as `role:NAME` or `tool:NAME`. By default, the whole team."""
    min_runs: int = 20
    """It is not crossed until so many runs bear on the figure, or in the funnel, conversations."""

    def __post_init__(self) -> None:
        require_metric(self.metric)
        require_count("min_runs", self.min_runs)
        if (self.above is None) == (self.below is None):
            raise ConfigError(f"A threshold on {self.metric} takes one of above= and below=.")
        require_amount(f"The threshold on {self.metric}", self._limit)
        if METRICS[self.metric].unit == "share" and self._limit > 1:
            raise ConfigError(f"{self.metric} lies between 0 and 1, so is never {self._limit}.")
        kinds = METRICS[self.metric].parts
        part = _PART.fullmatch(str(self.about))
        if self.about is not None and not (part and (part[1] or PLAN) in kinds):
            forms = [kind if kind == PLAN else f"{kind}:NAME" for kind in kinds]
            raise ConfigError(
                f"{self.metric} can be about {' or '.join(['the whole team', *forms])}, "
                f"and not {clip(repr(self.about), 80)}."
            )

    @classmethod
    def parse(cls, text: str, *, min_runs: int = 20) -> Threshold:
        """Reads `latency_p90 > 30` or `tool_availability of tool:search < 95%`."""
        if not (
            isinstance(text, str) and len(text) <= 300 and (m := _RULE.fullmatch(text.strip()))
        ):
            raise ConfigError(
                "A threshold reads like 'success_rate < 0.9' or 'latency_p90 of tool:search > 5', "
                f"not {clip(repr(text), 80)}."
            )
        metric, about, side, number, percent = m.groups()
        limit = float(f"{number}e-2" if percent else number)
        above, below = (limit, None) if side == ">" else (None, limit)
        return cls(metric, above=above, below=below, about=about, min_runs=min_runs)

    def breach(self, stats: Stats) -> Breach | None:
        """The `Breach` if these figures cross the threshold, or else None."""
        figure = figure_of(stats, self.metric, self.about)
        if figure is None or figure.runs < self.min_runs:
            return None
        value = figure.value
        is_past = value < self._limit if self.above is None else value > self._limit
        return Breach(self, value, figure.runs) if is_past else None

    @property
    def _limit(self) -> float:
        limit = self.below if self.above is None else self.above
        assert limit is not None
        return limit


@dataclass(frozen=True)
class Breach:
    """A threshold that was crossed, with the metric's value. `str()` gives it as a sentence."""

    threshold: Threshold
    value: float
    runs: int
    team: str | None = None

    def __str__(self) -> str:
        rule, metric = self.threshold, self.threshold.metric
        return (
            f"{title_of(metric, rule.about, self.team)} is {format_value(metric, self.value)} over "
            f"{self.runs:,} {METRICS[metric].over}, which is "
            f"{'below' if rule.above is None else 'above'} "
            f"{format_value(metric, rule._limit)}."
        )


@dataclass(frozen=True)
class Alert:
    """A threshold over the `last` runs. Crossing it is always logged as a warning."""

    threshold: Threshold | str
    _: KW_ONLY
    webhook: str | None = field(default=None, repr=False)
    """A URL to which a crossing is posted as JSON."""
    safe_mode: bool = False
    """Whether a crossing turns on safe mode, in which tools with side effects need approval."""
    team: str | None = None
    """The name of the only team whose runs count."""
    last: int = 100

    def __post_init__(self) -> None:
        require_count("An alert's last=", self.last)
        if not isinstance(self.threshold, Threshold):
            parsed = Threshold.parse(self.threshold)
            object.__setattr__(
                self, "threshold", replace(parsed, min_runs=min(parsed.min_runs, self.last))
            )
        if (needed := rule_of(self).min_runs) > self.last:
            raise ConfigError(
                f"This alert could never fire: it looks at {self.last} runs, and its threshold "
                f"needs {needed}."
            )
        if self.webhook is not None:
            require_http_url("A webhook", self.webhook)


def rule_of(alert: Alert) -> Threshold:
    """The alert's threshold, which has been parsed if it was given as text."""
    assert isinstance(alert.threshold, Threshold)
    return alert.threshold


@dataclass(frozen=True)
class _AlertState:
    """An alert's state. Of the processes that see one change, whichever records it acts."""

    number: int = 0
    state: Literal["clear", "crossed", "told"] = "clear"
    at: float = 0
    by: str = ""


def _topic_of(alert: Alert) -> Topic[_AlertState]:
    """The name is stored. If this text changed, every alert that is crossed would fire again."""
    rule = rule_of(alert)
    text = (
        f"Alert(threshold=Threshold(metric={rule.metric!r}, above={rule.above!r}, "
        f"below={rule.below!r}, about={rule.about!r}, min_runs={rule.min_runs!r}), "
        f"safe_mode={alert.safe_mode!r}, team={alert.team!r}, last={alert.last!r})"
    )
    return Topic(digest(text, alert.webhook), _AlertState)


def update_alert(access: Access, alert: Alert, breach: Breach | None) -> None:
    """Acts if the threshold has just been crossed, or if its webhook has yet to hear of it."""
    topic = _topic_of(alert)
    (last,) = access(lambda store: topic.all(store, SPACE, last=1)) or [_AlertState()]
    waited = time.time() - last.at

    def move(state: Literal["clear", "crossed", "told"]) -> bool:
        nonlocal last
        last = _AlertState(last.number + 1, state, time.time(), secrets.token_hex(8))
        commit = Commit(SPACE, [topic.record(last.number, last)])
        return access(lambda store: store.commit_first(commit)) is None

    if breach is None:
        if last.state != "clear" and waited >= QUIET_SECONDS:
            move("clear")
        return
    is_new = last.state == "clear"
    if is_new and alert.safe_mode:  # first, since a crash just after the step would lose it
        access(lambda store: set_switch(store, SAFE_MODE, True))
    if (is_new or (last.state == "crossed" and waited >= RETRY_SECONDS)) and move("crossed"):
        text = f"{breach}{' Safe mode was switched on.' * alert.safe_mode}"
        logger.warning("Alert: %s", text)
        if _call_webhook(alert, breach, text):
            move("told")


def _call_webhook(alert: Alert, breach: Breach, text: str) -> bool:
    if alert.webhook is None:
        return True
    rule = breach.threshold
    body = {
        "text": text,
        "team": alert.team,
        "metric": rule.metric,
        "about": rule.about,
        "value": breach.value if math.isfinite(breach.value) else None,  # JSON has no infinity
        "limit": float(rule._limit),
        "runs": breach.runs,
        "safe_mode": alert.safe_mode,
    }
    url, requests = httpx.URL(alert.webhook), logging.getLogger("httpx")

    def is_another(entry: logging.LogRecord) -> bool:
        return url not in (entry.args or ())

    requests.addFilter(is_another)  # httpx logs each request's URL, and this one is a secret
    try:
        with httpx.stream("POST", url, json=body, timeout=WEBHOOK_TIMEOUT) as response:
            if response.is_success:
                return True
            problem = f"status {response.status_code}"
    except httpx.HTTPError as error:
        problem = type(error).__name__  # its message may hold the URL
    finally:
        requests.removeFilter(is_another)
    logger.warning("The webhook at %s failed (%s). A later check tries again.", url.host, problem)
    return False
