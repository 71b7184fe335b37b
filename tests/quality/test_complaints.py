"""Complaints about a cheaper route make its next check stricter."""

from retinue import Budget, FanOut, Quality
from retinue.monitoring import give_feedback, stats
from tests.quality.labeller import tickets

LONG = "Label it. " * 200


def test_a_complaint_raises_the_next_sample_for_its_tenant(labeller, runtime):
    quality = Quality(0.9, cheaper=[labeller.model("cheap")])
    team = FanOut(labeller.reader(learn=True), quality=quality, max_pack=1)
    first = team.run(tickets(400), runtime=runtime)
    before = first.fan_outs[0].check
    give_feedback(runtime, first.id, 0)
    assert "next check has a larger sample" in stats(runtime).learned[0].finding

    previewed = team.preview(tickets(400), runtime=runtime).fan_outs[0].check
    after = team.run(tickets(400), runtime=runtime).fan_outs[0].check
    assert (before.confidence, previewed.confidence, after.confidence) == (0.95, 0.99, 0.99)
    assert previewed.sample > first.preview.fan_outs[0].check.sample
    assert after.sample > before.sample
    other = team.preview(tickets(400), runtime=runtime, caller={"tenant": "other"})
    assert other.fan_outs[0].check.confidence == 0.95


def test_packs_too_few_to_check_stop_after_a_complaint_and_come_back(labeller, runtime):
    team = FanOut(labeller.reader(instructions=LONG, learn=True))

    def run():
        return team.run(tickets(8), budget=Budget(usd=50), runtime=runtime)

    first = run()
    give_feedback(runtime, first.id, 0)
    later = [run() for _ in range(6)]
    assert [each.fan_outs[0].width < 8 for each in (first, *later)] == [True, *[False] * 5, True]
    assert "drew a complaint" in later[0].fan_outs[0].reason


def test_a_complaint_about_the_role_as_written_changes_no_check(labeller, runtime):
    team = FanOut(labeller.reader(learn=True), width="full")
    give_feedback(runtime, team.run(tickets(8), runtime=runtime).id, 0)
    assert stats(runtime).learned[0].finding == "No cheaper route has drawn a complaint lately."


def test_a_complaint_counts_however_late_it_comes(labeller, runtime):
    team = FanOut(labeller.reader(instructions=LONG, learn=True))
    first, *others = (
        team.run(tickets(8), budget=Budget(usd=50), runtime=runtime) for _ in range(7)
    )
    give_feedback(runtime, first.id, 0)
    for run in others:
        give_feedback(runtime, run.id, 1)
    assert "After 1 complaint" in stats(runtime).learned[0].finding
