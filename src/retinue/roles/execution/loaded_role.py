"""A role as it lives in one worker, between tasks and between runs."""

from __future__ import annotations

import asyncio
from collections.abc import Sequence
from contextlib import AsyncExitStack
from functools import cached_property, lru_cache
from typing import Any

from retinue.models.caller import Models, ModelTarget
from retinue.protocol.errors import ConfigError, describe
from retinue.roles.execution.deps import opened
from retinue.roles.execution.screener import Screener
from retinue.roles.prompting.drafts import model_of
from retinue.roles.prompting.formats import TaskKind
from retinue.roles.prompting.prompts import Prompter
from retinue.roles.role import BaseRole, Role, declared_classes
from retinue.tools.toolbox import Toolbox
from retinue.util.concurrency.loops import loop_in_a_thread
from retinue.util.concurrency.tasks import callers_loop
from retinue.util.concurrency.threads import Threads
from retinue.util.secrets import without_secrets

THREADS_PER_ROLE = 64


class LoadedRole:
    def __init__(
        self,
        role: BaseRole[Any],
        targets: Sequence[ModelTarget],
        models: Models,
        cheaper: Sequence[Sequence[ModelTarget]] = (),
    ) -> None:
        self.role = role
        self._targets = (targets, *cheaper)
        self.models = models
        self.toolbox = Toolbox(role.tools)
        self.threads = Threads(THREADS_PER_ROLE)
        self.classes = declared_classes([role])
        self.deps: Any = None
        self.is_on_callers_loop = callers_loop.get() is not None
        self.own_loop: asyncio.AbstractEventLoop | None = None
        """Where its code runs if it has gateways, which a sync client would otherwise block."""
        self.prompter = lru_cache(maxsize=64)(self._prompter)
        self._resources = AsyncExitStack()

    async def open(self) -> None:
        async with AsyncExitStack() as resources:
            if self.role.gateway_models and not self.is_on_callers_loop:
                self.own_loop = await resources.enter_async_context(loop_in_a_thread())
                callers_loop.set(self.own_loop)
            if self.role.deps:
                try:
                    self.deps = await resources.enter_async_context(opened(self.role.deps))
                except (Exception, SystemExit) as error:
                    cause = without_secrets(describe(error))
                    raise ConfigError(
                        f"The deps of {self.role.name} could not be opened: {cause}"
                    ) from None
            await self.toolbox.open()
            resources.push_async_callback(self.toolbox.aclose)
            self._resources = resources.pop_all()

    async def aclose(self) -> None:
        await self._resources.aclose()

    @cached_property
    def screener(self) -> Screener:
        return Screener(self.role.screen)

    def targets_for(self, kind: TaskKind) -> Sequence[ModelTarget]:
        return self._targets[model_of(kind)]

    def _prompter(self, kind: TaskKind) -> Prompter:
        assert isinstance(self.role, Role)
        return Prompter(self.role, kind, self.targets_for(kind)[0].profile)
