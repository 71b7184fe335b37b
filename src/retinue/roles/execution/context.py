"""What a function role or a tool can do while it runs."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import asynccontextmanager
from copy import deepcopy
from functools import partial
from itertools import chain
from typing import Any, TypeVar, overload

from pydantic_core import to_json, to_jsonable_python

from retinue.blackboard.access import BoardAccess
from retinue.blackboard.board import working_ref
from retinue.blackboard.values import Value
from retinue.files.file import File, as_label
from retinue.journal import step_ids
from retinue.journal.records import Pending
from retinue.journal.topics import warning
from retinue.models.model import Model
from retinue.protocol.errors import ConfigError, Stop, Suspended, ToolError
from retinue.protocol.messages import ContextRef
from retinue.protocol.status import Cause
from retinue.roles.execution.functions.call_keys import converted_twice, task_key, tool_key
from retinue.roles.execution.functions.call_log import Call, CallLog
from retinue.roles.execution.functions.gateway import Gateway
from retinue.roles.execution.functions.gateway_client import GatewayClient
from retinue.roles.execution.functions.gateway_outcomes import GatewayOutcomes
from retinue.roles.execution.functions.result_order import let_the_function_act
from retinue.roles.execution.memory_access import Facts, Relations, RoleKnowledge
from retinue.roles.execution.screening import screen_answer
from retinue.roles.execution.task import Task
from retinue.roles.execution.tool_calls import JournaledToolCall, handled, was_handled
from retinue.roles.role import BaseRole
from retinue.roles.team import Team, task_for, walk
from retinue.store.base import Record
from retinue.store.journal import adapter_for
from retinue.tools.binding import Binding
from retinue.tools.results import files_in
from retinue.tools.tool import Injected, Tool, tool
from retinue.tools.toolbox import declared_tools
from retinue.util.checks import shown
from retinue.util.concurrency.tasks import bound_to, on_loop
from retinue.util.hashing import digest
from retinue.util.text import counted

T = TypeVar("T")


class Context(Injected):
    """What a function role or a tool can do while it runs.

    A function role `(task, ctx)` is given one, and so is a tool's parameter of this type. A tool
    cannot use `run`, `call` or `gateway`.
    """

    def __init__(
        self, task: Task, step: str, idempotency_key: str = "", log: CallLog | None = None
    ) -> None:
        self._task = task
        self._step = step
        self._log = log
        self._loop = asyncio.get_running_loop()
        self._labels = step_ids.CallLabels()
        self._calls = 0
        self._busy: set[asyncio.Task[Any]] = set()
        self._failures: dict[object, Record] = {}
        self._suspended: Suspended | None = None
        """The function may hide it, as `gather(return_exceptions=True)` does."""
        self._is_open = True
        self._is_running = True
        self._unfinished: list[str] = []
        """Why each team that it ran gave no output."""
        self._clients: dict[int, GatewayClient] = {}
        self._gateways: set[Gateway] = set()
        self._outcomes = GatewayOutcomes()
        self._board = task.access if step == task.origin else task.access._within(step)
        self.idempotency_key = idempotency_key
        """In a tool, the same for every attempt at one call, across crashes too."""

    @property
    def board(self) -> BoardAccess:
        """The run's blackboard, as far as this role may read and write it."""
        return bound_to(self._loop, self._board)

    @property
    def deps(self) -> Any:
        """What the role's `deps` context manager gave."""
        return self._task.loaded.deps

    @property
    def caller(self) -> Any:
        """A copy of the JSON that the run was given as `caller`."""
        return deepcopy(self._task.config.caller)

    @property
    def user(self) -> str | None:
        """The `user` that the run was given, if any."""
        return self._task.config.scope.user

    @property
    def history(self) -> list[dict[str, str]]:
        """The earlier turns that the run was given, each a "role" and a "content"."""
        history = self._task.history
        return [] if history is None else deepcopy(history.data)

    @property
    def facts(self) -> Facts:
        """The facts about the run's user. Raises `ConfigError` if the run has no user."""
        return bound_to(self._loop, Facts(self._task, self._step_for))

    @property
    def relations(self) -> Relations:
        """The relations of the run's user. Raises `ConfigError` if the run has no user."""
        return bound_to(self._loop, Relations(self._task, self._step_for))

    @property
    def knowledge(self) -> RoleKnowledge:
        """The knowledge base in the role's `memory`. Raises `ConfigError` if it has none."""
        return bound_to(self._loop, RoleKnowledge(self._task, self._step_for))

    @property
    def run_id(self) -> str:
        """The id of the run."""
        return self._task.config.run_id

    @property
    def attached(self) -> Mapping[str, ContextRef]:
        """What a lead or a peer sent beside the task, by label, for `ctx.board.read`."""
        return dict(self._task.attached)

    async def run(self, team: Team[T], task: Any) -> T:
        """Runs a team in `uses`, and raises `RunIncomplete` if it gives no output."""
        own = self._task
        index = _position(team, own.role.members)
        if index is None:
            raise ConfigError(f"{own.name} can run only teams in its `uses`, and not {team!r}.")
        value = own.board.codec.encode(task := task_for(team, task))
        key, may_act = task_key(task, value.data), _may_act(own.role.members[index])
        call = Call(f"{index}", value.dump(), key, team.name, may_act)
        run = partial(self._run, index, value, call, asyncio.current_task())
        decoded: T = await on_loop(self._loop, run)
        return decoded

    @overload
    async def call(self, tool: Callable[..., Awaitable[T]], /, *args: Any, **kwargs: Any) -> T: ...
    @overload
    async def call(self, tool: Callable[..., T], /, *args: Any, **kwargs: Any) -> T: ...
    @overload
    async def call(self, tool: str, /, **kwargs: Any) -> Any: ...
    async def call(self, tool: Callable[..., Any] | str, /, *args: Any, **kwargs: Any) -> Any:
        """Calls a tool in `uses` under its contract, and raises `ToolError` if it fails."""
        found = self._find(tool)
        given = _by_name(found, args, kwargs)
        arguments = to_jsonable_python(given, fallback=as_label)
        content = to_json(
            _with_sets_sorted(adapter_for(object).dump_python(given)), fallback=as_label
        )
        if name := converted_twice(found, given, arguments):
            raise ToolError(
                f"{found.name} failed (bad_arguments): {name} holds an object whose validator "
                "would convert it a second time. Pass its fields instead.",
                code="bad_arguments",
            )
        key = tool_key(found, arguments)
        call = Call(found.name, content, key, found.name, _has_effect(found), arguments)
        files = files_in(given)
        return await on_loop(
            self._loop, partial(self._call, found, call, asyncio.current_task(), files)
        )

    async def ask(self, question: str) -> str:
        """A person's answer. The run waits for it, and the role starts again when it has come."""
        return await on_loop(self._loop, partial(self._ask, question))

    def gateway(self, model: Model | str) -> Gateway:
        """An address and a key by which any SDK reaches a model in `uses`, under the budget."""
        own, wanted = self._task, Model.of(model)
        if self._log is None:
            raise ConfigError("A tool cannot open a gateway. A function role can.")
        if wanted not in own.role.gateway_models:
            raise ConfigError(
                f"{own.name} can reach only models in its `uses`, and not {wanted.name}."
            )
        index = own.role.gateway_models.index(wanted)
        if index not in self._clients:
            self._clients[index] = GatewayClient(self, self._log, index)
        return Gateway(self, self._clients[index])

    async def _run(self, index: int, value: Value, call: Call, caller: object) -> Any:
        own, failure = self._task, None
        try:
            async with self._counted(call, caller) as step:
                if own.replaying and (failure := await was_handled(own, step, self._log)):
                    raise Stop(Cause(failure[0]), failure[1])
                warn_of_stray_label(own, value)
                ref = await own.board.put(working_ref(own.name, step), value, own.step)
                try:
                    result = await own.services.run_team(own, index, step, ref)
                except Stop as stop:
                    own.trace(f"{call.name} -> {stop.reason}")
                    if stop.cause in (Cause.PERSON, Cause.OUTAGE):  # neither is the work's failure
                        raise Suspended(stop) from None
                    failure = stop.cause, stop.reason
                    raise
                self._board._grant(result)
                (output,) = await self._board._open([result])
        except Stop:
            if failure:
                self._unfinished.append(failure[1])
                self._failed(caller, step, failure)
            raise
        own.trace(f"{call.name} -> {output.text}")
        return own.board.codec.decode(output)

    async def _call(self, tool: Tool, call: Call, caller: object, files: list[File]) -> Any:
        own = self._task
        async with self._counted(call, caller) as step:
            made = JournaledToolCall(
                own, step, tool, call.arguments or {}, context_maker(own), files
            )
            seen = await made.observe(typed=True, log=self._log)
        if seen.action == "abort":
            raise Stop(Cause.TOOL, f"{own.name} was stopped: {seen.advice()}")
        if not seen.ok:
            self._failed(caller, made.round, True)
            raise ToolError(f"{tool.name} failed ({seen.code}): {seen.cause}", code=seen.code)
        own.board.codec.learn(tool.returns)
        return own.board.codec.decode(seen.value)

    async def _ask(self, question: str) -> str:
        if self._log is None:  # a tool's call keeps its answers from one round to the next
            step = self._step_for("ask", question.encode())
            return await self._answer(
                self.idempotency_key + step.removeprefix(self._step), question
            )
        async with self._making(Call("ask", question.encode(), digest(question))) as step:
            return await self._answer(step, question)

    async def _answer(self, step: str, question: str) -> str:
        id = step_ids.pending(step)
        decision = await self._task.ask_person(Pending(id, "question", self._task.name, question))
        if self._log:  # what a tool makes of it is screened as its result
            await screen_answer(self._task, decision.text)
        if not decision.approved:
            raise ToolError(f"the person did not answer. {decision.text}".strip(), code="rejected")
        return decision.text

    async def _close(self, error: BaseException | None) -> None:
        """Ends the calls that the function left running. After its own error they may finish.

        Raises a suspension that the function hid, since what it then did rests on no result.
        """
        self._is_running = False
        hidden = self._suspended if error is None or isinstance(error, Exception) else None
        error = hidden or error
        is_cancelled = isinstance(error, asyncio.CancelledError)
        try:
            while error and not is_cancelled and self._busy:
                await asyncio.wait(self._busy)
                await let_the_function_act()
        finally:
            self._is_open = False
            if self._log:
                cause = Stop.of(error, "").cause if isinstance(error, Exception) else None
                self._log.close(has_failed=cause not in (None, Cause.STORE, Cause.CANCELLED))
            for running in self._busy:
                running.cancel()
            if self._busy:
                await asyncio.wait(self._busy, timeout=2)
            for gateway in list(self._gateways):
                await gateway._close()
        if hidden:
            raise hidden
        if error is None:
            self._warn_of_losses()
        elif self._clients and isinstance(error, Exception):
            self._blame_answers(error)

    def _warn_of_losses(self) -> None:
        self._outcomes.warn(self._task)
        if self._unfinished:
            calls, first = counted(len(self._unfinished), "call"), self._unfinished[0]
            text = f"{self._task.name} went on without {calls} of ctx.run, which did not finish."
            self._task.journal.note(warning(f"{text} The first reason: {first}"))

    def _blame_answers(self, error: Exception) -> None:
        """An error of the function's own may have come from any answer of its gateways."""
        assert self._log is not None
        if isinstance(error, Stop) or Stop.of(error, "").cause is not Cause.ERROR:
            return
        stop = self._outcomes.explain(self._task, error)
        if stop is None or stop.cause is Cause.ERROR:
            self._log.doubt(self._outcomes.answered)
        if stop:
            raise stop

    def _end_with(self, stop: Stop) -> None:
        """Ends the task for this reason, whatever the function goes on to raise or return."""
        self._suspended = self._suspended or Suspended(stop)

    @asynccontextmanager
    async def _counted(self, call: Call, caller: object) -> AsyncIterator[str]:
        """`caller` is the function's own asyncio task, which may be on another loop."""
        own = self._task
        if self._log is None:
            raise ConfigError("A tool cannot run teams or call tools. A function role can.")
        self._require_open()
        self._calls += 1
        if self._calls > (limit := own.role.limits.steps):
            reason = f"{own.name} reached its limit of {limit} calls. Raise Limits(steps=)."
            stop = Stop(Cause.STEPS, reason)
            # It can be caught once, to return what there is. A loop that retries would never end.
            raise stop if self._calls == limit + 1 else Suspended(stop)
        if failure := self._failures.pop(caller, None):
            own.journal.note(failure)
        async with self._making(call) as step:
            yield step

    def _require_open(self) -> None:
        if self._task.is_cancelled or not self._is_open:
            raise asyncio.CancelledError(f"The task of {self._task.name} has already ended.")

    @asynccontextmanager
    async def _making(self, call: Call) -> AsyncIterator[str]:
        running = asyncio.current_task()
        assert running is not None and self._log is not None
        self._require_open()
        if self._suspended and self._suspended.stop.cause is Cause.OUTAGE:
            raise Suspended(self._suspended.stop)
        self._busy.add(running)
        try:
            if self._suspended and self._is_running:
                await let_the_function_act()  # the wait may still be on its way out
                if self._is_running:  # it was hidden, so this call may rest on a missing result
                    raise Suspended(self._suspended.stop)
            if self._is_running:
                self._log.go_on()
            async with self._log.making(call) as step:
                yield step
        except Suspended as suspended:
            self._suspended = self._suspended or suspended
            raise
        finally:
            self._busy.discard(running)

    def _failed(self, caller: object, id: str, details: object) -> None:
        """It counts as handled for good if the same caller goes on to another call."""
        assert self._log is not None
        self._failures[caller] = handled(id, details)
        self._log.failed(id, details)

    def _step_for(self, target: str, content: bytes) -> str:
        return f"{self._step}.{self._labels.next(target, content)}"

    def _find(self, wanted: Callable[..., Any] | str) -> Tool:
        own = self._task
        if isinstance(wanted, str):
            found = own.loaded.toolbox.find(wanted)
        else:
            function = wanted.function if isinstance(wanted, Tool) else wanted
            tools = [each for each in own.role.tools if isinstance(each, Tool)]
            # In an actor, `uses` holds copies of what the function's own module names.
            copies = (t for t in tools if isinstance(wanted, Tool) and t.name == wanted.name)
            bound = (t for t in tools if Binding.of(t.function).matches(Binding.of(function)))
            found = next(chain(copies, (t for t in tools if t.function == function), bound), None)
        if found is None:
            raise ConfigError(
                f"{own.name} can call only tools in its `uses`, and not {shown(wanted)}."
            )
        return found


def context_maker(task: Task) -> Callable[[str, str], Context]:
    return lambda step, idempotency_key: Context(task, step, idempotency_key)


@tool
async def ask_user(question: str, ctx: Context) -> str:
    """Asks the user a question, and gives their answer. Use it only when you cannot go on."""
    return await ctx.ask(question)


def _may_act(team: Team) -> bool:
    """Whether a tool anywhere in the team has side effects, or may turn out to."""
    entries = [entry for each in walk(team) if isinstance(each, BaseRole) for entry in each.tools]
    return any(not isinstance(entry, Tool) and not entry.complete for entry in entries) or any(
        _has_effect(each) for entry in entries for each in declared_tools([entry])
    )


def _has_effect(tool: Tool) -> bool:
    return any(each.effect for each in tool.reachable())


def _position(team: object, used: Sequence[Team]) -> int | None:
    """In an actor, `uses` holds copies of the teams that the function's own module names."""
    same = (n for n, each in enumerate(used) if each is team)
    copies = (n for n, each in enumerate(used) if _is_copy(team, each))
    return next(chain(same, copies), None)


def _is_copy(one: object, other: Team) -> bool:
    def settings(team: Team) -> dict[str, object]:
        return {name: v for name, v in vars(team).items() if isinstance(v, str | int | float)}

    return (
        isinstance(one, type(other))
        and settings(one) == settings(other)
        and len(one.members) == len(other.members)
        and all(map(_is_copy, one.members, other.members))
    )


def _with_sets_sorted(value: Any) -> Any:
    """A set's order differs between processes, and a resumed call must keep its id."""
    if isinstance(value, dict):
        return {key: _with_sets_sorted(each) for key, each in value.items()}
    if isinstance(value, set | frozenset):
        return sorted(map(_with_sets_sorted, value), key=to_json)
    return list(map(_with_sets_sorted, value)) if isinstance(value, list | tuple) else value


def _by_name(tool: Tool, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    if not args:
        return kwargs
    signature = Binding.of(tool.function).signature()
    visible = [p for p in signature.parameters.values() if p.name not in tool.signature.injected]
    return dict(signature.replace(parameters=visible).bind(*args, **kwargs).arguments)


def warn_of_stray_label(task: Task, given: Value) -> None:
    """`given` is what a function passes on. A model that gets it would answer without the file."""
    if given.stray_label:
        text = (
            f"{task.name} passed on a file's label as text, which does not send a model the file. "
            "Put the File beside the text, in a list or a dict. For only its name, use file.name."
        )
        task.journal.note(warning(text))
