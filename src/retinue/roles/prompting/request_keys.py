"""Digests that are equal only if all that could change an answer is."""

from __future__ import annotations

import hashlib
import inspect
import json
import os
from collections.abc import Iterator, Sequence
from functools import lru_cache
from types import CodeType, FunctionType
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from pydantic import TypeAdapter
from pydantic_core import to_json

from retinue.blackboard.values import Value
from retinue.models.caller import ModelTarget
from retinue.models.model import Model
from retinue.protocol.chat import Prompt
from retinue.roles.prompting.context_window import ContextWindow, NoRoom
from retinue.roles.prompting.formats import TaskKind
from retinue.roles.prompting.prompts import READ_MORE, Prompter
from retinue.roles.quality import Quality
from retinue.roles.role import Role
from retinue.util.hashing import code_digest, digest
from retinue.util.memo import by_identity
from retinue.util.urls import public_url


class AnswerRequest(NamedTuple):
    """Asks the driver whether an earlier run had this request answered."""

    key: str


def model_key(model: Model) -> str:
    """With what `identity` leaves out: a query, and an endpoint that the environment names."""
    variable = None if model.base_url else model.provider.url_env
    address = model.base_url or (os.environ.get(variable, "") if variable else "")
    return _key_at(_definition_key(model), address)


@lru_cache(maxsize=256)
def _key_at(definition: str, address: str) -> str:
    return digest(definition, address and [public_url(address), urlsplit(address).query])


@by_identity
def _definition_key(model: Model) -> str:
    return digest(
        model.identity, json.dumps(model.settings, sort_keys=True, default=str), model.native_tools
    )


def request_key(target: ModelTarget, prompt: Prompt) -> str:
    content = to_json([model_key(target.model), target.capped(prompt)])
    return hashlib.sha256(content).hexdigest()[:32]


def item_keys(
    role: Role[Any],
    target: ModelTarget,
    context: Sequence[tuple[str, Value]],
    items: Sequence[Value],
) -> list[str | None]:
    """Of the first request that each item would make alone.

    None for one that would be cut, or whose files are only in the store.
    """
    prompter = Prompter(role, TaskKind(), target.profile)

    def key(item: Value) -> str | None:
        window = ContextWindow(prompter, target.model, (), context, [item], 0)
        if not all(each.is_loaded for each in window.files):
            return None
        try:
            prompt = window.prompt()
        except NoRoom:
            return None
        is_cut = READ_MORE in prompt.tools or window.history.is_cut
        return None if is_cut else request_key(target, prompt)

    return list(map(key, items))


def output_key(role: Role[Any]) -> str:
    """What makes an output of an answer, and is not in the prompt: validators and exits."""
    exits = role.exits
    judged_by = f" {exits.signal} {role.learn}" if role.learn or exits.signal != "stated" else ""
    return f"{_type_key(role.output)} {exits.min_confidence}{judged_by * role._judges_answers}"


@by_identity
def _type_key(annotation: Any) -> str:
    return digest(list(_code_in(TypeAdapter(annotation).core_schema)))[:16]


def _code_in(schema: Any) -> Iterator[str]:
    if isinstance(schema, dict):
        schema = [
            part for name, part in schema.items() if name not in ("metadata", "ref", "schema_ref")
        ]
    if isinstance(schema, list | tuple):
        for part in schema:
            yield from _code_in(part)
    elif isinstance(code := getattr(schema, "__code__", None), CodeType):
        yield code_digest(code)
    elif isinstance(schema, type):
        yield schema.__qualname__
    elif isinstance(schema, str | int | float):
        yield repr(schema)


def comparison_key(quality: Quality) -> str | None:
    """Of the code of `same` and the values that it uses. None for any other callable."""
    if (same := quality.same) is None:
        return "equal"
    if not isinstance(same, FunctionType):
        return None
    # Whatever has an address in its repr matches nothing in another process, which is safe.
    used = inspect.getclosurevars(same)
    values = same.__defaults__, same.__kwdefaults__, used.nonlocals, sorted(used.globals.items())
    return digest(code_digest(same.__code__), repr(values))[:16]


def routed(key: str) -> str:
    """An answer from a pack or a cheaper model is filed apart from the role's own."""
    return f"{key}r"
