"""How an answer is asked for, and how it is checked."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, ClassVar

from pydantic_core import to_json

from retinue.models import near_json
from retinue.protocol.chat import JsonSchema
from retinue.protocol.status import Cause
from retinue.roles.output_type import InvalidAnswer, OutputType
from retinue.util.json_schema import record_of

_SHOW = "Answer with JSON that fits this schema:\n{schema}"


class Exit(InvalidAnswer):
    """An answer that ends the task. Only after a resume does the `problem` go back to the model."""

    def __init__(self, cause: Cause, reason: str, problem: str) -> None:
        super().__init__(problem)
        self.cause = cause
        self.reason = reason


@dataclass(frozen=True)
class ControlOutput:
    """An answer that steers a team, such as a plan, and is not the role's output."""

    data: Any


class OutputFormat:
    """Asks for the role's own output: as text, as an object, or inside one."""

    def __init__(
        self, output: OutputType, guide: str = "", schema: JsonSchema | None = None
    ) -> None:
        self.output = output
        if schema is None and not output.is_text:
            schema = output.schema if output.is_record else record_of(answer=output.schema)
        if schema and output.definitions and "$ref" in to_json(schema).decode():
            schema = schema | {"$defs": output.definitions}
        self.schema = schema
        # Some servers enforce a schema without showing it to the model.
        shown = _SHOW.format(schema=to_json(schema).decode()) if schema else ""
        self.guide = "\n\n".join(filter(None, (guide, shown)))

    def parse(self, text: str) -> Any:
        if self.schema is not None:
            return self.read(parse_json(text))
        if not text.strip():
            raise InvalidAnswer("the answer is empty")
        return text

    def read(self, data: Any) -> Any:
        if not self.output.is_record and isinstance(data, dict) and data.keys() == {"answer"}:
            data = data["answer"]
        return self.output.validate(data)

    def dropped(self, text: str) -> str:
        """What else a valid final answer asked for, which will not be done."""
        return ""


@dataclass(frozen=True)
class TaskKind:
    """What a topology asks of a role. This one, the default, asks for its output."""

    name: ClassVar[str] = "task"

    def output_format(self, output: OutputType) -> OutputFormat:
        return OutputFormat(output)

    @property
    def calls_tools(self) -> bool:
        """Whether the model may call the role's tools."""
        return True


class ConfidenceFormat(OutputFormat):
    """Asks for a confidence beside the output, unless the output has that field itself."""

    def __init__(self, output: OutputType) -> None:
        self._is_own_field = "confidence" in output.schema.get("properties", {})
        confidence = {"type": "number", "minimum": 0, "maximum": 1}
        schema = record_of(answer=output.schema, confidence=confidence)
        guide = "Give as `confidence` the chance, from 0 to 1, that your answer is right."
        super().__init__(output, guide, None if self._is_own_field else schema)

    def read(self, data: Any) -> Any:
        confidence = field(data, "confidence", (int, float))
        if not 0 <= confidence <= 1:
            raise InvalidAnswer("confidence: it must be from 0 to 1")
        return self.output.validate(data if self._is_own_field else data.get("answer"))


def parse_json(text: str) -> Any:
    try:
        return near_json.loads(text)
    except ValueError as error:
        raise InvalidAnswer(f"it is not valid JSON ({error})") from None


def parse_arguments(text: str) -> dict[str, Any]:
    try:
        return near_json.load_arguments(text)
    except near_json.NotArguments as error:
        raise InvalidAnswer(str(error)) from None
    except ValueError as error:
        raise InvalidAnswer(f"it is not valid JSON ({error})") from None


def field(data: Any, name: str, kind: type | tuple[type, ...], default: Any = ...) -> Any:
    """One field of an object that a model wrote."""
    value = data.get(name) if isinstance(data, dict) else None
    if value is None and default is not ...:
        return default
    if value is None or not isinstance(value, kind):
        raise InvalidAnswer(f"{name}: it is {'missing' if value is None else 'of the wrong type'}")
    return value


def named_in(written: Any, members: tuple[tuple[str, str], ...], *keys: str) -> str:
    """The members that unchecked messages or subtasks name, in brackets, or else nothing."""
    entries = written if isinstance(written, list) else [written]
    given = [each.get(key) for each in entries if isinstance(each, dict) for key in keys]
    names = ", ".join(name for name, _ in members if name in given)
    return names and f" (for {names})"


def roster(members: tuple[tuple[str, str], ...]) -> str:
    return "\n".join(f"- {name}: {about}" if about else f"- {name}" for name, about in members)
