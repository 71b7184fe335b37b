"""What a transcript's reader may not see. The store keeps the original."""

from __future__ import annotations

import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property

from pydantic_core import from_json, to_json

from retinue.journal.transcript.cut_ends import without_cut_ends, without_cut_reasons
from retinue.journal.transcript.exchange import Exchange, Turn
from retinue.protocol.chat import ToolSpec
from retinue.util.pii import redacted
from retinue.util.secrets import SECRET_NAME, likely_secrets, scrub

MAY_HOLD_A_SECRET = "[not shown, since it may hold a secret]"
WITHHELD = "[not shown to this client]"
_NO_DEFINITIONS = (
    "Instructions, descriptions of tools and what memory recalled are shown only to a client "
    'with access="server".'
)


@dataclass(frozen=True)
class Disclosure:
    redact: Callable[[str], str] | None = None
    shows_definitions: bool = True
    """Whether it shows what the team's author wrote, and not only what the run's caller gave."""

    @cached_property
    def _keys(self) -> set[str]:
        return likely_secrets(v for name, v in os.environ.items() if SECRET_NAME.search(name))

    def text(self, text: str) -> str:
        if found := [key for key in self._keys if key in text]:
            text = scrub(text, found)
        if self.redact is None:
            return text
        if text.lstrip().startswith(("{", "[")):  # an escape could hide a detail from the hook
            with suppress(ValueError):
                data = from_json(text)
                if (masked := without_cut_reasons(redacted(data, self.redact))) != data:
                    return to_json(masked).decode()
        return self.redact(text)

    def message(self, text: str) -> str:
        """For one that Retinue wrote, and may have cut short before it was stored."""
        return without_cut_ends(self.text(text)) if self.redact else self.text(text)

    def excerpt(self, whole: str, start: int, end: int | None) -> str:
        """Masked before it is cut, since half a card number could no longer be recognised."""
        if (masked := self.text(whole)) == whole:
            return whole[start:end]

        def moved(position: int) -> int:
            head = self.text(whole[:position])
            pairs = enumerate(zip(head, masked, strict=False))
            return next((n for n, (one, other) in pairs if one != other), len(head))

        return masked[moved(start) : None if end in (None, len(whole)) else moved(end or 0)]

    def applied(self, exchange: Exchange) -> Exchange:
        if not self.shows_definitions and exchange.instructions is not None:
            exchange = replace(
                exchange,
                instructions=None,
                tools=tuple(ToolSpec(each.name, "", {}) for each in exchange.tools),
                schema=None,
                turns=tuple(
                    Turn("system", WITHHELD) if each.role == "system" else each
                    for each in exchange.turns
                ),
                notes=(*exchange.notes, _NO_DEFINITIONS),
            )
        if not (self.redact or self._keys):
            return exchange
        text = self.text
        return replace(
            exchange,
            items=tuple(self._key(each) for each in exchange.items),
            reason=self.message(exchange.reason),
            task_failure=self.message(exchange.task_failure),
            instructions=exchange.instructions and text(exchange.instructions),
            tools=tuple(
                ToolSpec(each.name, text(each.description), redacted(each.parameters, text))
                for each in exchange.tools
            ),
            schema=redacted(exchange.schema, text),
            turns=tuple(map(self._turn, exchange.turns)),
            answer=exchange.answer and self._turn(exchange.answer),
        )

    def _key(self, key: object) -> object:
        return key if (masked := self.text(str(key))) == str(key) else masked

    def _turn(self, turn: Turn) -> Turn:
        text = self.text
        return replace(
            turn,
            text=self.message(turn.text) if turn.failed else text(turn.text),
            tool_calls=tuple(
                replace(
                    each, id=text(each.id), name=text(each.name), arguments=text(each.arguments)
                )
                for each in turn.tool_calls
            ),
            call_id=text(turn.call_id),
            files=tuple(each._replace(name=text(each.name)) for each in turn.files),
        )
