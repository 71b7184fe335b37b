"""Teams of LLM roles on Ray, with a cost preview and a budget that cannot be overspent."""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING as _TYPE_CHECKING

if _TYPE_CHECKING:
    from retinue import events as events
    from retinue.coordinator.run import Run as Run
    from retinue.coordinator.runs import RunSummary as RunSummary
    from retinue.coordinator.runtime import Runtime as Runtime
    from retinue.coordinator.stream import Stream as Stream
    from retinue.coordinator.topologies.fan_out import FanOut as FanOut
    from retinue.coordinator.topologies.peers import Peers as Peers
    from retinue.coordinator.topologies.pipeline import Pipeline as Pipeline
    from retinue.coordinator.topologies.planner import Planner as Planner, Supervisor as Supervisor
    from retinue.coordinator.topologies.reduce import Reduce as Reduce
    from retinue.cost.budget import Account as Account, Budget as Budget, Cost as Cost
    from retinue.cost.expect import Expect as Expect
    from retinue.cost.preview import Preview as Preview, Verdict as Verdict
    from retinue.cost.prices import Price as Price
    from retinue.files.file import File as File
    from retinue.journal.records import (
        Compensation as Compensation,
        Failure as Failure,
        Handover as Handover,
        Pending as Pending,
    )
    from retinue.journal.transcript.exchange import Exchange as Exchange
    from retinue.memory.facts import Fact as Fact
    from retinue.memory.knowledge import Knowledge as Knowledge, Passage as Passage
    from retinue.memory.relations import Relation as Relation
    from retinue.memory.settings import Memory as Memory
    from retinue.models.model import Model as Model, Rate as Rate
    from retinue.protocol.errors import (
        BoardError as BoardError,
        ConfigError as ConfigError,
        RetinueError as RetinueError,
        RunIncomplete as RunIncomplete,
        StoreError as StoreError,
        ToolError as ToolError,
    )
    from retinue.protocol.messages import ContextRef as ContextRef, Message as Message
    from retinue.protocol.status import (
        Cause as Cause,
        Failed as Failed,
        Partial as Partial,
        Status as Status,
    )
    from retinue.reports.transcript import Transcript as Transcript
    from retinue.roles.execution.context import Context as Context, ask_user as ask_user
    from retinue.roles.execution.functions.gateway import Gateway as Gateway
    from retinue.roles.limits import Exits as Exits, Limits as Limits, Placement as Placement
    from retinue.roles.planning.template import Template as Template
    from retinue.roles.quality import Quality as Quality
    from retinue.roles.role import Role as Role, role as role
    from retinue.roles.screens import NearCopies as NearCopies, Screen as Screen
    from retinue.roles.team import Team as Team
    from retinue.tools.http.source import HttpTools as HttpTools
    from retinue.tools.mcp.source import McpTools as McpTools
    from retinue.tools.permissions import Requires as Requires
    from retinue.tools.rules import OnError as OnError
    from retinue.tools.tool import Effect as Effect, Tool as Tool, tool as tool
    from retinue.util.breaker import Breaker as Breaker

# Loaded on first use, so that an actor or `retinue --help` imports only what it needs.
_MODULES = {
    "coordinator.run": "Run",
    "coordinator.runs": "RunSummary",
    "coordinator.runtime": "Runtime",
    "coordinator.stream": "Stream",
    "coordinator.topologies.fan_out": "FanOut",
    "coordinator.topologies.peers": "Peers",
    "coordinator.topologies.pipeline": "Pipeline",
    "coordinator.topologies.planner": "Planner Supervisor",
    "coordinator.topologies.reduce": "Reduce",
    "cost.budget": "Account Budget Cost",
    "cost.expect": "Expect",
    "cost.preview": "Preview Verdict",
    "cost.prices": "Price",
    "files.file": "File",
    "journal.records": "Compensation Failure Handover Pending",
    "journal.transcript.exchange": "Exchange",
    "memory.facts": "Fact",
    "memory.knowledge": "Knowledge Passage",
    "memory.relations": "Relation",
    "memory.settings": "Memory",
    "models.model": "Model Rate",
    "protocol.errors": "BoardError ConfigError RetinueError RunIncomplete StoreError ToolError",
    "protocol.messages": "ContextRef Message",
    "protocol.status": "Cause Failed Partial Status",
    "reports.transcript": "Transcript",
    "roles.execution.context": "Context ask_user",
    "roles.execution.functions.gateway": "Gateway",
    "roles.limits": "Exits Limits Placement",
    "roles.quality": "Quality",
    "roles.planning.template": "Template",
    "roles.role": "Role role",
    "roles.screens": "NearCopies Screen",
    "roles.team": "Team",
    "tools.permissions": "Requires",
    "tools.http.source": "HttpTools",
    "tools.mcp.source": "McpTools",
    "tools.rules": "OnError",
    "tools.tool": "Effect Tool tool",
    "util.breaker": "Breaker",
}

if not _TYPE_CHECKING:
    __all__ = sorted(["events", *" ".join(_MODULES.values()).split()])

    def __getattr__(name: str) -> object:
        if name in ("events", "testing"):
            return _import_module(f"retinue.{name}")
        for module, names in _MODULES.items():
            if name in names.split():
                value = globals()[name] = getattr(_import_module(f"retinue.{module}"), name)
                return value
        raise AttributeError(f"module 'retinue' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return __all__
