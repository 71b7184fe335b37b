"""How sure a role is of an answer: by its model's own signal, calibrated if the role learns."""

from __future__ import annotations

from typing import Any

from retinue.journal import step_ids
from retinue.journal.topics import warning
from retinue.learning.calibration import MIN_LABELS, Calibration
from retinue.learning.evidence import Subject
from retinue.models.model import Model
from retinue.models.scripted import ScriptedModel
from retinue.protocol.chat import Answer
from retinue.protocol.errors import Stop
from retinue.protocol.status import Cause
from retinue.roles.execution.learned import note_choice
from retinue.roles.execution.task import Task
from retinue.roles.output_type import OutputType
from retinue.roles.prompting.drafts import Draft, stated_confidence
from retinue.roles.prompting.request_keys import model_key
from retinue.roles.role import Role
from retinue.util.hashing import digest

_UNCALIBRATED = (
    f"went by its model's own confidence, which is calibrated once {MIN_LABELS} of its answers "
    "have been scored."
)
_ONLY_COMPLAINTS = (
    "holds its answers back because every one that was scored drew a complaint. If people score "
    "only what annoys them, label good answers too, or run `retinue learning reset`."
)


async def confidence_in(
    task: Task, role: Role[Any], model: Model, id: str, answer: Answer
) -> float:
    """`model` gave the answer, which has this `id` in the journal."""
    signal, floor = role.exits.signal, role.exits.min_confidence or 0
    given = stated_confidence(answer.text) if signal == "stated" else answer.probability
    if given is None:
        raise Stop(
            Cause.ERROR,
            f"{task.name} goes by token probabilities, and {model.name} gave none for its answer. "
            'Use Exits(signal="stated").',
        )
    if not role.learn:
        return given
    # Another model, or another prompt, gives the same number another meaning.
    key = None if isinstance(model, ScriptedModel) else model_key(model)  # a script's is random
    version = digest(key, role.instructions, OutputType.of(role.output).schema, signal)[:6]
    subject = Subject("confidence", f"{task.name} on {model.name} ({version})")

    async def calibrate() -> float:
        calibration = await task.session.evidence.fitted(subject, Calibration.fit)
        confidence = calibration(given) if calibration else given
        if calibration is None and floor:
            task.journal.note(warning(f"{task.name} {_UNCALIBRATED}"))
        elif calibration and not calibration.has_praise and confidence < floor:
            task.journal.note(warning(f"{task.name} {_ONLY_COMPLAINTS}"))
        if not isinstance(task.kind, Draft):
            note_choice(task, id, subject, "answer", confidence >= floor, given)
        return confidence

    return await task.once(step_ids.within(id, "confidence"), float, calibrate)
