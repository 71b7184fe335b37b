"""Counts each run as it ends, and checks the alerts."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from retinue.coordinator.requests import shadow_id
from retinue.coordinator.run import Run, reader_of
from retinue.coordinator.runtime import Runtime
from retinue.monitoring.access import Access, access_to, preloaded_reader
from retinue.monitoring.alerts import Alert, Breach, rule_of, update_alert
from retinue.monitoring.funnel.counters import count_run, count_turn
from retinue.monitoring.run_metrics import metrics_of
from retinue.monitoring.statistics.definitions import OF_FEEDBACK, OF_THE_FUNNEL
from retinue.monitoring.statistics.selection import RunSelector, feedback_for
from retinue.monitoring.statistics.summary import Stats, summarise
from retinue.monitoring.statistics.whole_conversations import Chosen, ConversationSelector
from retinue.protocol.errors import ConfigError


class Monitor:
    """Counts each run for `metrics`, and checks `alerts`. Put it in `Runtime(after_run=[...])`."""

    def __init__(self, alerts: Sequence[Alert] = ()) -> None:
        if not (isinstance(alerts, Sequence) and all(isinstance(each, Alert) for each in alerts)):
            raise ConfigError("alerts= takes a list of Alert.")
        self._alerts = tuple(alerts)
        self._selector = RunSelector(memory=2 * sum(alert.last for alert in alerts))
        in_funnel = [alert for alert in alerts if rule_of(alert).metric in OF_THE_FUNNEL]
        others = RunSelector(memory=4 * sum(alert.last for alert in in_funnel))
        self._conversations = ConversationSelector(others)

    def __repr__(self) -> str:
        return "Monitor"

    def __call__(self, run: Run[Any]) -> None:
        if reader_of(run).start.dry_run is not None:
            if run.id == shadow_id(run.id.rpartition(".")[0]):  # it adds to the cost of a turn
                count_turn(access_to(run), run.id)
            return
        access, reader = access_to(run), preloaded_reader(run)
        if reader and (metrics := metrics_of(reader)):
            count_run(access, metrics)
        self._check(access, [alert for alert in self._alerts if alert.team in (None, run.team)])

    def check(self, runtime: Runtime) -> list[Breach]:
        """Checks the alerts now, as after feedback, and gives every threshold that is crossed."""
        return self._check(access_to(runtime), self._alerts)

    def _check(self, access: Access, alerts: Sequence[Alert]) -> list[Breach]:
        summaries: dict[object, Stats] = {}
        breaches = []
        for alert in alerts:
            needs_feedback = rule_of(alert).metric in OF_FEEDBACK
            in_funnel = rule_of(alert).metric in OF_THE_FUNNEL
            if (view := (alert.team, alert.last, needs_feedback, in_funnel)) not in summaries:
                runs = self._selector.latest(access, alert.last, alert.team)
                feedback = feedback_for(access, runs) if needs_feedback else {}
                chosen = (
                    self._conversations.around(access, runs, feedback) if in_funnel else Chosen()
                )
                summaries[view] = summarise(runs, feedback, chosen, with_trends=False)
            if breach := rule_of(alert).breach(summaries[view]):
                breach = replace(breach, team=alert.team)
                breaches.append(breach)
            update_alert(access, alert, breach)
        return breaches
