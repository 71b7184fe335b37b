"""Answers a fan-out's items by the cheapest route that its check can certify."""

from __future__ import annotations

import hashlib
import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import islice

from retinue.blackboard.board import result_ref
from retinue.blackboard.values import Value
from retinue.coordinator.estimation.check_plan import DEFAULT_QUALITY, PlannedSource
from retinue.coordinator.estimation.fan_out_width import FanOutSpec
from retinue.coordinator.estimation.output_fields import (
    WHOLE,
    differing,
    fields_of,
    free_text_fields,
)
from retinue.coordinator.topologies.base import StepContext, can_go_on_from
from retinue.coordinator.topologies.items.check_job import AnswerSteps, Given, StepJob
from retinue.coordinator.topologies.items.check_resume import resume_after_check
from retinue.coordinator.topologies.items.item_pool import Outcome
from retinue.coordinator.topologies.items.reused_items import reused_positions
from retinue.coordinator.topologies.width import CHECK_STARTS, CheckStarted
from retinue.cost.certification.job import Certificate
from retinue.cost.certification.search import answer_job, try_candidates
from retinue.cost.money import NANOS_PER_USD
from retinue.cost.preview import Verdict
from retinue.cost.quality import REUSED
from retinue.cost.verdict import explain_route, unchecked_warning
from retinue.journal import step_ids
from retinue.journal.fan_outs import failed_positions
from retinue.journal.records import Answered, CheckEnded, PaidRequest, RouteTaken
from retinue.journal.topics import ANSWERED, CHECKS, warning
from retinue.protocol.errors import Stop, describe
from retinue.protocol.messages import ContextRef
from retinue.protocol.status import Cause
from retinue.roles.output_type import OutputType
from retinue.roles.prompting.request_keys import comparison_key, model_key, output_key, routed
from retinue.roles.role import Role
from retinue.store.base import Record
from retinue.util.text import counted

_TIMES_TO_VARY = 2
"""One slip in the probe does not make a field free text, so that field is still compared."""
_DISAGREEMENTS_KEPT = 5
_RESULTS_A_COMMIT = 500


async def run_check(
    step: StepContext,
    spec: FanOutSpec,
    verdict: Verdict,
    task: ContextRef,
    keys: list[int],
    done: Callable[[int, Outcome], None],
) -> tuple[list[int], int]:
    """Gives the items that it left to be run with no check, and the width for them."""
    journal = step.board.journal
    started = await journal.get(CHECK_STARTS, step_ids.within(step.id, "check"))
    assert started
    ended = await journal.get(CHECKS, step.id) if step.replaying else None
    if ended and ended.verdict.check:
        await resume_after_check(step, spec, ended, task, keys, done)
        return [], 0
    # A retry redoes items by the reference. It only finishes a check whose items have not changed.
    if step.services.retry:
        if ended or started.task != task:
            return keys, len(keys)
        reused = set(await reused_positions(step))  # with these, it would draw another sample
        for key in reused:
            done(key, result_ref(spec.team.name, step_ids.child(step.id, key)))
        keys = [key for key in keys if key not in reused]
    run = _CheckRun(step, spec, verdict, started, task, keys, done)
    try:
        return await run.run()
    except Stop as stop:
        if can_go_on_from(stop):
            raise
        for key in run.unfinished:  # a draft is never used without its certificate
            done(key, stop)
        return [], 0


class _CheckRun:
    def __init__(
        self,
        step: StepContext,
        spec: FanOutSpec,
        verdict: Verdict,
        started: CheckStarted,
        task: ContextRef,
        keys: list[int],
        done: Callable[[int, Outcome], None],
    ) -> None:
        assert isinstance(spec.team, Role)
        assert verdict.check
        self._step = step
        self._role = spec.team
        self._quality = spec.quality or DEFAULT_QUALITY
        self._verdict = verdict
        self._check = verdict.check
        self._task, self._seed, self._plan = task, started.seed, started.plan
        self._keys = keys
        self._report = done
        self._output = OutputType.of(self._role.output)
        self._answered_by: dict[int, str | None] = {}
        self._left_out: list[str] = []
        count = max(keys, default=-1) + 1
        self._answers = AnswerSteps(step, self._role, task, count, self._plan.reference, self._done)

    @property
    def unfinished(self) -> list[int]:
        return [key for key in self._keys if key not in self._answered_by]

    async def run(self) -> tuple[list[int], int]:
        check, name = self._check, self._verdict.team
        drawn = sorted(
            self._keys, key=lambda k: hashlib.sha256(b"%d %d" % (self._seed, k)).digest()
        )
        probed = drawn[: self._plan.probed]
        self._left_out = await self._varying_free_text(probed)
        if self._left_out and len(self._left_out) == len(fields_of(self._output)):
            return await self._go_on_unchecked()

        keys, candidates = self.unfinished, await self._candidates(drawn[-1])
        job = StepJob(self._answers, keys, candidates, self._same, in_tokens=check.unit == "tokens")
        if self._plan.is_pilot:
            certificate = await try_candidates(job)
        else:
            certificate = await answer_job(job, check.agreement, check.confidence, self._seed)
        kept = {
            key: job.planned[source]
            for key, source in zip(keys, certificate.source_of, strict=True)
            if source != job.reference.name
        }
        await self._keep(kept)
        warnings = self._of_variation([keys[n] for n in certificate.varied], certificate)
        if self._left_out and kept:
            warnings.append(
                f"{name} checked its packs without comparing {', '.join(self._left_out)}: "
                f"{self._role.name} words that differently each time, so packs may have changed it."
            )
        await self._end(certificate, job, keys, kept, probed, warnings)
        for key in kept:
            self._report(key, self._result(key))
        return [], 0

    def _result(self, key: int) -> ContextRef:
        return result_ref(self._role.name, step_ids.child(self._step.id, key))

    def _done(self, key: int, outcome: Outcome) -> None:
        self._answered_by[key] = self._check.reference if isinstance(outcome, ContextRef) else None
        self._report(key, outcome)

    async def _varying_free_text(self, probed: list[int]) -> list[str]:
        answers = self._answers
        await answers.ask(answers.reference, probed)
        await answers.ask(answers.again, probed)
        times = self._variation(probed)
        return [each for each in free_text_fields(self._output) if times[each] >= _TIMES_TO_VARY]

    def _variation(self, keys: Sequence[int]) -> Counter[str]:
        """How often each field differed between the reference's two answers."""
        answers = self._answers
        first, second = answers.given[answers.reference], answers.given[answers.again]
        pairs = [(first[key].value, second[key].value) for key in keys]
        return Counter(
            field
            for a, b in pairs
            if a and b
            for field in differing(self._output, a.data, b.data, self._left_out)
        )

    async def _candidates(self, key: int) -> list[PlannedSource]:
        """One answer shows whether a model gives probabilities. If not, it is asked how sure."""
        planned, has_probabilities = self._plan.candidates, set()
        for each in planned:
            if each.signal == "probability":
                (given,) = await self._answers.ask(each, [key])
                has_probabilities |= set() if given.probability is None else {each.model}
        return [c for c in planned if c.signal != "stated" or c.model not in has_probabilities]

    def _same(self, a: Value, b: Value) -> bool:
        if self._left_out:
            return not differing(self._output, a.data, b.data, self._left_out)
        codec, same = self._step.board.codec, self._quality.same
        first, second = codec.decode(a, lenient=True), codec.decode(b, lenient=True)
        try:
            is_same = same(first, second) if same else first == second
            # A score of 0.1 is true, and so is a tuple of comparisons that are all false.
            if is_same and is_same != 1:
                raise TypeError(f"same= must give True or False, not a {type(is_same).__name__}.")
            return bool(is_same)
        except Exception as error:
            reason = f"{self._verdict.team} could not compare two answers: {describe(error)}"
            raise Stop(Cause.ERROR, reason) from None

    async def _keep(self, kept: dict[int, PlannedSource]) -> None:
        """Makes each certified draft its item's result."""
        board, left = self._step.board, iter(kept.items())
        while some := dict(islice(left, _RESULTS_A_COMMIT)):
            records = []
            for key, source in some.items():
                id = step_ids.child(self._step.id, key)
                value = self._answers.given[source][key].value
                assert value
                records += board.stage(self._result(key), value, id)
            await board.journal.commit(*records, *await self._offers(some))

    async def _offers(self, kept: dict[int, PlannedSource]) -> list[Record]:
        """For `reuse=True`: each under the request that its item would have made alone."""
        step, role, check = self._step, self._role, self._check
        comparison = comparison_key(self._quality)
        if step.attached or comparison is None or not kept:
            return []
        resolved = step.services.estimator.resolved
        items = [await step.board.read(self._task.part(key)) for key in kept]
        requests = step.services.reuse.keys(role, items)
        records, made_by = [], output_key(role)
        for (key, source), request in zip(kept.items(), requests, strict=True):
            if request is None:
                continue
            model = resolved.targets_for(role.name, source.kind(1))[0].model
            route = RouteTaken(source.pack, model_key(model) if source.model else None)
            if not self._left_out:
                promise = comparison, check.agreement, check.confidence, len(self._keys)
                route = RouteTaken(route.pack, route.model, *promise)
            id, given = step_ids.child(step.id, key), self._answers.given[source][key]
            paid = PaidRequest(routed(request), "", *map(round, given[:3]))
            answered = Answered(id, (paid,), self._result(key), made_by, route)
            records.append(ANSWERED.record(id, answered))
        return records

    def _of_variation(self, varied: list[int], certificate: Certificate) -> list[str]:
        if not varied:
            return []
        fields = [name for name in self._variation(varied) if name != WHOLE]
        where = f", in {', '.join(fields)}" if fields else ""
        return [
            f"{self._role.name} disagreed with itself on {len(varied)} of the "
            f"{len(certificate.asked_again)} items that it was asked twice{where}. Nothing cheaper "
            "can match such answers. Say which answers count as the same with Quality(same=)."
        ]

    async def _go_on_unchecked(self) -> tuple[list[int], int]:
        left, before = self.unfinished, self._verdict
        width = math.ceil(self._plan.unchecked_width * len(left) / before.items)
        fields = ", ".join(name for name in self._left_out if name != WHOLE)
        why = (
            f"{self._role.name} words {fields or 'its answer'} differently each time, so there is "
            "nothing to compare"
        )
        how = "Items share prompts" if width < len(left) else "Each item gets its own conversation"
        conversations = width + before.items - len(left)
        after = replace(before, width=conversations, reason=f"{how}: {why}.", check=None)
        text = unchecked_warning(after)
        warnings = [warning(f"{text} {why}.")] if text else []
        self._step.note_route(self._role, width < len(left))
        ended = CHECKS.record(self._step.id, CheckEnded(self._step.id, after))
        await self._step.board.journal.commit(*warnings, ended)
        if option := next(
            (o for o in before.options if o.width == self._plan.unchecked_width), None
        ):
            alone = before.options[0]
            shares = float(option.usd / alone.usd) if alone.usd else 1, option.tokens / alone.tokens
            self._learn(*shares, option.width / alone.width, sampled=0)
        return left, width

    async def _end(
        self,
        certificate: Certificate,
        job: StepJob,
        keys: list[int],
        kept: dict[int, PlannedSource],
        probed: list[int],
        warnings: list[str],
    ) -> None:
        check, step, given = self._check, self._step, self._answers.given
        by_reference = given[self._plan.reference]
        scale = NANOS_PER_USD if check.unit == "usd" else 1

        def cost(answers: Sequence[Given]) -> float:
            return math.fsum(e.nanos if check.unit == "usd" else e.tokens for e in answers) / scale

        everything = [each for answers in given.values() for each in answers.values()]
        used = [*by_reference.values(), *(given[source][key] for key, source in kept.items())]
        trials = {each.source: each for each in certificate.trials}
        answered_by = self._answered_by | {key: source.name for key, source in kept.items()}
        for key, name in answered_by.items():
            answer = given[kept.get(key, self._plan.reference)].get(key)
            if name and answer and answer.fallback:
                answered_by[key] = f"{answer.fallback} in place of {name}"
        if count := sum(bool(each.fallback) for each in by_reference.values()):
            warnings.append(
                f"{self._verdict.team} had {counted(count, 'item')} answered by a fallback in "
                f"place of {check.reference}. No candidate counted as agreeing with those answers."
            )
        items = await step.board.parts(self._task)
        failed = await failed_positions(items)
        route, reason = explain_route(certificate, check.reference, len(kept), len(self._keys))
        if self._plan.is_pilot:
            reason = f"A pilot tries every candidate, and keeps the answers of {check.reference}."
        check = replace(
            check,
            reference_cost=certificate.reference_nanos / scale
            + cost([by_reference[key] for key in probed]),
            check_cost=cost(everything) - cost(used),
            sample=certificate.sample_size + len(probed),
            candidates=tuple(
                replace(each, cost=t.nanos / scale, compared=t.compared, agreement=t.agreement)
                for each in check.candidates
                if (t := trials.get(each.name))
            ),
            cost=cost(everything),
            route=route,
            certified=certificate.agreement,
            answered_by=tuple(
                answered_by.get(key, None if key in failed else REUSED)
                for key in range(items.count)
            ),
            left_out=tuple(self._left_out),
        )
        packs = math.ceil(sum(1 / source.pack for source in kept.values()) - 1e-6)
        width = len(self._keys) - len(kept) + packs
        after = replace(self._verdict, width=width, reason=reason, multiple=None, check=check)
        step.note_route(self._role, bool(kept))
        ended = CheckEnded(step.id, after, self._disagreements(certificate, job, keys))
        await step.board.journal.commit(*map(warning, warnings), CHECKS.record(step.id, ended))

        tokens = sum(each.tokens for each in by_reference.values()) / len(by_reference)
        if check.saving is not None and tokens and check.sample < len(self._keys):
            token_share = sum(each.tokens for each in everything) / (tokens * len(self._keys))
            calls = sum(len(answers) / source.pack for source, answers in given.items())
            shares = 1 - check.saving, token_share, calls / len(self._keys)
            self._learn(*shares, sampled=check.sample / len(self._keys))

    def _disagreements(
        self, certificate: Certificate, job: StepJob, keys: list[int]
    ) -> tuple[tuple[int, ContextRef, ContextRef, ContextRef], ...]:
        """With no route, those of the candidate that came nearest."""
        if not certificate.trials:
            return ()
        nearest = max(certificate.trials, key=lambda trial: trial.agreement).source
        source = job.planned[certificate.route.sources[0] if certificate.route else nearest]
        answers, found = self._answers, []
        own, other = answers.given[answers.reference], answers.given[source]
        for key in (keys[n] for n in (*certificate.disagreed, *certificate.pilot)):
            a, b = own[key].value, other.get(key, Given(0, 0, 0)).value
            if a and b and not self._same(a, b):
                refs = answers.ref_of(answers.reference, key), answers.ref_of(source, key)
                found.append((key, self._task.part(key), *refs))
        return tuple(dict.fromkeys(found))[:_DISAGREEMENTS_KEPT]

    def _learn(self, nanos: float, tokens: float, calls: float, sampled: float) -> None:
        """Shares of the reference's cost, and no content."""
        shares = {"nanos": nanos, "tokens": tokens, "calls": calls, "sampled": sampled}
        if not self._step.services.reuse.has_reused:  # a reused draft costs nothing
            self._step.learn_counts(self._role, {"setup": self._plan.setup, **shares})
