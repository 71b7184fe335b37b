"""From a request's record back to what the model was sent."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from pydantic_core import from_json

from retinue.blackboard.board import Board
from retinue.journal.gateway_calls import GATEWAY_CALLS, GATEWAY_PARTS, part_keys, whole_request
from retinue.journal.topics import ANSWERS
from retinue.journal.transcript import forwarded
from retinue.journal.transcript.cut_ends import without_end, without_start
from retinue.journal.transcript.disclosure import MAY_HOLD_A_SECRET, WITHHELD, Disclosure
from retinue.journal.transcript.exchange import SentFile, Turn
from retinue.journal.transcript.stored import (
    PARTS,
    PROBLEMS,
    REQUESTS,
    Segment,
    Sent,
    Setup,
    StoredTurn,
)
from retinue.models import json_tools
from retinue.models.wires.tool_calls import sent_back
from retinue.protocol import chat
from retinue.protocol.errors import StoreError
from retinue.protocol.messages import ContextRef
from retinue.store.journal import parse

_CACHED = 1024
_READ_MORE = "read_more"
_UNFINISHED = {
    "length": "It was cut off at the output cap.",
    "context": "It was cut off at the end of the context window.",
    "refusal": "The model refused.",
}
_AS_JSON = "This model is given its tools as JSON. Its answer is shown as it was read from that."


class Rebuilder:
    def __init__(self, board: Board, disclosure: Disclosure) -> None:
        self._board = board
        self._journal = board.journal
        self._disclosure = disclosure
        self._bodies: OrderedDict[str, str] = OrderedDict()

    async def fields(self, key: str, step: str, sent: Sent) -> dict[str, Any]:
        """Those of an `Exchange` that its charge does not give."""
        setup = parse(Setup, await self._body(PARTS.id(sent.setup)))
        if setup.kind == "gateway":
            fields = await self._forwarded(sent)
        else:
            fields = await self._request(step, sent, setup)
        fields |= {name: getattr(setup, name) for name in ("kind", "is_fallback", "is_batched")}
        if problem := await self._journal.get(PROBLEMS, key):
            return fields | {"outcome": "failed", "reason": await self._text(problem.reason)}
        if setup.kind == "gateway":
            return fields
        if sent.said is not None:
            return fields | {"answer": Turn("assistant", sent.said)}
        return fields | await self._answer(_whole_key(step, sent.answer), setup)

    async def _answer(self, key: str, setup: Setup) -> dict[str, Any]:
        if (answer := await self._journal.get(ANSWERS, key)) is None:
            return {"outcome": "failed", "reason": "The run stopped before its answer was stored."}
        problem = await self._journal.get(PROBLEMS, key)
        reason = await self._text(problem.reason) if problem else ""
        reason = " ".join(filter(None, (_UNFINISHED.get(answer.finish), reason)))
        shown = _as_turn(self._masked(answer, setup), {})
        return {"answer": shown} | ({"outcome": "rejected", "reason": reason} if reason else {})

    async def _request(self, step: str, sent: Sent, setup: Setup) -> dict[str, Any]:
        files: dict[int, SentFile] = {}
        turns, pages = list[chat.Turn](), set[str]()
        for stored in await self._turns(sent):
            turn = await self._turn(step, stored, setup, files)
            if isinstance(turn, chat.Answer):
                pages = {call.id for call in turn.tool_calls if call.name == _READ_MORE}
            elif self._disclosure.redact and stored.call_id in pages and not stored.failed:
                # It goes on from a cut, and a file's text has no source to mask first.
                is_own = _is_own(stored.text[0])
                turn = replace(turn, text=without_start(turn.text)) if is_own else turn
            turns.append(turn)
        tools = [parse(chat.ToolSpec, await self._body(PARTS.id(each))) for each in setup.tools]
        schema = from_json(await self._body(PARTS.id(setup.schema))) if setup.schema else None
        system = await self._text(setup.instructions)
        prompt = chat.Prompt(system, tuple(turns), 0, tuple(tools), schema, setup.must_answer)
        is_translated = bool(tools) and not setup.native_tools
        if is_translated:
            prompt = json_tools.translate(prompt)
        return {
            "instructions": prompt.system,
            "tools": prompt.tools,
            "must_answer": prompt.must_answer and bool(prompt.tools),
            "schema": prompt.schema,
            "output_cap": sent.output_cap,
            "turns": tuple(_as_turn(_as_sent_back(each), files) for each in prompt.turns),
            "notes": (_AS_JSON,) if is_translated else (),
        }

    async def _turns(self, sent: Sent) -> list[StoredTurn]:
        chain = [sent]
        while chain[-1].kept:
            chain.append(REQUESTS.parse(await self._body(REQUESTS.id(chain[-1].base))))
        turns: list[StoredTurn] = []
        for each in reversed(chain):
            turns[each.kept :] = each.turns
        return turns

    async def _turn(
        self, step: str, turn: StoredTurn, setup: Setup, files: dict[int, SentFile]
    ) -> chat.Turn:
        """`files` is filled by the id of the empty `Media` that stands for each."""
        if turn.answer:
            body = await self._body(ANSWERS.id(_whole_key(step, turn.answer)))
            return self._masked(ANSWERS.parse(body), setup)
        text = "".join([await self._part_of_turn(each) for each in turn.text])
        if turn.role == "assistant":
            return self._masked(chat.Answer(text), setup)
        media = tuple(chat.Media("", "", "", "") for _ in turn.files)
        files |= {id(each): SentFile(*file) for each, file in zip(media, turn.files, strict=True)}
        if turn.role == "tool":
            return chat.ToolResult(turn.call_id, text, turn.failed, media)
        return chat.UserTurn(text, media=media)

    def _masked(self, answer: chat.Answer, setup: Setup) -> chat.Answer:
        if setup.has_secret and answer.text:
            return replace(answer, text=MAY_HOLD_A_SECRET)
        if self._disclosure.redact and answer.finish in ("length", "context"):
            return replace(answer, text=without_end(self._disclosure.text(answer.text)))
        return answer

    async def _part_of_turn(self, segment: Segment) -> str:
        """A text with no source may have been cut, and there is no whole to mask first."""
        text = await self._segment(segment)
        return self._disclosure.message(text) if _is_own(segment) else text

    async def _text(self, segments: Sequence[Segment]) -> str:
        return "".join([await self._segment(each) for each in segments])

    async def _segment(self, segment: Segment) -> str:
        if isinstance(segment, str):
            return segment
        source = segment[0]
        if not isinstance(source, str):
            namespace, key, version, path = source
            ref = ContextRef(namespace=namespace, key=key, version=version, path=path)
            whole = (await self._board.read(ref)).text
        elif source.startswith(PARTS.id("")) or self._disclosure.shows_definitions:
            whole = from_json(await self._body(source))
        else:  # memory, which holds passages of the team's knowledge
            return WITHHELD
        start, end = segment[1:] if len(segment) == 3 else (0, None)
        return self._disclosure.excerpt(whole, start, end)

    async def _forwarded(self, sent: Sent) -> dict[str, Any]:
        call = None if sent.forwarded else await self._journal.get(GATEWAY_CALLS, sent.answer)
        if (request := (call.path, call.request) if call else sent.forwarded) is None:
            return {"outcome": "failed", "reason": "The run stopped before its answer was stored."}
        path, body = request
        parts = [await self._body(GATEWAY_PARTS.id(each)) for each in part_keys(body)]
        fields = forwarded.request_fields(
            whole_request(body, dict(map(GATEWAY_PARTS.parse, parts)))
        )
        if call:
            cap = fields["output_cap"] or call.output_tokens
            answer, finish = forwarded.answer_in(path, call.response, cap, is_stream=call.is_stream)
            # Whether to use it was up to the client.
            notes = (_UNFINISHED[finish],) if finish in _UNFINISHED else ()
            fields |= {"answer": answer, "notes": notes}
        return fields

    async def _body(self, id: str) -> str:
        if id in self._bodies:
            self._bodies.move_to_end(id)
            return self._bodies[id]
        (body,) = await self._journal.store.get(self._journal.space, [id])
        if body is None:
            raise StoreError(f"The store has lost a part of run {self._journal.run_id}: {id}.")
        self._bodies[id] = body
        if len(self._bodies) > _CACHED:
            self._bodies.popitem(last=False)
        return body


def _whole_key(step: str, key: str) -> str:
    return step + key if key.startswith(":") else key


def _is_own(segment: Segment) -> bool:
    """Whether the request's record holds the text, and not a value of the run."""
    return isinstance(segment, str) or str(segment[0]).startswith(PARTS.id(""))


def _as_sent_back(turn: chat.Turn) -> chat.Turn:
    if not (isinstance(turn, chat.Answer) and turn.tool_calls):
        return turn
    calls = (replace(each, arguments=sent_back(each.arguments)) for each in turn.tool_calls)
    return replace(turn, tool_calls=tuple(calls))


def _as_turn(turn: chat.Turn, files: dict[int, SentFile]) -> Turn:
    if isinstance(turn, chat.Answer):
        return Turn("assistant", turn.text, turn.tool_calls)
    own = tuple(files[id(each)] for each in turn.media)
    if isinstance(turn, chat.ToolResult):
        return Turn("tool", turn.text, (), turn.call_id, turn.failed, own)
    return Turn("user", turn.text, files=own)
