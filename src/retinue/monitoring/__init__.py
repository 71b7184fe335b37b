"""Views of the journal for those who operate a team: traces, figures, feedback and alerts."""

from retinue.journal.feedback import Feedback
from retinue.monitoring.alerts import Alert, Breach, Threshold
from retinue.monitoring.feedback import feedback_on, give_feedback
from retinue.monitoring.monitor import Monitor
from retinue.monitoring.prometheus import metrics
from retinue.monitoring.statistics.summary import Stats, stats
from retinue.monitoring.traces.exporter import Tracing, tracing_from_environment

__all__ = [
    "Alert",
    "Breach",
    "Feedback",
    "Monitor",
    "Stats",
    "Threshold",
    "Tracing",
    "feedback_on",
    "give_feedback",
    "metrics",
    "stats",
    "tracing_from_environment",
]
