"""What has been learned, in a form for people."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import cast, get_args

from retinue.learning import routes
from retinue.learning.calibration import MIN_LABELS, Calibration
from retinue.learning.evidence import Evidence, Kind, Subject, Trial, list_tenants
from retinue.learning.plan_scores import PlanScores
from retinue.learning.ranking import Ranking, tallies
from retinue.learning.signatures import SIGNATURES
from retinue.store.base import Store
from retinue.util.text import counted

_MOST_NAMED = 8


@dataclass(frozen=True)
class Learned:
    """What one tenant's runs have taught about one subject. `Stats.learned` lists them."""

    tenant: str
    """Empty for the runs whose caller names none."""
    kind: str
    """`template`, `tool`, `passage`, `plan`, `route`, `confidence` or `screen`."""
    name: str
    runs: int
    """How many runs it rests on."""
    finding: str
    """What follows from them, in words."""
    frozen: bool


async def summarise_learning(store: Store, only: str | None) -> tuple[Learned, ...]:
    """For the tenant that `only` names, or for every one."""
    rows = []
    for tenant in await list_tenants(store):
        if only not in (None, tenant):
            continue
        evidence = Evidence(store, tenant)
        is_frozen = await evidence.is_frozen()
        for topic in sorted(await store.topics(evidence.space)):
            kind, _, name = topic.partition("/")
            subject = Subject(cast(Kind, kind), name)
            if kind in get_args(Kind) and (trials := await evidence.trials(subject)):
                runs = len({each.run for each in trials})
                rows.append(Learned(tenant, kind, name, runs, _finding(subject, trials), is_frozen))
        if signatures := [s for s in await SIGNATURES.all(store, evidence.space) if s.is_live]:
            runs = len({each.run for each in signatures})
            finding = f"NearCopies knows {counted(len(signatures), 'text')} of the last three days."
            rows.append(Learned(tenant, "screen", "blocked", runs, finding, is_frozen))
    return tuple(rows)


def _finding(subject: Subject, trials: Sequence[Trial]) -> str:
    match subject.kind:
        case "template" | "tool":
            return _of_a_ranking(subject, trials)
        case "passage":
            poor = sum(each.bad > each.good for each in tallies(trials).values())
            used = len({each.option for each in trials})
            return f"{poor:,} of {counted(used, 'passage')} went badly more often than well."
        case "plan":
            return _of_plans(PlanScores.fit(trials))
        case "route":
            if count := routes.complaints_in(trials):
                return f"After {counted(count, 'complaint')}, the next check has a larger sample."
            return "No cheaper route has drawn a complaint lately."
        case "confidence":
            if (calibrated := Calibration.fit(trials)) is None:
                return f"Not calibrated yet: it has {len(trials)} of {MIN_LABELS} labels."
            given = sorted(each.confidence or 0 for each in trials)
            shown = sorted({given[0], given[len(given) // 2], given[-1]})
            meanings = (f"{each:g} counts as {calibrated(each):.2f}" for each in shown)
            return f"The model's {', '.join(meanings)}."


def _of_a_ranking(subject: Subject, trials: Sequence[Trial]) -> str:
    counts = tallies(trials)
    favourite = subject.name if subject.kind == "tool" else None
    options = sorted(counts)
    ranked = [options[n] for n in Ranking(counts, explores=False).of_equals(options, favourite)]
    shares = (f"{each} {counts[each].share:.0%}" for each in ranked)
    more = f", and {len(ranked) - _MOST_NAMED} more" if len(ranked) > _MOST_NAMED else ""
    demoted = f" {favourite} is demoted." if favourite in ranked[1:] else ""
    return f"Went well, best first: {', '.join([*shares][:_MOST_NAMED])}{more}.{demoted}"


def _of_plans(scores: PlanScores) -> str:
    if not scores.beats_chance:
        return "The scores do not beat chance yet, so they are not used."
    poor = counted(len(scores.poor), "shape")
    return f"The scores order {scores.accuracy:.0%} of held-out pairs rightly. Poor: {poor}."
