"""Which layers of memory a role sees."""

from __future__ import annotations

from dataclasses import dataclass

from retinue.memory.knowledge import Knowledge
from retinue.protocol.chat import BYTES_PER_TOKEN
from retinue.protocol.errors import ConfigError
from retinue.util.checks import require_amount, require_count, require_type


@dataclass(frozen=True, kw_only=True)
class Memory:
    """The layers that enter a role's prompts, and how much room they have."""

    conversation: bool = False
    """Earlier turns of the run's `conversation=`."""
    facts: bool = False
    """What code has confirmed about the run's `user=`."""
    relations: bool = False
    """What code has confirmed about the entities that the task names, for the run's `user=`."""
    knowledge: Knowledge | None = None
    """Searched with each task, and open to code as `ctx.knowledge`."""
    about_entities: bool = False
    """If the task names entities, only passages about them are recalled. It needs `relations`."""
    tokens: int = 2000
    """The allowance for all layers together, at four bytes a token."""
    timeout: float = 5
    """Seconds to wait for a layer before going on without it."""
    lifetime: float = 30 * 86400
    """Seconds that a conversation is kept after its last turn."""

    def __post_init__(self) -> None:
        require_type("Memory.conversation", self.conversation, bool)
        require_type("Memory.facts", self.facts, bool)
        require_type("Memory.knowledge", self.knowledge, Knowledge | None)
        require_type("Memory.relations", self.relations, bool)
        require_type("Memory.about_entities", self.about_entities, bool)
        if self.about_entities and not (self.relations and self.knowledge):
            raise ConfigError("Memory(about_entities=True) needs relations=True and knowledge=.")
        if not (self.conversation or self.facts or self.relations or self.knowledge):
            raise ConfigError(
                "Memory needs a layer: conversation=True, facts=True, relations=True or knowledge=."
            )
        require_count("Memory.tokens", self.tokens, least=400)
        require_amount("Memory.timeout", self.timeout, zero=False)
        require_amount("Memory.lifetime", self.lifetime, zero=False)

    @property
    def _bytes(self) -> int:
        return self.tokens * BYTES_PER_TOKEN
