"""A role's tools as they live in one actor."""

from __future__ import annotations

import asyncio
import difflib
import logging
from collections import Counter
from collections.abc import Sequence
from typing import Any

from retinue.protocol.chat import ToolSpec
from retinue.protocol.errors import ConfigError, clip
from retinue.tools.call import ToolInvocation
from retinue.tools.call_context import CallContext
from retinue.tools.controls import SWITCHED_OFF, Controls
from retinue.tools.observation import Observation
from retinue.tools.relevance import most_relevant
from retinue.tools.source import Connection, ToolSource
from retinue.tools.state import ToolStates
from retinue.tools.tool import Tool

_MAX_OFFERS = 256

logger = logging.getLogger("retinue")


def declared_tools(entries: Sequence[Tool | ToolSource]) -> tuple[Tool, ...]:
    """The tools that are known without connecting. Two with one name are a ConfigError."""
    tools = [t for e in entries for t in (e.declared() if isinstance(e, ToolSource) else (e,))]
    if clash := _clash(tools):
        raise ConfigError(clash)
    return tuple(dict.fromkeys(tools))


class Toolbox:
    """Breakers, health, remembered results and connections, shared by the tasks of one loop."""

    def __init__(self, entries: Sequence[Tool | ToolSource]) -> None:
        self._entries = tuple(dict.fromkeys(entries))
        self._connections: dict[ToolSource, Connection] = {}
        self._opening = asyncio.Lock()
        self._states = ToolStates()
        self._listed: list[Tool] = []
        self._by_name: dict[str, Tool] = {}
        self._offers: dict[object, tuple[ToolSpec, ...]] = {}
        declared_tools(self._entries)

    async def open(self) -> None:
        """Connects to the sources. Raises ConfigError, with nothing left open, if one fails."""
        async with self._opening:
            try:
                for entry in self._entries:
                    if isinstance(entry, ToolSource) and entry not in self._connections:
                        self._connections[entry] = await entry.connect()
                        if clash := _clash(self._list()):
                            raise ConfigError(clash)
            except BaseException:
                await self.aclose()
                raise

    async def aclose(self) -> None:
        connections, self._connections = self._connections, {}
        await asyncio.gather(*(each.aclose() for each in connections.values()))

    def find(self, name: str) -> Tool | None:
        """The tool that a model may call by this name."""
        return self._current().get(name)

    def declared(self, name: str) -> Tool | None:
        """A tool by name, even one that only a failure rule can reach."""
        reachable = (each for tool in self._current().values() for each in tool.reachable())
        return self.find(name) or next((each for each in reachable if each.name == name), None)

    async def offered(
        self, task_text: str, limit: int, controls: Controls | None = None
    ) -> tuple[ToolSpec, ...]:
        """The usable tools in a stable order, or the `limit` most relevant of them."""
        tools, controls = self._current(), controls or Controls()
        due = [health for t in tools.values() if (health := self._states.of(t).health).is_due]
        await asyncio.gather(*(health.problem() for health in due))
        usable = [t for t in tools.values() if not await self.why_unusable(t, controls)]
        specs = most_relevant([t._seen_with(controls.held).spec for t in usable], task_text, limit)
        if tools is not self._by_name:  # A source was reloaded meanwhile.
            return specs
        if len(self._offers) > _MAX_OFFERS:
            del self._offers[next(iter(self._offers))]
        key = tuple((spec.name, *tools[spec.name]._fields.lacking(controls.held)) for spec in specs)
        return self._offers.setdefault(key, specs)

    async def call(
        self,
        name: str | Tool,
        arguments: dict[str, Any],
        call_context: CallContext,
        states: ToolStates | None = None,
    ) -> Observation:
        """Never raises for a tool's failure. Only code can pass a `Tool`, such as an undo.

        A call with `states` of its own leaves the shared breakers and caches alone.
        """
        tool = name if isinstance(name, Tool) else self.find(name)
        if tool is None:
            return self._unknown(clip(str(name), 64))
        controls, states = await call_context.controls(), states or self._states
        return await ToolInvocation(tool, arguments, call_context, states, controls).observe()

    async def why_unusable(self, tool: Tool, controls: Controls) -> str:
        """Nothing if the tool can be called now, or an alternative can answer in its name."""
        if reason := controls.why_forbidden(tool):
            return reason
        if not controls.is_on(tool):
            code, reason = "switched_off", SWITCHED_OFF
        elif reason := await self._states.of(tool).health.problem():
            code = "unhealthy"
        else:
            return ""
        for other in (each for r in tool.rules_for(code) if r.kind == "use" for each in r.tools):
            if not await self.why_unusable(other, controls):
                return ""
        return reason

    def _unknown(self, name: str) -> Observation:
        cause = "there is no such tool"
        if close := difflib.get_close_matches(name, self._by_name, n=1):
            cause += f", but there is {close[0]}"
        return Observation(
            name, ok=False, code="unknown_tool", cause=cause, action="revise", attempts=0
        )

    def _list(self) -> list[Tool]:
        tools: list[Tool] = []
        for entry in self._entries:
            if isinstance(entry, Tool):
                tools.append(entry)
            elif entry in self._connections:
                tools += self._connections[entry].tools()
        return tools

    def _current(self) -> dict[str, Tool]:
        listed = self._list()
        if listed != self._listed:
            self._listed = listed
            if clash := _clash(listed):
                logger.warning("Keeping the tools as they were. %s", clash)
            else:
                self._by_name = {tool.name: tool for tool in listed}
                self._offers = {}
        return self._by_name


def _clash(tools: Sequence[Tool]) -> str:
    for name, count in Counter(tool.name for tool in set(tools)).items():
        if count > 1:
            return f"Two different tools are named {name!r}."
    return ""
