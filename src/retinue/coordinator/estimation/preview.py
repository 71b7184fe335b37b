"""From a team and a task to a `Preview`."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Annotated, Any, get_args, get_origin

from pydantic import RootModel

from retinue.blackboard.board import TASK
from retinue.blackboard.fields import field_types
from retinue.blackboard.pages import Parts
from retinue.blackboard.values import Value
from retinue.coordinator.estimation.batches import forecast_batches
from retinue.coordinator.estimation.caps import advice_on_limits
from retinue.coordinator.estimation.context import EstimateContext
from retinue.coordinator.estimation.estimator import Estimator
from retinue.coordinator.estimation.file_warnings import bare_paths, unreadable_files
from retinue.coordinator.estimation.items import size_of
from retinue.coordinator.estimation.memory import with_summary
from retinue.coordinator.resolved_team import ResolvedTeam
from retinue.coordinator.reuse import Reuse
from retinue.cost.advice import advised
from retinue.cost.budget import DEFAULT_USD, Budget
from retinue.cost.estimate import FIRM, HIGH, LIKELY, LOW, CostVector, Estimate, Spend, mean
from retinue.cost.history import History
from retinue.cost.money import format_usd, to_nanos
from retinue.cost.preview import Allowance, Figure, Node, OneRole, Preview, Range, RoleRow, as_usd
from retinue.cost.reservations.guard import DEFAULT_CAP_ADVICE
from retinue.journal.losses import advice
from retinue.learning.evidence import Evidence, Subject, tenant_of
from retinue.learning.routes import complaints_in
from retinue.memory.scope import Scope
from retinue.protocol.chat import BYTES_PER_TOKEN, Usage
from retinue.protocol.errors import ConfigError, Stop
from retinue.protocol.status import Cause, Limit
from retinue.roles.prompting.drafts import DraftTask
from retinue.roles.prompting.formats import TaskKind
from retinue.roles.prompting.history import HISTORY
from retinue.roles.role import BaseRole, Role
from retinue.roles.team import Team, first_reader
from retinue.store.base import Balance, Store

MAX_NODES = 500


def limits_of(budget: Budget | None) -> CostVector:
    budget = budget or Budget(usd=DEFAULT_USD)
    nanos = None if budget.usd is None else to_nanos(budget.usd)
    return CostVector(
        *(math.inf if n is None else n for n in (nanos, budget.tokens, budget.seconds))
    )


async def make_estimator(
    resolved: ResolvedTeam,
    store: Store | None,
    history: History,
    seeds: Mapping[str, Value | Parts],
    budget: Budget | None,
    scope: Scope,
    caller: Any,
) -> Estimator:
    resolved = resolved.under(budget)
    first = first_reader(resolved.team)
    if isinstance(first, Role) and isinstance(task := seeds[TASK], Value) and task.data in ([], {}):
        raise ConfigError(f"The task is empty, so {first.name} has nothing to do.")
    members = [team.members[0] for team in resolved.teams if team._kind == "FanOut"]
    fanned_out = [each for each in members if isinstance(each, Role)]
    if store:
        topics = [resolved.history_key(role).topic for role in resolved.roles.values()]
        topics += [
            resolved.counts_key(team).topic
            for team in resolved.teams
            if resolved.learns_counts(team)
        ]
        for name, cheaper in resolved.cheaper.items():
            kinds = [DraftTask(model=number + 1) for number in range(len(cheaper))]
            topics += [resolved.history_key(resolved.roles[name], kind).topic for kind in kinds]
        topics += [resolved.counts_key(each).topic for each in fanned_out]
        await history.refresh(store, topics)
    sizes = {name: await size_of(value) for name, value in seeds.items()}
    estimator = Estimator(resolved, history, sizes, (budget or Budget()).speed_premium, scope)
    estimator.is_partial = bool(budget and budget.partial)
    if store and (learning := [each.name for each in fanned_out if each.learn]):
        evidence = Evidence(store, tenant_of(caller))
        estimator.route_complaints = {
            name: complaints_in(await evidence.trials(Subject("route", name))) for name in learning
        }
    if budget and (account := budget.account):
        balances = await store.balances(account.space) if store else {}
        spent = balances.get(account.scope, Balance()).spent
        estimator.account_left = max(to_nanos(account.usd) - spent, 0)
    return estimator


def estimate_run(estimator: Estimator, budget: Budget | None) -> Estimate:
    resolved, task = estimator.resolved, estimator.seeded[TASK]
    one = estimator.estimate(resolved.team, task, EstimateContext(limits_of(budget)))
    return with_summary(one, resolved, task) if estimator.scope.conversation else one


def make_preview(estimator: Estimator, budget: Budget | None, runs: int = 1) -> Preview:
    resolved, limits, one = estimator.resolved, limits_of(budget), estimate_run(estimator, budget)
    total = one.times(runs, most=runs) if runs > 1 else one
    ceiling = total.ceiling
    # Where nothing varies, rounding could put the figures out of order.
    expected = CostVector(*map(min, total.expected, ceiling))
    low = CostVector(*map(min, total.percentile(FIRM, LOW), expected))
    high = CostVector(*map(min, total.percentile(LIKELY, HIGH).at_least(expected), ceiling))
    usd, tokens, seconds = zip(low, expected, high, ceiling, strict=True)
    least = low if runs == 1 else one.percentile(FIRM, LOW)
    pricings = [
        profile.pricing for targets in resolved.every_target.values() for _, profile in targets
    ]
    preview = Preview(
        team=_node(resolved.team, [MAX_NODES]),
        usd=Range(*map(as_usd, usd)),
        tokens=Range(*(n if math.isinf(n) else round(n) for n in tokens)),
        seconds=Range(*(round(float(n), 3) for n in seconds)),
        roles=tuple(
            _row(estimator, name, total.roles.get(name, Spend())) for name in resolved.roles
        ),
        fan_outs=total.verdicts,
        worst_request=Figure(as_usd(one.largest_request.nanos), round(one.largest_request.tokens)),
        one_role=_one_role(estimator, one, runs),
        budget=Allowance(as_usd(limits.nanos), limits.tokens, limits.seconds),
        refusal=_refusal(least, limits, budget) or _share_refusal(least, one, estimator, budget),
        prices=tuple(sorted({pricing.source for pricing in pricings if pricing})),
        runs=runs,
        reused={name: count for name, (count, _) in (estimator.reused or {}).items() if count},
        batches=forecast_batches(
            resolved, one, min(limits.nanos, estimator.account_left), limits.tokens, runs
        ),
        warnings=(
            *resolved.price_warnings,
            *bare_paths(estimator),
            *unreadable_files(estimator),
            *(_cut(name, s.cut_bytes) for name, s in one.roles.items() if s.cut_bytes),
        ),
    )
    return advised(preview, advice_on_limits(preview, one, estimator, budget))


async def preview_with_reuse(
    estimator: Estimator, reuse: Reuse, budget: Budget | None, runs: int = 1
) -> Preview:
    """Prices only what is new, if the run is to reuse answers."""
    if not reuse.is_on:
        return make_preview(estimator, budget, runs)
    estimator.reused = await reuse.forecast()
    try:
        return make_preview(estimator, budget, runs)
    finally:
        estimator.reused = None  # a run's decisions are about its new items alone


def refusal_in(preview: Preview, estimator: Estimator) -> Stop | None:
    if preview.refusal is None:
        return None
    passed: dict[Limit, bool] = {
        "usd": preview.usd.low > preview.budget.usd,
        "tokens": preview.tokens.low > preview.budget.tokens,
        "seconds": preview.seconds.low > preview.budget.seconds,
        "account": preview.usd.low > as_usd(estimator.account_left),
        "role": True,
    }
    limit = next(name for name, is_passed in passed.items() if is_passed)
    return Stop(Cause.BUDGET, preview.refusal, limit=limit)


def _refusal(low: CostVector, limits: CostVector, budget: Budget | None) -> str | None:
    if budget and budget.partial:
        return None
    if round(low.nanos) > limits.nanos:
        need, have = format_usd(as_usd(low.nanos)), format_usd(as_usd(limits.nanos))
    elif round(low.tokens) > limits.tokens:
        need, have = f"{low.tokens:,.0f} tokens", f"{limits.tokens:,.0f}"
    elif round(low.seconds, 3) > limits.seconds:
        need, have = f"{low.seconds:,.1f} s", f"{limits.seconds:g} s"
    else:
        return None
    advice = "Raise the budget, or set partial=True (--partial) to do as much as it pays for."
    return (
        f"The run needs at least {need}, and the budget is {have}. "
        f"{advice if budget else DEFAULT_CAP_ADVICE}"
    )


def _cut(role: str, size: float) -> str:
    return (
        f"The input of {role} will not fit its context window: about "
        f"{math.ceil(size / BYTES_PER_TOKEN):,} tokens would be left out. {advice(role)}"
    )


def _share_refusal(
    low: CostVector, one: Estimate, estimator: Estimator, budget: Budget | None
) -> str | None:
    """The refusal for an account or a role's cap."""
    if budget is None or budget.partial:
        return None
    advice = "or set partial=True (--partial) to do as much as it pays for."
    if (account := budget.account) and round(low.nanos) > estimator.account_left:
        need, left = (format_usd(as_usd(each)) for each in (low.nanos, estimator.account_left))
        return (
            f"The run needs at least {need}, and the account {account.name} has {left} left "
            f"this {account.per}. Raise its limit, {advice}"
        )
    for name, usd in budget.per_role.items():
        nanos = min(one.roles.get(name, Spend()).firm_nanos, low.nanos)
        if round(nanos) > to_nanos(usd):
            need, cap = (format_usd(as_usd(each)) for each in (nanos, to_nanos(usd)))
            return (
                f"{name} needs at least {need}, and the role's own cap is {cap}. "
                f"Raise the cap, {advice}"
            )
    return None


def _row(estimator: Estimator, name: str, spend: Spend) -> RoleRow:
    targets = estimator.resolved.targets[name]
    tokens = spend.input_tokens + spend.output_tokens
    return RoleRow(
        name=name,
        model=targets[0].model.name if targets else None,
        tasks=round(float(spend.tasks), 2),
        calls=round(float(spend.calls), 2),
        input_tokens=round(spend.input_tokens),
        output_tokens=round(spend.output_tokens),
        tokens_per_call=round(tokens / spend.calls) if spend.calls else 0,
        usd=as_usd(spend.nanos),
        priced=not targets or targets[0].profile.pricing is not None,
        basis=estimator.bases.get(name, "defaults"),
        has_gateway=bool(estimator.resolved.roles[name].gateway_models),
    )


def _one_role(estimator: Estimator, team: Estimate, runs: int) -> OneRole | None:
    """One conversation that reads each instruction and input once, and makes the same tool calls.

    It is priced on the model whose tokens are dearest, since that one must be able to do it all.
    """
    resolved = estimator.resolved
    busy = [resolved.roles[name] for name, spend in team.roles.items() if spend.calls]
    roles = [role for role in busy if isinstance(role, Role)]
    if not roles or any(role.gateway_models for role in busy):  # its prompts are not known
        return None
    cost = team.expected
    if isinstance(resolved.team, Role):
        return OneRole(as_usd(cost.nanos * runs), round(cost.tokens * runs), 1.0, True)

    def output_price(role: Role[object]) -> float:
        pricing = resolved.targets[role.name][0].profile.pricing
        return pricing.tiers[0].output if pricing else 0

    dearest = max(roles, key=output_price)
    read = {TASK, *(name for role in roles for name in role.reads if name in estimator.seeded)}
    read |= estimator.seeded.keys() & {HISTORY}
    prompt_bytes: float = sum(
        estimator.cost_model(role, TaskKind()).prompt_size.fixed_bytes() for role in roles
    )
    prompt_bytes += sum(mean(estimator.seeded[name].likely) for name in read)
    first = mean(estimator.cost_model(dearest, TaskKind()).workload.model.tokens_in(prompt_bytes))
    spends = team.roles.values()
    # It must work out each item's answer too, though a later stage may merge them.
    answers = sum(spend.item_output_tokens for spend in spends)
    last = team.result.tokens
    written = answers + last if team.result.author else max(answers, last)
    usage = Usage(
        round(first + sum(spend.loop_input_tokens for spend in spends)),
        round(written + sum(spend.loop_output_tokens for spend in spends)),
    )
    profile = resolved.targets[dearest.name][0].profile
    nanos = (profile.pricing.charge(usage) if profile.pricing else 0) + sum(
        s.tool_nanos for s in spends
    )
    multiple = cost.nanos / nanos if nanos else cost.tokens / max(usage.tokens, 1)
    fits = first + usage.output_tokens <= (profile.context_window or math.inf)
    return OneRole(as_usd(nanos * runs), usage.tokens * runs, round(multiple, 2), bool(fits))


def _node(team: Team, allowance: list[int]) -> Node:
    """A role that appears in many places could make the tree vast, so it is cut short."""
    allowance[0] -= 1
    members = tuple(_node(member, allowance) for member in team.members if allowance[0] > 0)
    fields = _output_fields(team.members[0]) if team._kind == "FanOut" else ()
    return Node(team._kind, team.name, members, fields)


def _output_fields(team: Team) -> tuple[str, ...]:
    """By the names under which they are stored. Empty unless the output is stored as an object."""
    if team._kind in ("Pipeline", "Reduce"):
        return _output_fields(team.members[-1])
    kind = team.output if isinstance(team, BaseRole) else None
    kind = get_args(kind)[0] if get_origin(kind) is Annotated else kind
    kind = get_origin(kind) or kind
    if not isinstance(kind, type) or issubclass(kind, tuple | RootModel):
        return ()
    declared = getattr(kind, "model_fields", {})
    return tuple(n for n in field_types(kind) if not (n in declared and declared[n].exclude))
