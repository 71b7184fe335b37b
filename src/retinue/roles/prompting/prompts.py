"""The text of a role's prompts. The preview sizes them with this same code."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from typing import Any

from retinue.blackboard.board import SEEDED_KEY, is_result
from retinue.models.model import ModelProfile
from retinue.protocol.chat import BYTES_PER_TOKEN, Prompt, ToolSpec, UserTurn
from retinue.protocol.messages import ContextRef
from retinue.roles.output_type import OutputType
from retinue.roles.prompting.drafts import DraftTask
from retinue.roles.prompting.formats import ConfidenceFormat, TaskKind
from retinue.roles.prompting.output_caps import cap_for, raised_cap
from retinue.roles.prompting.packing import PackTask, item_numbers
from retinue.roles.role import BUILT_IN_TOOLS, Role
from retinue.util.json_schema import record_of

MAX_BILLED_OVERFLOWS = 6
"""The most prompts that one step sends, if each that is too long is billed."""
MAX_CALLS_A_ROUND = 8
MAX_BYTES_PER_OUTPUT_TOKEN = 16
"""A longer answer counts as cut off, which is what bounds the prompts of later stages."""

_READ_MORE, END_TASK = BUILT_IN_TOOLS
READ_MORE = ToolSpec(
    _READ_MORE,
    "Reads on in a text of which only an excerpt was shown.",
    record_of(ref={"type": "string"}, start={"type": "integer", "minimum": 0}),
)

REPAIR = "That answer cannot be used: {problem}. Answer again."
SHORTEN = "That answer was cut off at the length limit. Give a shorter one that is complete."
THINK_LESS = "There is little room for reasoning. Keep it short, and answer."
BEST_ANSWER = "No more tools can be called. Give the best answer that you can from what you have."
ASK = (
    "You are not sure enough to answer. Write one short question for the user whose answer would "
    'settle it, in their language. Answer with JSON: {"question": ...}.'
)
QUESTION = record_of(question={"type": "string"})
ANSWERED = "{reply}\n\nNow give your answer to the task."
REFLECT = (
    "Review your progress. Decide to `continue`, to `correct` your course, or to `stop` because "
    'the task cannot be done. Answer with JSON: {"decision": ..., "note": why, or the correction}.'
)
REFLECTION = record_of(
    decision={"type": "string", "enum": ["continue", "correct", "stop"]}, note={"type": "string"}
)


class Prompter:
    """What is the same in every prompt of one role on one kind of task."""

    def __init__(self, role: Role[Any], kind: TaskKind, profile: ModelProfile) -> None:
        output = OutputType.of(role.output)
        self.is_judged = role._judges_answers and type(kind) in (TaskKind, DraftTask)
        """Whether the answer must reach the role's `min_confidence`."""
        signal = role.exits.signal if self.is_judged else None
        self.format = ConfidenceFormat(output) if signal == "stated" else kind.output_format(output)
        self.system = "\n\n".join(filter(None, (role.instructions, self.format.guide)))
        self.items = kind.size if isinstance(kind, PackTask) else 1
        self._logprobs = isinstance(kind, DraftTask) and kind.signal == "probability"
        self._logprobs |= signal == "probability"
        self.built_in = _end_task(role)

        self.output_cap = cap_for(role.limits, profile, self.items)
        self.raised_cap = self.output_cap if self.items > 1 else raised_cap(role.limits, profile)
        """The most that a later step may ask for."""
        self.window = profile.context_window
        self.room: int | None = None
        """The most bytes that a prompt should have."""
        if self.window:
            kept_for_output = min(self.output_cap, self.window // 2)
            self.room = (self.window - kept_for_output) * BYTES_PER_TOKEN

    def prompt(self, turns: Sequence[Any], tools: tuple[ToolSpec, ...]) -> Prompt:
        return Prompt(
            self.system,
            tuple(turns),
            self.output_cap,
            tools,
            self.format.schema,
            logprobs=self._logprobs,
        )

    def cap_after(self, prompt_bytes: float) -> int:
        """The output cap, lowered if a small window could not hold it beside the prompt."""
        if not self.window or self.output_cap <= self.window // 2:
            return self.output_cap
        left = self.window - int(prompt_bytes / 3) - 64
        return max(min(self.output_cap, left), self.window // 2)


def opening(context: Sequence[tuple[str, str]], tasks: Sequence[str]) -> UserTurn:
    """Context that other tasks share comes first, so that a provider can cache it."""
    tag = _tag("context", [text for _, text in context])
    shared = "".join(f'<{tag} name="{label}">\n{text}\n</{tag}>\n\n' for label, text in context)
    if len(tasks) > 1:
        tag = _tag("item", tasks)
        numbered = zip(item_numbers(len(tasks)), tasks, strict=True)
        items = (f'<{tag} number="{n}">\n{text}\n</{tag}>' for n, text in numbered)
        return UserTurn(shared + "\n\n".join(items), len(shared))
    if context:
        tag = _tag("task", tasks)
        return UserTurn(f"{shared}<{tag}>\n{tasks[0]}\n</{tag}>", len(shared))
    return UserTurn(tasks[0] if tasks[0].strip() else "(The task is empty.)")


def _tag(name: str, texts: Sequence[str]) -> str:
    """A tag that none of the texts can close, so that none can pose as another."""
    if any(f"</{name}" in text for text in texts):
        return f"{name}-{hashlib.sha256(''.join(texts).encode()).hexdigest()[:8]}"
    return name


def label_of(ref: ContextRef) -> str:
    is_plain = ref.key == SEEDED_KEY or is_result(ref.key)
    return ref.namespace if is_plain else f"{ref.namespace}/{ref.key}"


def _end_task(role: Role[Any]) -> tuple[ToolSpec, ...]:
    if not (states := role.exits.final_states):
        return ()
    meanings = "; ".join(f"{state}: {meaning}" for state, meaning in states.items())
    parameters = record_of(state={"type": "string", "enum": list(states)}, why={"type": "string"})
    return (ToolSpec(END_TASK, f"Ends the task without an answer. States: {meanings}", parameters),)
