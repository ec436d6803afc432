import sys
from pathlib import Path

import numpy as np
import pytest
import rl_zoo3.enjoy
import rl_zoo3.train
from rl_zoo3.exp_manager import ExperimentManager
from stable_baselines3 import DQN
from stable_baselines3.common.vec_env import VecNormalize

from sb3_ext.zoo.agents import AGENTS
from sb3_ext.zoo.player import Player
from tests.agents import assert_same_weights
from tests.zoo.commands import every_algo, run, tiny


def folder(algo, number=1):
    return Path(f"logs/{algo}/CartPole-v1_{number}")


@every_algo
def test_train_enjoy_and_carry_on(algo, managers, capsys):
    flags = tiny(algo, learning_rate="lin_1e-3")
    run(f"train {flags} --save-freq 40 --save-replay-buffer --eval-freq 50 --eval-episodes 1 -P")
    first = managers[-1].model
    for which in ("", "--load-best", "--load-checkpoint 40"):
        run(f"enjoy --algo {algo} --env CartPole-v1 -f logs --no-render -n 20 --device cpu {which}")

    run(f"train {flags} -i {folder(algo)}/rl_model_80_steps.zip")
    resumed = managers[-1].model
    assert "Resuming at step 80 of 100" in capsys.readouterr().out
    assert resumed._total_timesteps == 100 <= resumed.num_timesteps

    run(f"train {flags} -i {folder(algo)}/CartPole-v1.zip -n 30")
    further = managers[-1].model
    assert further._total_timesteps == first.num_timesteps + 30
    assert further._n_updates > first._n_updates
    if algo != "reinforce":
        assert [path.name for path in folder(algo).glob("rl_model_replay*")] == ["rl_model_replay_buffer_80_steps.pkl"]
        assert (resumed.replay_buffer.size(), further.replay_buffer.size()) == (100, 130)


@pytest.mark.parametrize(("file", "n_steps"), [("rl_model_40_steps.zip", ""), ("CartPole-v1.zip", "-n 60")])
def test_a_trained_agent_neither_explores_anew_nor_learns_from_a_bare_buffer(file, n_steps, managers, recwarn):
    flags = tiny("per_dqn", exploration_fraction=0.3, exploration_final_eps=0.1)
    run(f"train {flags} --save-freq 40")
    before = AGENTS["per_dqn"].load(folder("per_dqn") / file)
    Path("spy.py").write_text(
        "from stable_baselines3.common.callbacks import BaseCallback\n"
        "class Spy(BaseCallback):\n"
        "    def _on_step(self):\n"
        "        assert abs(self.model.exploration_rate - 0.1) < 1e-9\n"
        "        return True\n"
    )
    run(f"train {flags} -i {folder('per_dqn') / file} {n_steps} --hyperparams callback:spy.Spy")
    assert managers[-1].model._n_updates - before._n_updates == 4


def test_an_old_checkpoint_does_not_get_the_final_buffer(managers):
    run(f"train {tiny('rainbow')} --save-freq 40 --save-replay-buffer")
    with pytest.warns(UserWarning, match="No replay buffer was loaded"):
        run(f"train {tiny('rainbow')} -i {folder('rainbow')}/rl_model_40_steps.zip")
    assert managers[-1].model.replay_buffer.size() == 60


def test_a_run_stopped_by_ctrl_c_is_saved_and_can_be_finished(managers):
    flags = f"{tiny('rainbow')} --env Interrupts-v0 --gym-packages tests.zoo.envs"
    run(f"train {flags} --seed 13 --save-replay-buffer")
    run(f"train {flags} -i logs/rainbow/Interrupts-v0_1/Interrupts-v0.zip")
    assert [manager.model.num_timesteps for manager in managers] == [49, 100]


def test_the_saved_network_overrules_the_config_but_not_the_command_line(build):
    run(f"train {tiny('rainbow')} --hyperparams dueling:False")
    flags = f"{tiny('rainbow', dueling=True, gamma=0.5, policy_kwargs=None)} -i {folder('rainbow')}/CartPole-v1.zip"
    model = build(flags).model
    assert (model.dueling, model.policy.net_arch, model.gamma) == (False, [8], 0.5)
    with pytest.raises(ValueError, match="cannot set dueling"):
        build(f"{flags} --hyperparams dueling:True")


@pytest.mark.parametrize("algo", ["rainbow", "reinforce"])
def test_a_checkpoint_brings_its_own_normalization(algo, build):
    flags = tiny(algo, normalize=True)
    run(f"train {flags} --save-freq 40")
    run(f"enjoy --algo {algo} --env CartPole-v1 -f logs --no-render -n 5")
    manager = build(f"{flags} -i {folder(algo)}/rl_model_40_steps.zip")
    env, evaluation = manager.model.env, manager.callbacks[-1].eval_env
    assert isinstance(env, VecNormalize) and round(env.obs_rms.count) == 41
    assert (env.training, env.norm_reward, evaluation.training, evaluation.norm_reward) == (True, True, False, False)


def test_enjoy_reserves_no_replay_memory(monkeypatch):
    run(f"train {tiny('rainbow', buffer_size=10**5)}")
    monkeypatch.setattr("sb3_ext.replay.storage.Storage.place", lambda *_, **__: pytest.fail("reserved"))
    run("enjoy --algo rainbow --env CartPole-v1 -f logs --no-render -n 5")


def test_enjoy_does_not_look_for_our_models_on_the_hub(monkeypatch, refusal):
    monkeypatch.setattr(rl_zoo3.enjoy, "download_from_hub", lambda **_: pytest.fail("tried to download"))
    assert "give -f the folder" in refusal("enjoy --algo rainbow --env CartPole-v1")


def test_a_stock_algorithm_trains_exactly_as_in_the_zoo(monkeypatch):
    flags = "--algo dqn --env CartPole-v1 -n 300 --seed 0 --verbose 0 --device cpu --eval-freq 100 --eval-episodes 1 "
    flags += "--hyperparams learning_starts:50 gradient_steps:2"
    run(f"train {flags}")
    monkeypatch.setattr(rl_zoo3.train, "ExperimentManager", ExperimentManager)
    monkeypatch.setattr(sys, "argv", ["train", *flags.split()])
    rl_zoo3.train.train()

    ours, theirs = (folder("dqn", number) for number in (1, 2))
    assert_same_weights(DQN.load(ours / "CartPole-v1.zip"), DQN.load(theirs / "CartPole-v1.zip"))
    np.testing.assert_array_equal(*(np.load(path / "evaluations.npz")["results"] for path in (ours, theirs)))
    assert (ours / "CartPole-v1/config.yml").read_text() == (theirs / "CartPole-v1/config.yml").read_text()


@pytest.mark.parametrize("repeated", ["--hyperparams n_timesteps:90", "-n 90"])
def test_repeating_the_first_runs_budget_finishes_that_run(repeated, managers):
    flags = f"{tiny('rainbow')} {repeated} --save-freq 30"
    run(f"train {flags}")
    for file in ("rl_model_60_steps.zip", "rl_model_90_steps.zip", "CartPole-v1.zip"):
        run(f"train {flags} -i {folder('rainbow')}/{file}")
    run(f"train {flags} -i {folder('rainbow', 4)}/rl_model_120_steps.zip")
    run(f"train {flags} -i {folder('rainbow')}/rl_model_60_steps.zip -n 10")
    assert [manager.model.num_timesteps for manager in managers] == [90, 90, 90, 180, 180, 70]


def test_a_model_is_never_given_other_statistics_than_its_own(refusal):
    flags, own = tiny("rainbow"), folder("rainbow") / "rl_model_vecnormalize_40_steps.pkl"
    checkpoint = f"train {flags} -i {folder('rainbow')}/rl_model_40_steps.zip"
    run(f"train {flags} --save-freq 40 --hyperparams normalize:yes")
    run("enjoy --algo rainbow --env CartPole-v1 -f logs --no-render -n 5 --load-checkpoint 40")
    assert round(Player._env.obs_rms.count) == 41
    run(checkpoint)
    assert (folder("rainbow", 2) / "CartPole-v1/vecnormalize.pkl").exists()
    assert "was trained with it" in refusal(f"{checkpoint} --hyperparams normalize:no")
    own.write_bytes(own.read_bytes()[:100])
    assert f"{own} is truncated" in refusal(checkpoint)
    own.unlink()
    for more in ("", "--hyperparams normalize:true"):
        assert f"{own} is missing" in refusal(f"{checkpoint} {more}")
    (folder("rainbow") / "CartPole-v1.zip").rename("alone.zip")
    assert "vecnormalize.pkl is missing" in refusal(f"train {flags} -i alone.zip")


def test_train_never_takes_a_folder_that_exists():
    for _ in range(2):
        run(f"train {tiny('rainbow')} -n 10 -f logs[1]")
    assert sorted(path.name for path in Path("logs[1]/rainbow").iterdir()) == ["CartPole-v1_1", "CartPole-v1_2"]


def test_logs_of_other_commands_are_not_written_over(refusal):
    run(f"train {tiny('rainbow')} -n 10")
    enjoy = f"enjoy --algo rainbow --env CartPole-v1 -f logs --no-render --reward-log {folder('rainbow')}"
    assert "would overwrite" in refusal(enjoy)
    Path("trials/trial_0").mkdir(parents=True)
    assert "another study" in refusal(f"train {tiny('rainbow')} -optimize --optimization-log-path trials")


def test_a_buffer_that_was_replaced_is_not_deleted():
    Path("swap.py").write_text(
        "from pathlib import Path\nfrom stable_baselines3.common.callbacks import BaseCallback\n"
        "class Swap(BaseCallback):\n"
        "    def _on_step(self):\n"
        "        for path in Path().rglob('*buffer_40_steps.pkl'):\n"
        "            path.write_text('mine')\n"
        "        return True\n"
    )
    run(f"train {tiny('rainbow', callback='swap.Swap')} --save-freq 40 --save-replay-buffer")
    assert (folder("rainbow") / "rl_model_replay_buffer_40_steps.pkl").read_text() == "mine"
