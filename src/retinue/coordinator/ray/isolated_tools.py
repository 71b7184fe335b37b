"""Tools in Ray actors of their own, where a crash or a stuck call harms nothing else."""

from __future__ import annotations

import asyncio
import pickle
from typing import Any, NoReturn
from weakref import WeakKeyDictionary

from retinue.coordinator.ray.environment import DriverEnvironment
from retinue.coordinator.ray.pickling import Pickled, PickleFailure, serialize
from retinue.protocol.errors import ToolError
from retinue.roles.execution.functions.own_threads import mark_worker_process
from retinue.roles.execution.task import Task
from retinue.tools.attempts import run_elsewhere
from retinue.tools.tool import Tool
from retinue.util.concurrency.tasks import inside_a_role

ACTORS_PER_TOOL = 4


class IsolatedTools:
    """Each actor takes one call at a time, so killing it costs no other call."""

    def __init__(self) -> None:
        self.driver_env: DriverEnvironment | None = None
        # Weak, so that a tool's actors end when its role leaves the worker.
        self._pools: WeakKeyDictionary[Tool, tuple[asyncio.Semaphore, list[Any]]]
        self._pools = WeakKeyDictionary()

    async def run(self, task: Task, tool: Tool, arguments: dict[str, Any], key: str) -> Any:
        return await run_elsewhere(self._run(task, tool, arguments, key))

    async def _run(self, task: Task, tool: Tool, arguments: dict[str, Any], key: str) -> Any:
        import ray

        config = task.config
        context = _IsolatedContext(config.run_id, config.caller, config.scope.user, key)
        places, idle = self._pools.setdefault(tool, (asyncio.Semaphore(ACTORS_PER_TOOL), []))
        async with places:
            actor = idle.pop() if idle else await self._start(tool)
            try:
                async with asyncio.timeout(tool.timeout):
                    result, error = await actor.call.remote(arguments, context)
            except BaseException as lost:
                ray.kill(actor)
                if isinstance(lost, TimeoutError):
                    message = f"no answer within {tool.timeout:g} s, so it was killed"
                    raise ToolError(message, code="timeout") from None
                if isinstance(lost, ray.exceptions.RayError):
                    raise ToolError("its process crashed", code="crash") from None
                raise
            idle.append(actor)
        if error:
            raise error
        return pickle.loads(result.data)

    async def _start(self, tool: Tool) -> Any:
        import ray

        remote: Any = ray.remote(_ToolActor)
        actor = remote.options(num_cpus=0).remote()
        try:
            await actor.load.remote(self.driver_env, serialize(tool, same_machine=True))
        except ray.exceptions.RayError:
            raise ToolError(
                "its process did not start", code="unreachable", retryable=True
            ) from None
        return actor


class _ToolActor:
    async def load(self, driver_env: DriverEnvironment | None, tool: Pickled) -> None:
        if driver_env:
            driver_env.adopt()
        mark_worker_process()
        self._tool: Tool = tool.open()

    async def call(
        self, arguments: dict[str, Any], context: object
    ) -> tuple[Pickled | None, ToolError | None]:
        tool = self._tool
        inside_a_role.set(True)
        try:
            result = serialize(
                await tool._run(tool.validate(arguments), context), same_machine=True
            )
        except (Exception, SystemExit, KeyboardInterrupt) as error:
            return None, tool.failure(error)
        if isinstance(result, PickleFailure):
            return None, ToolError(f"its result cannot leave its process: {result.reason}")
        return result, None


class _IsolatedContext:
    """As much of a `Context` as can leave the role's process."""

    def __init__(self, run_id: str, caller: Any, user: str | None, idempotency_key: str) -> None:
        self.run_id = run_id
        self.caller = caller
        self.user = user
        self.idempotency_key = idempotency_key

    def _missing(self) -> NoReturn:
        raise ToolError("an isolated tool has only ctx.caller, .user, .run_id and .idempotency_key")

    board = deps = attached = facts = relations = knowledge = ask = run = call = property(_missing)
