"""What memory adds to a preview: room in each prompt, remote embeddings and a summary."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any, NamedTuple

from retinue.coordinator.cast import Cast
from retinue.cost.estimate import LIKELY, NANOS, TOKENS, Estimate, Figures, Size, Spend, mean
from retinue.memory.assembly import LABEL
from retinue.memory.knowledge import MAX_QUERY_BYTES
from retinue.memory.remote_embedder import as_prompt
from retinue.memory.scope import Scope
from retinue.memory.settings import BYTES_PER_TOKEN
from retinue.memory.summary import Summariser
from retinue.models.caller import Route
from retinue.models.model import Model
from retinue.protocol.chat import Usage
from retinue.protocol.errors import ConfigError
from retinue.roles.role import Member, Role
from retinue.tools.toolbox import declared_tools


class Keeper(NamedTuple):
    """The first role that sees the conversation. Its settings and its model keep it."""

    name: str
    route: Route
    summariser: Summariser

    @classmethod
    def of(cls, cast: Cast) -> Keeper:
        for role in cast.roles.values():
            if isinstance(role, Role) and role.memory and role.memory.conversation:
                route = cast.routes[role.name][0]
                # The role's own cap, since a model that reasons needs more than the summary's size.
                caps = (
                    role.limits.output_tokens,
                    route.facts.max_output_tokens,
                    (route.facts.context_window or 0) // 4,
                )
                return cls(role.name, route, Summariser(role.memory, min(filter(None, caps))))
        raise ConfigError(
            f"No role of {cast.team.name} would see the conversation. "
            "Give one memory=Memory(conversation=True)."
        )


def recalled(role: Member[Any], scope: Scope) -> list[tuple[str, Size]]:
    """The whole allowance is expected. None of it is sure, since memory may be empty."""
    memory = role.memory if isinstance(role, Role) else None
    if memory and (
        memory.knowledge
        or (memory.facts and scope.user)
        or (memory.conversation and scope.conversation)
    ):
        return [(LABEL, Size(memory._bytes, ceiling=memory._bytes))]
    return []


def with_embeddings(estimate: Estimate, role: Member[Any], task: Size) -> Estimate:
    knowledge = role.memory and role.memory.knowledge
    if not (knowledge and isinstance(model := knowledge.embedder, Model)):
        return estimate
    route = Route(model, model.resolved())
    most = model.input_bound(as_prompt([""])) + min(task.ceiling, MAX_QUERY_BYTES)
    likely = Usage(math.ceil(min(mean(task.likely), MAX_QUERY_BYTES) / BYTES_PER_TOKEN))
    one = _request(role.name, route, likely, Usage(math.ceil(most)), 1)
    # Nothing bounds what code embeds through `ctx.knowledge`.
    tools = (each for tool in declared_tools(role.tools) for each in tool.reachable())
    is_bounded = isinstance(role, Role) and not any(tool.signature.injected for tool in tools)
    ceiling = one.ceiling.scaled(model.retries + 1 if is_bounded else math.inf)
    return _beside(estimate, replace(one, ceiling=ceiling))


def with_summary(estimate: Estimate, cast: Cast, task: Size) -> Estimate:
    """One summary at most. On average, the share of one that this turn makes necessary."""
    name, route, summariser = Keeper.of(cast)
    blank = summariser.prompt("", ())
    worst = Usage(route.model.input_bound(blank) + summariser.most_added_bytes, blank.output_cap)
    turn = min(mean(task.likely) + mean(estimate.result.likely), summariser.memory._bytes)
    prompt = route.model.prompt_bytes(blank) + summariser.room + max(summariser.batch, turn)
    written = min(summariser.room // BYTES_PER_TOKEN, blank.output_cap)
    likely = Usage(round(prompt / BYTES_PER_TOKEN), written)
    one = _request(name, route, likely, worst, min(turn / summariser.batch, 1))
    waiting = one.ceiling._replace(seconds=float(summariser.memory.timeout))
    return _beside(estimate, replace(one, ceiling=waiting))


def _request(role: str, route: Route, likely: Usage, worst: Usage, chance: float) -> Estimate:
    tariff = route.facts.tariff
    nanos = chance * tariff.charge(likely) if tariff else 0
    most = tariff.worst(worst.input_tokens, worst.output_tokens) if tariff else 0
    spend = Spend(0, chance, chance * likely.input_tokens, chance * likely.output_tokens, nanos)
    reserved = Figures(most, worst.tokens)
    one = Estimate(ceiling=reserved, largest_request=reserved, roles={role: spend})
    one.samples[LIKELY, NANOS], one.samples[LIKELY, TOKENS] = nanos, chance * likely.tokens
    return one


def _beside(estimate: Estimate, extra: Estimate) -> Estimate:
    return replace(estimate.then(extra), result=estimate.result)
