"""The model loop: ask, use tools, check the answer, and stop at the first exit."""

from __future__ import annotations

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from retinue.blackboard.board import working_ref
from retinue.blackboard.values import Value
from retinue.journal import step_ids
from retinue.journal.records import Cut, PaidRequest, Pending
from retinue.journal.topics import ANSWERS, CUTS, MARKS, OBSERVATIONS, warning
from retinue.journal.transcript.disclosure import MAY_HOLD_A_SECRET
from retinue.models.caller import Called
from retinue.models.model import Model
from retinue.models.scripted import ScriptedModel
from retinue.protocol import chat
from retinue.protocol.chat import Answer, Prompt, Usage, UserTurn
from retinue.protocol.errors import ModelError, Stop, clip
from retinue.protocol.status import Cause
from retinue.roles.execution.batch_calls import caller_for
from retinue.roles.execution.confidence import confidence_in
from retinue.roles.execution.context import context_maker
from retinue.roles.execution.screening import screen_answer
from retinue.roles.execution.task import Task
from retinue.roles.execution.tool_calls import JournaledToolCall, all_settled
from retinue.roles.execution.tool_progress import ToolProgress
from retinue.roles.output_type import InvalidAnswer
from retinue.roles.prompting import output_caps, prompts
from retinue.roles.prompting.context_window import ContextWindow, NoRoom
from retinue.roles.prompting.drafts import SECOND_ANSWER, Draft
from retinue.roles.prompting.formats import (
    ControlOutput,
    Exit,
    TaskKind,
    field,
    parse_arguments,
    parse_json,
)
from retinue.roles.prompting.history import HISTORY, HISTORY_REF
from retinue.roles.prompting.packing import PackFormat
from retinue.roles.prompting.request_keys import AnswerRequest, request_key
from retinue.roles.prompting.shown_files import CannotShow, omissions
from retinue.roles.role import Role
from retinue.store.base import Record
from retinue.tools.encoded_arguments import decoded
from retinue.tools.observation import Observation

MAX_OVERFLOWS = 24
"""Each about halves the prompt or the cap, so this takes the largest value to any window."""
BEST_ANSWER_TOKENS = 512
"""The output cap of a best answer that must fit in what is left of the budget."""

_ABOUT_IMAGES = re.compile(r"image|multi-?modal|vision|content.*string", re.IGNORECASE)
_NO_ANSWER: Any = object()
_HISTORY_CUT = "did not see the oldest turns of the history, which did not fit its context window."
_REPLY_CUT = "saw only the start of a person's answer. Raise Limits(tool_result_bytes=)."
_MISCOUNTED = (
    "ignored the numbers of the items that shared a prompt, so those answers were paid for and "
    'not used. To give each item its own prompt from the start, set width="full".'
)


class ModelLoop:
    def __init__(
        self,
        task: Task,
        role: Role[Any],
        tools: tuple[chat.ToolSpec, ...],
        context: Sequence[tuple[str, Value]],
        items: Sequence[Value],
        kind: TaskKind,
    ) -> None:
        loaded = task.loaded
        prompter = loaded.prompter(kind)
        self._task = task
        self._kind = kind
        self._size = prompter.items
        self._most_calls = prompts.MAX_CALLS_A_ROUND * prompter.items
        self._role = role
        self._format = prompter.format
        self._model = task.targets[0].model
        self._caller = caller_for(task)
        self._window = ContextWindow(
            prompter, self._model, tools, context, items, role.limits.tool_result_bytes
        )
        self._cap, self._raised_cap = prompter.output_cap, prompter.raised_cap
        self._is_raised = False
        self._sent = self._model, self._cap
        """The model that gave the last answer, and the cap that it was asked with."""
        self._number = 0
        self._is_judged = prompter.is_judged
        self._may_ask = role.exits.ask and not isinstance(kind, Draft)
        self._is_miscounted = False
        self._grant_allowances()
        self._log = log = task.requests
        log.kind = "draft" if isinstance(kind, Draft) else "pack" if len(items) > 1 else "task"
        log.instructions, log.has_secret = role.instructions, self._format.output.has_secret
        log.own_model, log.shown = self._model, self._window.shown
        log.history = next(((HISTORY_REF, v.data) for name, v in context if name == HISTORY), None)

    async def run(self) -> Any:
        try:
            while (result := await self._step()) is _NO_ANSWER:
                pass
        except CannotShow as problem:
            raise Stop(Cause.ERROR, f"{self._task.name} {problem}") from None
        except Stop as stop:
            if stop.cause is Cause.BUDGET and self._window.has_results:
                await self._ask_for_best_answer(cheaply=True)
            raise
        return result

    def _grant_allowances(self) -> None:
        self._steps_left = self._role.limits.steps
        self._repairs_left = self._role.limits.repairs
        self._was_cut_off = False
        self._rounds = 0
        self._progress = ToolProgress(self._role.exits)

    async def _step(self) -> Any:
        if self._steps_left <= self._window.awaits_answer_to_tools:
            await self._out_of_steps()
        answer = await (self._ask_with_raised_cap() if self._is_raised else self._ask())
        self._log.answered(answer)
        if answer.finish == "refusal":
            await self._exit(Cause.REFUSAL, f"refused: {answer.text or 'no reason was given'}")
        elif answer.finish != "stop":
            return await self._on_cut_off(answer)
        elif answer.tool_calls:
            await self._use_tools(answer)
        else:
            return await self._read(answer)
        return _NO_ANSWER

    async def _exit(self, cause: Cause, reason: str, *, ask: bool = False) -> None:
        """Stops the task. If it stopped here before, this is a resume, so it goes on afresh."""
        task = self._task
        id = step_ids.exit_taken(task.step, self._number, cause)
        if task.replaying and await task.journal.get(MARKS, id):
            self._grant_allowances()
            return
        if ask:
            await self._ask_for_best_answer()
        task.journal.note(MARKS.record(id, True))
        raise Stop(cause, f"{task.name} {reason}")

    async def _out_of_steps(self) -> None:
        reason = f"reached its limit of {self._role.limits.steps} steps. Raise Limits(steps=)."
        await self._exit(Cause.STEPS, reason, ask=self._steps_left > 0)

    async def _ask(self, request: str = "", **changes: Any) -> Answer:
        self._number += 1
        self._steps_left -= 1
        return await self._answer(step_ids.answer(self._task.step, self._number), request, changes)

    async def _ask_with_raised_cap(self) -> Answer:
        try:
            return await self._ask(output_cap=self._raised_cap)
        except Stop as stop:
            if stop.cause not in (Cause.BUDGET, Cause.CONTEXT):
                raise
        self._is_raised = False
        return await self._answer(
            step_ids.answer(self._task.step, self._number), prompts.THINK_LESS, {}
        )

    async def _answer(self, id: str, request: str, changes: dict[str, Any]) -> Answer:
        task, self._log.answer_key = self._task, id
        await self._window.load_files(task.board.files)
        if task.replaying and (earlier := await task.journal.get(ANSWERS, id)):
            task.counter.is_whole = task.is_first_hand = False
            with suppress(NoRoom):
                self._window.prompt(request)
            self._window.answered()
            # Earlier releases numbered the items from 1, so such an answer of theirs has no mark.
            self._is_miscounted = self._is_counted(earlier) and bool(
                await task.journal.get(MARKS, step_ids.miscounted(id))
            )
            return earlier

        def result(answer: Answer) -> Record:
            if seen := self._window.answered():  # committed with the answer, so never lost
                task.is_first_hand = False
                task.journal.note(CUTS.record(id, Cut(task.name, task.origin, *seen)))
            elif task.step != task.origin:  # a task that is redone replaces its earlier cut
                task.journal.note(CUTS.record(id, Cut(task.name, task.origin, (0, 0), (0, 0))))
            self._warn_of_files()
            if self._window.history.is_cut:
                task.is_first_hand = False
                task.journal.note(warning(f"{task.name} {_HISTORY_CUT}"))
            answer = _within_cap(answer, min(prompt.output_cap, self._cap))
            # A model that counts may have skipped an item and padded the rest. A script has not.
            self._is_miscounted = self._is_counted(answer) and not all(
                isinstance(target.model, ScriptedModel) for target in task.targets
            )
            if self._is_miscounted:
                task.journal.note(MARKS.record(step_ids.miscounted(id), True))
                task.journal.note(warning(f"{task.name} {_MISCOUNTED}"))
            return ANSWERS.record(id, answer)

        problem = "its instructions, tools and excerpts are too large"
        billed = 0
        with suppress(NoRoom):
            for _ in range(MAX_OVERFLOWS):
                prompt = self._window.prompt(request)
                prompt = replace(prompt, **changes) if changes else prompt
                if reused := await self._reused(prompt):
                    self._log.reused(self._model, task.targets[0].capped(prompt))
                    await task.journal.commit(result(reused))
                    return reused
                try:
                    called = await self._caller.call(prompt, result)
                except Stop as stop:
                    if not self._drop_refused_images(stop):
                        raise
                except ModelError as overflow:
                    if prompt.output_cap > self._cap:  # the cap must give way, not the input
                        raise Stop(Cause.CONTEXT, str(overflow)) from None
                    problem = str(overflow)
                    billed += overflow.maybe_billed
                    if billed == prompts.MAX_BILLED_OVERFLOWS:
                        break
                    self._window.make_room(prompt, was_billed=overflow.maybe_billed)
                else:
                    self._count(id, prompt, called)
                    return _within_cap(called.answer, min(prompt.output_cap, self._cap))
        raise Stop(
            Cause.CONTEXT,
            f"{task.name}'s prompt cannot fit the context window, even with excerpts: {problem}",
        )

    def _warn_of_files(self) -> None:
        task = self._task
        for text in omissions(task.name, self._window.files, self._caller.asked):
            task.is_first_hand = False
            task.journal.note(warning(text))

    def _drop_refused_images(self, stop: Stop) -> bool:
        """A server that turns out to take no images can still answer from a tool's text."""
        is_refusal = stop.cause is Cause.PROVIDER and _ABOUT_IMAGES.search(stop.reason)
        why = f"all of it, because {self._model.name} refused it"
        return bool(is_refusal) and self._window.drop_result_images(why)

    async def _reused(self, prompt: Prompt) -> Answer | None:
        task, config = self._task, self._task.config
        if not config.reuse or (config.dry_run and task.name in config.dry_run.faults):
            return None
        if self._kind == SECOND_ANSWER:  # it must not be a copy of the first
            return None
        request = AnswerRequest(request_key(task.targets[0], prompt))
        with task.waiting():
            answer: Answer | None = await task.services.consult(task, request)
        if answer:
            task.counter.is_whole = task.is_first_hand = False
        return answer

    def _count(self, id: str, prompt: Prompt, called: Called) -> None:
        task, (answer, target, seconds) = self._task, called
        is_own, usage = target.model is self._model, answer.usage or Usage()
        size = partial(self._window.size, prompt)
        task.counter.add_call(answer.usage if is_own else None, seconds, size)
        task.is_first_hand &= is_own
        self._sent = target.model, prompt.output_cap
        for text in output_caps.cap_warnings(self._role, target.model, self._limit(target.model)):
            task.journal.note(warning(text))
        nanos = pricing.charge(usage) if (pricing := target.profile.pricing) else 0
        key = request_key(target, prompt)
        task.paid.append(PaidRequest(key, id, nanos, usage.input_tokens, usage.output_tokens))

    def _limit(self, model: Model) -> int | None:
        """The model's own limit on a cap, as its server or its definition gave it."""
        learned = self._task.loaded.models.client.output_limits
        return (learned and learned.get(model.identity)) or model.max_output_tokens

    def _is_counted(self, answer: Answer) -> bool:
        return isinstance(self._format, PackFormat) and self._format.is_counted(answer.text)

    def _parse(self, text: str) -> Any:
        if self._is_miscounted:
            self._log.rejected("It ignored the items' numbers, so none of its answers was used.")
            return {}
        parsed = self._format.parse(text)
        if isinstance(self._format, PackFormat) and (lost := self._size - len(parsed)):
            self._log.rejected(f"It had no valid answer for {lost} of its {self._size} items.")
        if not isinstance(parsed, ControlOutput) and (dropped := self._format.dropped(text)):
            name = self._task.name
            self._task.journal.note(warning(f"{name} gave its final answer along with {dropped}."))
        return parsed

    async def _read(self, answer: Answer) -> Any:
        self._task.last_answer = answer
        try:
            output = self._parse(answer.text)
        except Exit as exit:
            problem = self._log.rejected(str(exit))
            self._task.trace(f"answered {self._shown(answer)}")
            await self._exit(exit.cause, exit.reason)
        except InvalidAnswer as invalid:
            problem = self._log.rejected(str(invalid))
            self._task.trace(f"gave an invalid answer ({problem}): {self._shown(answer)}")
            self._repairs_left -= 1
            if self._repairs_left < 0 or self._steps_left == 0:
                await self._exit(Cause.INVALID_OUTPUT, f"gave no valid answer: {problem}.")
        else:
            if not (problem := await self._doubt_about(answer)):
                return output
            self._task.best_answer[:] = [output]
            self._log.rejected(problem)
            self._task.trace(f"answered {self._shown(answer)}")
            if await self._ask_the_user():
                return _NO_ANSWER
            await self._exit(Cause.LOW_CONFIDENCE, f"is unsure: {problem}.")
        said = answer if answer.text.strip() else Answer("(nothing)")
        self._window.add(said, UserTurn(prompts.REPAIR.format(problem=problem)))
        return _NO_ANSWER

    async def _doubt_about(self, answer: Answer) -> str:
        if not self._is_judged:
            return ""
        task, id = self._task, step_ids.answer(self._task.step, self._number)
        confidence = await confidence_in(task, self._role, self._sent[0], id, answer)
        if confidence >= (self._role.exits.min_confidence or 0):
            return ""
        return f"its confidence of {confidence:g} is below the floor"

    async def _ask_the_user(self) -> bool:
        """Whether they answered. A task asks once at most."""
        if not self._may_ask or self._steps_left < 2:
            return False
        task, self._may_ask = self._task, False
        task.is_first_hand = False
        said = await self._ask(prompts.ASK, schema=prompts.QUESTION, must_answer=True)
        try:
            question = field(parse_json(said.text), "question", str).strip()
        except InvalidAnswer as invalid:
            self._log.rejected(str(invalid))
            return False
        if not question or said.finish != "stop":
            return False
        id = step_ids.pending(step_ids.answer(task.step, self._number))
        decision = await task.ask_person(Pending(id, "question", task.name, question))
        task.trace(f"asked: {question}")
        if decision.approved:
            await screen_answer(task, decision.text)
            reply = clip(decision.text, self._role.limits.tool_result_bytes)
            if reply != decision.text:
                task.journal.note(warning(f"{task.name} {_REPLY_CUT}"))
            self._window.add(Answer(question), UserTurn(prompts.ANSWERED.format(reply=reply)))
        return decision.approved

    async def _on_cut_off(self, answer: Answer) -> Any:
        if isinstance(self._format, PackFormat):
            return self._parse(answer.text)
        self._task.trace(f"was cut off: {self._shown(answer)}")
        if answer.finish == "context":
            if self._steps_left == 0:
                await self._exit(Cause.CONTEXT, "filled the context window before it had answered.")
            with suppress(NoRoom):
                self._window.make_room(self._window.prompt())
            return _NO_ANSWER
        if self._was_cut_off or self._steps_left == 0:
            (model, sent), asked = self._sent, self._cap
            reason = output_caps.why_cut_off(
                answer, model, asked=asked, sent=sent, limit=self._limit(model)
            )
            await self._exit(Cause.CUT_OFF, reason)
        elif self._may_rise and output_caps.is_all_reasoning(answer, self._cap):
            self._was_cut_off = self._is_raised = True
        else:
            self._was_cut_off = True
            said = Answer(clip(answer.text.strip(), 200) or "(nothing)")
            self._window.add(said, UserTurn(prompts.SHORTEN))
        return _NO_ANSWER

    @property
    def _may_rise(self) -> bool:
        return self._raised_cap > self._cap and not self._is_raised

    def _shown(self, answer: Answer) -> str:
        """Reports show the trajectory, and a secret in a raw answer has no mask."""
        return MAY_HOLD_A_SECRET if self._log.has_secret else answer.text

    async def _use_tools(self, answer: Answer) -> None:
        if self._steps_left == 0:
            await self._out_of_steps()
        calls = answer.tool_calls
        self._window.add(answer)
        seen = await all_settled([self._call(n, call) for n, call in enumerate(calls)])
        for call, each in zip(calls, seen, strict=True):
            if each.tool == prompts.READ_MORE.name and each.ok:
                self._window.add_page(call.id, *each.value.data)
            else:
                self._window.add_result(call.id, each.value, each.advice(), failed=not each.ok)
        self._progress.add(calls, seen)
        await self._check_progress(seen)
        self._rounds += 1
        every = self._role.exits.reflect_every
        if every and self._rounds % every == 0 and self._steps_left > 2:
            await self._reflect()

    async def _call(self, position: int, call: chat.ToolCall) -> Observation:
        task = self._task
        try:
            arguments = parse_arguments(call.arguments)
        except InvalidAnswer as invalid:
            # Earlier releases mended more, and a call that they made must not be asked for again.
            made = step_ids.tool_round(step_ids.tool_call(task.step, self._number, position), 1)
            if not task.replaying or await task.journal.get(OBSERVATIONS, made) is None:
                task.trace(f"{call.name}({call.arguments}) -> {invalid}")
                return Observation(call.name, False, None, "bad_arguments", str(invalid), "revise")
            arguments = {}
        if position >= self._most_calls:
            cause = "too many tools were called at once, so this one was not run"
            return Observation(call.name, False, None, "too_many", cause, "revise")
        if call.name == prompts.READ_MORE.name:
            task.trace(f"{call.name}({call.arguments})")
            return Observation(
                call.name, True, Value([arguments.get("ref"), arguments.get("start")])
            )
        if call.name == prompts.END_TASK and (states := self._role.exits.final_states):
            task.trace(f"{call.name}({call.arguments})")
            state, why = str(arguments.get("state")), clip(str(arguments.get("why", "")), 300)
            if state not in states:
                state, why = "bad_arguments", f"state must be one of {', '.join(states)}"
            return Observation(call.name, False, None, state, why, "revise")
        if not self._kind.calls_tools:
            cause = "a tool is called only by a step of a plan"
            return Observation(call.name, False, None, "unknown_tool", cause, "revise")
        if tool := task.loaded.toolbox.find(call.name):
            arguments = self._window.expand(decoded(tool, arguments), tool.input_schema)
        id = step_ids.tool_call(task.step, self._number, position)
        tool_call = JournaledToolCall(
            task,
            id,
            call.name,
            arguments,
            context_maker(task),
            [each.info for each in self._window.files],
        )
        seen = await tool_call.observe()
        if seen.ok:
            self._log.source(seen.value, working_ref(task.name, tool_call.round))
        return seen

    async def _check_progress(self, seen: Sequence[Observation]) -> None:
        for each in seen:
            if not each.ok and each.code in self._role.exits.final_states:
                await self._exit(Cause.FINAL_STATE, f"ended in the state {each.code}: {each.cause}")
            elif each.action == "abort":
                await self._exit(Cause.TOOL, f"was stopped: {each.advice()}")
        if stuck := self._progress.reason_to_stop():
            await self._exit(*stuck)

    async def _reflect(self) -> None:
        answer = await self._ask(prompts.REFLECT, schema=prompts.REFLECTION, must_answer=True)
        try:
            thought = parse_json(answer.text)
            decision, note = field(thought, "decision", str), field(thought, "note", str, "")
        except InvalidAnswer as invalid:
            self._log.rejected(str(invalid))
            return  # the work itself has shown no fault
        self._task.trace(f"reflected ({decision}): {note}")
        if decision == "stop":
            await self._exit(Cause.REFLECTION, f"decided to stop: {note}")
        elif decision == "correct":
            self._window.add(UserTurn(f"Correct your course: {note}"))

    async def _ask_for_best_answer(self, *, cheaply: bool = False) -> None:
        """A side question: the conversation is left as it was, for a resume to continue."""
        if isinstance(self._format, PackFormat) or isinstance(self._kind, Draft):
            return
        changes: dict[str, Any] = {"must_answer": True}
        if cheaply:
            self._window.cut_results()
            changes["output_cap"] = min(
                BEST_ANSWER_TOKENS, self._role.limits.output_tokens // 2 + 1
            )
        id = step_ids.best_answer(self._task.step, self._number)
        try:
            answer = await self._answer(id, prompts.BEST_ANSWER, changes)
        except Stop as stop:
            if stop.cause in (Cause.BUDGET, Cause.CONTEXT, Cause.PROVIDER):
                return  # the exit that led here is still the reason
            raise
        if answer.finish == "stop" and not answer.tool_calls:
            with suppress(InvalidAnswer):
                best = self._format.parse(answer.text)
                self._task.best_answer[:] = [] if isinstance(best, ControlOutput) else [best]


def _within_cap(answer: Answer, cap: int) -> Answer:
    """A raised cap is room for reasoning. The answer's bound, which previews rely on, stays."""
    size = len(answer.text.encode()) + sum(len(c.arguments.encode()) for c in answer.tool_calls)
    if size > cap * prompts.MAX_BYTES_PER_OUTPUT_TOKEN:
        return Answer(answer.text[:cap], finish="length", usage=answer.usage)
    return answer
