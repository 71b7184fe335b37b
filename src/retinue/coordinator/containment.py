"""Keeps `sys.exit()` in a task that a role spawns from stopping the loop that all runs share."""

from __future__ import annotations

import asyncio
from typing import Any

from retinue.roles.work import inside_a_role


def contain_exits() -> None:
    asyncio.get_running_loop().set_task_factory(_make_task)


def _make_task(loop: asyncio.AbstractEventLoop, work: Any, **options: Any) -> asyncio.Task[Any]:
    if not inside_a_role.get():
        return asyncio.Task(work, loop=loop, **options)
    task = asyncio.Task(_contained(work), loop=loop, **options)
    task.add_done_callback(lambda _: work.close())  # it may have been cancelled before it began
    return task


async def _contained(work: Any) -> Any:
    try:
        return await work
    except (SystemExit, KeyboardInterrupt) as error:
        raise RuntimeError(f"a task raised {error!r}") from None
