"""The ids under which a run's work is journaled. They are stored, so never change their form.

A step's id is its path in the team: `0.1.17` is item 17 of the second stage. What happens within
a step follows a colon: `0.1.17:m2` is its model's second answer.
"""

from __future__ import annotations

import hashlib
import re
from collections import Counter
from collections.abc import Mapping
from itertools import accumulate
from typing import Any

from retinue.util.text import natural_order

ROOT = "0"
MAX_LENGTH = 64
ANSWER, EXIT, HANDLED = "m", "exit", "handled"

_CALL_LABEL = "[0-9a-f]{12}-[0-9]+"


def child(step: str, label: object) -> str:
    return shortened(f"{step}.{label}")


def shortened(step: str) -> str:
    """Keeps messages small, however deep a step lies."""
    return step if len(step) <= MAX_LENGTH else _digest(step.encode(), 24)


def ancestors(id: str) -> list[str]:
    """Nearest first."""
    return [id[: separator.start()] for separator in re.finditer("[.:/]", id)][::-1]


def review_label(number: int) -> str:
    return f"review{number}"


def is_review(step: str) -> bool:
    return split_review(step) is not None


def split_review(step: str) -> tuple[str, int] | None:
    """The planner's step, and the round that is reviewed."""
    found = re.fullmatch(r"(.*)\.review([0-9]+)", step)
    return (found[1], int(found[2])) if found else None


def round_within(planner: str, id: str) -> int:
    """The round of a planner's step in which an id lies, or else 0."""
    found = re.match(rf"{re.escape(planner)}\.([0-9]+)\.", id)
    return int(found[1]) if found else 0


class CallLabels:
    """Labels calls by their content, so that ids do not depend on how they interleave."""

    def __init__(self) -> None:
        self._uses: Counter[str] = Counter()

    def next(self, target: str, content: bytes) -> str:
        digest = _digest(target.encode() + b"\0" + content, 12)
        self._uses[digest] += 1
        return f"{digest}-{self._uses[digest]}"

    def peek(self, target: str, content: bytes) -> str:
        """The label that `next` would give."""
        digest = _digest(target.encode() + b"\0" + content, 12)
        return f"{digest}-{self._uses[digest] + 1}"


def is_call(step: str) -> bool:
    """Whether its last label came from `CallLabels`."""
    return bool(re.search(rf"\.{_CALL_LABEL}\Z", step))


def without_digests(id: str) -> str:
    return re.sub(rf"{_CALL_LABEL}|\A[0-9a-f]{{24}}", "", id)


def sort_key(id: str, calls: Mapping[str, int]) -> list[Any]:
    """A call's label says nothing of its order, so `calls` gives each call's position."""
    labels = id.split(".")
    steps = accumulate(labels, "{}.{}".format)
    return natural_order(".".join(map(str, map(calls.get, steps, labels))))


def redo(step: str, retry: int) -> str:
    """A task that a retry does again, because its input has changed."""
    return child(step, f"retry{retry}")


def afresh(label: str, retry: int) -> str:
    return f"{label}+{retry}" if retry else label


def is_draft(id: str) -> bool:
    """Whether it lies in a step in which a fan-out's check asked a candidate."""
    return re.search(r"\.draft[0-9]+s?(x[0-9]+)?(:|\Z)", id) is not None


def is_shortened(id: str) -> bool:
    """If so, it no longer says where it lies."""
    return re.match(r"[0-9a-f]{24}", id) is not None


def may_lie_within(id: str, step: str) -> bool:
    return is_shortened(id) or id.startswith((f"{step}.", f"{step}:"))


def callers_of(step: str) -> list[str]:
    """The function roles and user's topologies whose calls a step lies in, outermost first."""
    parts = step.split(".")
    calls = [n for n in range(1, len(parts)) if is_call(".".join(parts[: n + 1]))]
    return [".".join(parts[:n]) for n in calls]


def nearest_caller_of(step: str) -> str | None:
    """As `caller_of`, but the innermost, where one function runs another."""
    found = re.match(rf"(.*)\.{_CALL_LABEL}(\.|\Z)", step)
    return found[1] if found else None


def reused(step: str) -> str:
    """Marks the results that a fan-out took from earlier runs."""
    return f"{step}:reused"


def is_reused(id: str) -> bool:
    return id.endswith(":reused")


def within(step: str, label: str) -> str:
    """A checkpoint or a by-product of a step."""
    return f"{step}:{label}"


def split_label(id: str) -> tuple[str, str, int] | None:
    """Undoes `within`: the step, the label's word, and its number or else 0."""
    found = re.fullmatch("(.*):([a-z]+)([0-9]*)(:[a-z_]+)?", id)
    return (found[1], found[2], int(found[3] or 0)) if found else None


def answer(step: str, turn: int) -> str:
    return f"{step}:{ANSWER}{turn}"


def best_answer(step: str, turn: int) -> str:
    return f"{step}:best{turn}"


def miscounted(answer: str) -> str:
    """Marks a pack's answer that was set aside because it ignored the items' numbers."""
    return f"{answer}:miscounted"


def exit_taken(step: str, turn: int, cause: str) -> str:
    return f"{step}:{EXIT}{turn}:{cause}"


def tool_call(step: str, turn: int, position: int) -> str:
    return f"{step}:t{turn}.{position}"


def call_event(step: str, number: int) -> str:
    return f"{step}:call{number}"


def tool_round(call: str, number: int) -> str:
    """One try at a call. A person or a resume may ask for another."""
    return f"{call}/{number}"


def split_round(id: str) -> tuple[str, int] | None:
    found = re.fullmatch("(.+)/([0-9]+)", id)
    return (found[1], int(found[2])) if found else None


def call_of(tool_round: str) -> str:
    return tool_round.rpartition("/")[0]


def handled(id: str) -> str:
    """Marks a failure that the role went on from, which a replay must therefore repeat."""
    return f"{id}:{HANDLED}"


def revisable(step: str, epoch: int) -> str:
    """Marks a tool step's failure that a new plan may work around."""
    return f"{step}:revisable{epoch}"


def handover(step: str, epoch: int) -> str:
    return f"{step}:handover{epoch}"


def is_handover(id: str, epoch: int) -> bool:
    return id.endswith(handover("", epoch))


def result(step: str) -> str:
    return f"{step}/result"


def failure(step: str, epoch: int) -> str:
    """A task has one result, but can fail once under each owner of the run."""
    return f"{step}/failure{epoch}"


def undo(effect_id: str) -> str:
    return f"undo.{_digest(effect_id.encode(), 16)}"


def is_undo(id: str) -> bool:
    return id.startswith("undo.")


def screened(content: str, attempt: int) -> str:
    """A screen's verdict on a text, which no one step owns. A retry may ask for another."""
    return f"screened-{content}-{attempt}"


def pending(id: str) -> str:
    """A request to a person, short enough to type."""
    return _digest(id.encode(), 10)


def _digest(content: bytes, length: int) -> str:
    return hashlib.sha256(content).hexdigest()[:length]
