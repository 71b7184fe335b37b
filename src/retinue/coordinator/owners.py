"""Where a Chroma client lives: in this process, or in one Ray actor that every role shares."""

from __future__ import annotations

import asyncio
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from retinue.memory.chroma import Chroma
from retinue.protocol.errors import RetinueError, StoreError
from retinue.tools.threads import Threads

if TYPE_CHECKING:
    from retinue.coordinator.actor import Surroundings

THREADS = 8


class LocalOwner:
    def __init__(self, location: str, surroundings: Surroundings | None = None) -> None:
        if surroundings:
            surroundings.adopt()
        self._chroma = Chroma(location)
        self._threads = Threads(THREADS)

    async def call(self, method: str, *arguments: Any) -> Any:
        return await self._threads.run(getattr(self._chroma, method), *arguments)

    async def answer(self, method: str, *arguments: Any) -> tuple[Any, RetinueError | None]:
        """Ray would wrap an error that was raised in a traceback."""
        try:
            return await self.call(method, *arguments), None
        except RetinueError as error:
            return None, error

    async def aclose(self) -> None:
        self._chroma.close()


class ActorOwner:
    """It stays on the driver's node, where a folder means what it meant to the user."""

    def __init__(self, location: str) -> None:
        import ray
        from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

        from retinue.coordinator.actor import Surroundings

        here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
        remote: Any = ray.remote(LocalOwner)
        # Every call can be repeated, and a new process opens the folder again when first asked.
        self._actor = remote.options(
            num_cpus=0, max_restarts=-1, max_task_retries=1, scheduling_strategy=here
        ).remote(location, Surroundings.here())

    async def call(self, method: str, *arguments: Any) -> Any:
        import ray

        call = self._actor.answer.remote(method, *arguments)
        try:
            result, error = await call
        except asyncio.CancelledError:
            ray.cancel(call)
            raise
        except ray.exceptions.RayError:
            raise StoreError("The actor that owns the knowledge base has died.") from None
        if error:
            raise error
        return result

    async def aclose(self) -> None:
        import ray

        if ray.is_initialized():  # or else these calls would start it again
            with suppress(TimeoutError, ray.exceptions.RayError):
                async with asyncio.timeout(8):
                    await self._actor.aclose.remote()
            ray.kill(self._actor)
