"""What memory adds to a preview: room in each prompt, remote embeddings and a summary."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

from retinue.coordinator.memory.session import SummarisingRole
from retinue.coordinator.resolved_team import ResolvedTeam
from retinue.cost.estimate import LIKELY, NANOS, TOKENS, CostVector, Estimate, Size, Spend, mean
from retinue.memory.assembly import LABEL
from retinue.memory.knowledge import MAX_QUERY_BYTES
from retinue.memory.remote_embedder import as_prompt
from retinue.memory.scope import Scope
from retinue.models.caller import ModelTarget
from retinue.models.model import Model
from retinue.protocol.chat import BYTES_PER_TOKEN, Usage
from retinue.roles.role import BaseRole, Role
from retinue.tools.toolbox import declared_tools


def recalled(role: BaseRole[Any], scope: Scope) -> list[tuple[str, Size]]:
    """The whole allowance is expected. None of it is sure, since memory may be empty."""
    memory = role.memory if isinstance(role, Role) else None
    if memory and (
        memory.knowledge
        or ((memory.facts or memory.relations) and scope.user)
        or (memory.conversation and scope.conversation)
    ):
        return [(LABEL, Size(memory._bytes, ceiling=memory._bytes))]
    return []


def with_embeddings(estimate: Estimate, role: BaseRole[Any], task: Size) -> Estimate:
    knowledge = role.memory and role.memory.knowledge
    if not (knowledge and isinstance(model := knowledge.embedder, Model)):
        return estimate
    target = ModelTarget(model, model.resolved())
    most = model.input_bound(as_prompt([""])) + min(task.ceiling, MAX_QUERY_BYTES)
    likely = Usage(math.ceil(min(mean(task.likely), MAX_QUERY_BYTES) / BYTES_PER_TOKEN))
    one = _request(role.name, target, likely, Usage(math.ceil(most)), 1)
    # Nothing bounds what code embeds through `ctx.knowledge`.
    tools = (each for tool in declared_tools(role.tools) for each in tool.reachable())
    is_bounded = isinstance(role, Role) and not any(tool.signature.injected for tool in tools)
    ceiling = one.ceiling.scaled(model.retries + 1 if is_bounded else math.inf)
    return _beside(estimate, replace(one, ceiling=ceiling))


def with_summary(estimate: Estimate, resolved: ResolvedTeam, task: Size) -> Estimate:
    """One summary at most. On average, the share of one that this turn makes necessary."""
    name, target, summariser = SummarisingRole.of(resolved)
    blank = summariser.prompt("", ())
    worst = Usage(target.model.input_bound(blank) + summariser.most_added_bytes, blank.output_cap)
    turn = min(mean(task.likely) + mean(estimate.result.likely), summariser.memory._bytes)
    prompt = target.model.prompt_bytes(blank) + summariser.room + max(summariser.batch, turn)
    written = min(summariser.room // BYTES_PER_TOKEN, blank.output_cap)
    likely = Usage(round(prompt / BYTES_PER_TOKEN), written)
    one = _request(name, target, likely, worst, min(turn / summariser.batch, 1))
    waiting = one.ceiling._replace(seconds=float(summariser.memory.timeout))
    return _beside(estimate, replace(one, ceiling=waiting))


def _request(
    role: str, target: ModelTarget, likely: Usage, worst: Usage, chance: float
) -> Estimate:
    pricing = target.profile.pricing
    nanos = chance * pricing.charge(likely) if pricing else 0
    most = pricing.worst(worst.input_tokens, worst.output_tokens) if pricing else 0
    spend = Spend(0, chance, chance * likely.input_tokens, chance * likely.output_tokens, nanos)
    reserved = CostVector(most, worst.tokens)
    one = Estimate(ceiling=reserved, largest_request=reserved, roles={role: spend})
    one.samples[LIKELY, NANOS], one.samples[LIKELY, TOKENS] = nanos, chance * likely.tokens
    return one


def _beside(estimate: Estimate, extra: Estimate) -> Estimate:
    return replace(estimate.then(extra), result=estimate.result)
