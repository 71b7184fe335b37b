"""Tasks whose answers are only drafts: a fan-out compares them, and may then keep some."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass
from typing import Literal

from retinue.roles.output_type import InvalidAnswer, OutputType
from retinue.roles.prompting.formats import (
    ConfidenceFormat,
    OutputFormat,
    TaskKind,
    field,
    parse_json,
)
from retinue.roles.prompting.packing import PackTask

Signal = Literal["none", "probability", "stated"]
"""How a model is asked to show that it is sure."""


@dataclass(frozen=True, kw_only=True)
class Draft(TaskKind):
    model: int = 0
    """0 is the role's own. The cheaper ones follow."""


@dataclass(frozen=True, kw_only=True)
class DraftTask(Draft):
    signal: Signal = "none"

    def output_format(self, output: OutputType) -> OutputFormat:
        return ConfidenceFormat(output) if self.signal == "stated" else OutputFormat(output)


@dataclass(frozen=True)
class DraftPack(Draft, PackTask):
    pass


SECOND_ANSWER = DraftTask()
"""The role as written, asked again."""


def draft_of(model: int, pack: int, signal: Signal = "none") -> Draft:
    return DraftPack(pack, model=model) if pack > 1 else DraftTask(model=model, signal=signal)


def model_of(kind: TaskKind) -> int:
    return kind.model if isinstance(kind, Draft) else 0


def stated_confidence(text: str) -> float | None:
    with suppress(InvalidAnswer):
        if 0 <= (stated := field(parse_json(text), "confidence", (int, float))) <= 1:
            return float(stated)
    return None
