import json
from dataclasses import replace

import gymnasium as gym
import numpy as np
import pytest

from benchmarks.suite import TASKS, evaluate, experts
from benchmarks.suite.__main__ import main, parse, unfinished_runs
from benchmarks.suite.business import Battery, Inventory
from benchmarks.suite.evaluation import FIRST_SEED, evaluate_random, evaluate_script, measure_no_skill
from benchmarks.suite.report import report
from benchmarks.suite.runs import Run, append_result, read_results
from benchmarks.suite.tic_tac_toe import action_value


def test_a_third_of_the_tasks_is_set_aside():
    assert len(TASKS) == 18
    assert [name for name, task in TASKS.items() if task.set_aside] == [
        "cliff_walking",
        "blackjack",
        "umbrella",
        "discounting_chain",
        "dynamic_obstacles",
        "inventory",
    ]


@pytest.mark.parametrize("name", TASKS)
def test_the_stated_scores_are_what_the_scripts_get(name):
    task = TASKS[name]
    # Box2D's paths differ a little between machines.
    tolerance = 0.05 if name == "lunar_lander" else 0.002
    assert task.scale(measure_no_skill(task)) == pytest.approx(0, abs=tolerance)
    if task.expert:
        assert task.scale(evaluate_script(task.expert, task)) == pytest.approx(1, abs=tolerance)
    if task.idle_action is not None:
        assert evaluate_random(replace(task, episodes=5)) < task.no_skill


def test_the_solvers_expect_what_their_policies_earn():
    assert Battery.value(0, 0) == pytest.approx(TASKS["battery"].best, rel=0.02)
    assert Inventory.action_values(0)[Inventory.PALLET].max() == pytest.approx(TASKS["inventory"].best, rel=0.02)
    assert max(action_value((0,) * 9, cell) for cell in range(9)) == pytest.approx(TASKS["tic_tac_toe"].best, abs=0.03)


def test_a_score_is_the_mean_over_each_seeded_episode_once():
    task = replace(TASKS["taxi"], episodes=30)
    env, total = gym.make("Taxi-v4"), 0
    for seed in range(FIRST_SEED, FIRST_SEED + 30):
        observation, done = env.reset(seed=seed)[0], False
        while not done:
            observation, reward, done, _, _ = env.step(experts.toy_text(env, observation))
            total += reward
    assert evaluate_script(task.expert, task) == total / 30


def test_ppo_is_scored_through_its_normalizer_without_changing_it(monkeypatch):
    task = replace(TASKS["battery"], episodes=1)
    model, seen = Run("ppo", "battery", 0, 1).build(task.make()), []
    statistics = model.get_vec_normalize_env().obs_rms
    statistics.mean[0], statistics.var[0] = 12, 4
    monkeypatch.setattr(model, "predict", lambda batch, deterministic: (seen.append(batch[0, 0]) or [0], None))
    assert evaluate(model, task) == 0
    np.testing.assert_allclose(seen, (np.arange(24) - 12) / 2, atol=1e-5)


def result(agent, task, score, seed=1, steps=None, warnings=()):
    run = {"agent": agent, "task": task, "seed": seed, "steps": steps or TASKS[task].steps, "kwargs": {}}
    return {**run, "score": score, "cpu_seconds": 6, "warnings": warnings}


def test_runs_go_seed_by_seed_and_only_the_same_run_is_skipped(tmp_path):
    out = tmp_path / "results.jsonl"
    append_result(out, result("ppo", "taxi", 0))
    argv = ["--agents", "ppo", "--tasks", "taxi", "battery", "taxi", "--seeds", "1", "2", "--out", str(out)]
    assert [(run.seed, run.task) for run in unfinished_runs(parse(argv))] == [
        (1, "battery"),
        (2, "taxi"),
        (2, "battery"),
    ]
    assert len(unfinished_runs(parse([*argv, "--steps", "5"]))) == 4
    assert len(unfinished_runs(parse([*argv, "--kwargs", '{"gamma": 0.9}']))) == 4


def test_the_report_matches_a_table_worked_by_hand():
    text = report(
        [
            *(result("rainbow", "discounting_chain", score) for score in (1000, 1080, 1100)),
            result("rainbow", "cliff_walking", -5000, warnings=["no reward"]),
            result("rainbow", "cartpole", 490),
            result("ppo", "discounting_chain", 1100),
            result("ppo", "cartpole", 500),
            result("ppo", "cliff_walking", -13, steps=7),
        ]
    )
    assert "| task | steps | no skill | best | rainbow | ppo | ppo at 7 steps |" in text
    assert "| discounting_chain (set aside) | 10k | 1020 | 1100 | 0.75 (1080; 3) | 1.00 (1100; 1) |" in text
    assert "| mean over the tasks set aside | 0.38 (2 of 6 tasks) |" in text
    assert "| the worst task's median | 0.00 (cliff_walking) |" in text
    assert "| tasks level with or ahead of PPO | 50% (1 of 2) |  |  |" in text
    assert "| the median on cartpole reaches 490 | yes (1 of 1 seeds) |" in text
    assert "| runs that warned | 1 of 5 |" in text


def test_the_command_saves_a_run_and_outlives_one_that_fails(tmp_path, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    out = tmp_path / "results.jsonl"
    only_for_ppo = json.dumps({"n_steps": 8, "n_epochs": 1})
    argv = ["--agents", "rainbow", "ppo", "--tasks", "tic_tac_toe", "--seeds", "1", "--steps", "8"]
    with pytest.raises(SystemExit, match="1 runs failed"):
        main([*argv, "--kwargs", only_for_ppo, "--out", str(out)])
    (saved,) = read_results(out)
    assert (saved["agent"], saved["steps_taken"]) == ("ppo", 8)
    assert -1 <= saved["score"] <= 1
