import json

import numpy as np
import pytest

from benchmarks import estimator as benchmark
from retinue.cost.forecast import SCENARIOS, PastTasks, forecast


def history(first_prompt, calls, input_tokens, output_tokens, cut_short=False):
    *counts, cut = np.broadcast_arrays(
        np.atleast_1d(first_prompt), calls, input_tokens, output_tokens, cut_short
    )
    return PastTasks(*(column.astype(float) for column in counts), cut.astype(bool))


def totals(scenarios):
    return scenarios.input_tokens + scenarios.output_tokens


def percentiles(scenarios):
    return np.quantile(totals(scenarios), [0.1, 0.5, 0.9], method="hazen")


def workload(shape, count, seed=0):
    """First prompts, calls, input and output of tasks that depend on their prompt in some way."""
    rng = np.random.default_rng(seed)
    prompt = rng.lognormal(7, 0.7, count)
    luck = rng.lognormal(0, 0.3, count)
    loops = rng.geometric(0.25, count)
    growth = loops * (loops - 1) / 2
    columns = {
        "extract": (prompt, 1, prompt, 300 * luck),
        "translate": (prompt, 1, prompt, prompt * luck),
        "long instructions": (prompt + 20_000, 1, prompt + 20_000, prompt * luck),
        "tool loop": (prompt, loops, loops * prompt + growth * 800 * luck, loops * 150 * luck),
        "revise": (prompt, loops, (loops + growth * luck) * prompt, loops * prompt * luck),
        "fresh prompts": (prompt, 4, prompt + 3000 * luck, 600 * luck),
    }[shape]
    return np.array(np.broadcast_arrays(*columns)).round()


def runs(shape, count):
    return [benchmark.Run(*row) for row in workload(shape, count).T.astype(int).tolist()]


@pytest.mark.parametrize(
    "shape", ["extract", "translate", "long instructions", "tool loop", "revise", "fresh prompts"]
)
def test_the_range_is_calibrated_and_the_mean_unbiased(shape):
    score = benchmark.score(runs(shape, 2000), seeds=300, sample=5)
    assert 0.87 <= score.high_covers <= 0.93
    assert 0.77 <= score.band_covers <= 0.83
    assert score.loss < 1.05
    assert abs(score.bias) < 0.1


def test_scenarios_are_well_formed_for_any_history():
    rng = np.random.default_rng(0)
    for _ in range(500):
        count = rng.choice([1, 2, 3, 4, 5, 30, 500])
        prompt = rng.choice([0, 1, 900, 1000, 10**6], count)
        calls = rng.choice([1, 1, 2, 80], count)
        later_input = (calls - 1) * rng.choice([0, 50, 10**5], count)
        output = rng.choice([0, 0, 7, 10**4], count)
        cut_short = rng.random(count) < rng.choice([0, 0.3, 1])
        past = history(prompt, calls, prompt + later_input, output, cut_short)
        first_prompt = rng.choice([0.0, 1.0, 950.0, 1e7])

        result = forecast(past, first_prompt)

        for values in vars(result).values():
            assert values.shape == (SCENARIOS,)
            assert np.isfinite(values).all()
        assert (np.diff(totals(result)) >= -1e-9 * totals(result)[1:]).all()
        assert (result.calls >= 1).all()
        assert (result.input_tokens >= first_prompt).all()
        assert (result.output_tokens >= 0).all()
        assert set(result.source) <= set(range(count))
        assert np.array_equal(totals(result), totals(forecast(past, first_prompt)))


@pytest.mark.parametrize("count", [3, 30])
def test_tasks_that_agree_exactly_are_repeated(count):
    result = forecast(history([100] * count, 3, 450, 70), 100)
    assert set(result.calls) == {3}
    assert set(result.input_tokens) == {450}
    assert set(result.output_tokens) == {70}


@pytest.mark.parametrize("outputs", [[200], [200, 200], [180, 220], [150, 180, 200, 220, 250]])
def test_a_short_history_gives_a_wider_range_with_the_same_mean(outputs):
    result = forecast(history(100, 1, 100, outputs), 100)
    low, _, high = percentiles(result) - 100
    assert 0 < low < min(outputs)
    assert max(outputs) < high < 3 * max(outputs)
    assert result.output_tokens.mean() == pytest.approx(200, rel=0.02)


@pytest.mark.parametrize("count", [1, 2, 5, 30])
@pytest.mark.parametrize("first_prompt", [3, 1000, 1_000_000])
def test_one_call_sends_exactly_the_first_prompt(count, first_prompt):
    result = forecast(history(*workload("translate", count)), first_prompt)
    assert set(result.calls) == {1}
    assert set(result.input_tokens) == {first_prompt}


def test_output_follows_the_prompt_only_where_it_has_before():
    def output(shape):
        return forecast(history(*workload(shape, 60)), 20_000).output_tokens.mean()

    assert output("translate") == pytest.approx(20_000, rel=0.3)
    assert output("extract") == pytest.approx(300, rel=0.3)


def test_later_calls_resend_the_prompt_unless_history_shows_otherwise():
    loop = forecast(history([1000] * 5, 4, 4600, 100), 50_000)
    assert loop.input_tokens.mean() == pytest.approx(200_600)
    prompts = np.arange(1000, 6000, 500)
    stages = forecast(history(prompts, 4, prompts + 900, 100), 50_000)
    assert stages.input_tokens.mean() == pytest.approx(50_900, rel=0.01)


def test_calls_follow_the_prompt():
    prompts = np.arange(1000, 31_000, 1000)
    calls = 1 + prompts // 1000
    past = history(prompts, calls, prompts * calls, 50 * calls)
    assert forecast(past, 5000).calls.mean() == pytest.approx(6, rel=0.15)
    assert forecast(past, 25_000).calls.mean() == pytest.approx(26, rel=0.15)


def test_a_long_loop_on_a_small_prompt_does_not_inflate_a_batch():
    prompts = np.array([20_000] * 28 + [5000] * 2)
    calls = np.array([1, 2] * 14 + [30] * 2)
    past = history(prompts, calls, prompts * calls, 100 * calls)
    batch = sum(totals(forecast(past, prompt)).mean() for prompt in prompts)
    assert batch == pytest.approx((past.input_tokens + past.output_tokens).sum(), rel=0.1)


def test_source_names_the_task_a_scenario_resembles():
    result = forecast(history(100, 1, 100, [900, 10, 300]), 100)
    assert list(result.source[[0, SCENARIOS // 2, -1]]) == [1, 2, 0]


def test_tasks_cut_short_do_not_drag_the_estimate_down():
    rng = np.random.default_rng(0)
    needed = rng.lognormal(6, 0.6, 500)
    allowed = rng.uniform(0, 1500, 500)
    whole = forecast(history(10, 1, 10, needed), 10)
    cut = forecast(history(10, 1, 10, np.minimum(needed, allowed), allowed < needed), 10)
    assert percentiles(cut) == pytest.approx(percentiles(whole), rel=0.1)
    assert totals(cut).mean() == pytest.approx(totals(whole).mean(), rel=0.05)


@pytest.mark.parametrize("outputs", [[500], [500] * 30, [100, 300, 500]])
def test_when_every_task_was_cut_short_the_estimate_is_above_them_all(outputs):
    result = forecast(history(100, 1, 100, outputs, cut_short=True), 100)
    assert result.output_tokens.min() >= 500
    assert 600 < result.output_tokens.mean() < 1100


def write_trace(path, outputs_by_prompt):
    calls = [{"input_tokens": int(a), "output_tokens": int(b)} for a, b in outputs_by_prompt]
    path.write_text("\n".join(json.dumps({"setup": "one", "calls": [call]}) for call in calls))
    return str(path)


def test_the_benchmark_passes_a_good_estimator_and_fails_a_bad_one(tmp_path, capsys, monkeypatch):
    trace = write_trace(tmp_path / "runs.jsonl", workload("translate", 500)[[0, 3]].T)
    arguments = [trace, "--seeds", "300", "--sample", "10"]
    assert benchmark.main(arguments) == 0
    assert "Every target is met" in capsys.readouterr().out

    monkeypatch.setattr(benchmark, "predict", lambda _, prompts: np.ones((len(prompts), 4)))
    assert benchmark.main(arguments) == 1
    printed = capsys.readouterr().out
    for miss in ["one: high covers 0.00%", "one: the band covers", "one: loss", "the geometric"]:
        assert f"Missed: {miss}" in printed


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "cannot read"),
        (b"\n", "holds no runs"),
        (b"\n{", "line 2: not valid JSON"),
        (b"\xff", "line 1: not valid JSON"),
        (b"[]", 'needs a "setup"'),
        (b'{"setup": "a", "calls": []}', 'one or more "calls"'),
        (b'{"setup": "a", "calls": [{"input_tokens": -1}]}', 'needs "input_tokens"'),
        (b'{"setup": "a", "calls": [{"input_tokens": 1}]}', 'needs "output_tokens"'),
        (b'{"setup": "a", "calls": [{"input_tokens": 1, "output_tokens": 1}]}', "more than 30"),
    ],
)
def test_the_benchmark_names_what_is_wrong_with_a_file(tmp_path, capsys, content, message):
    path = tmp_path / "runs.jsonl"
    if content is not None:
        path.write_bytes(content)
    assert benchmark.main([str(path)]) == 2
    assert message in capsys.readouterr().err
