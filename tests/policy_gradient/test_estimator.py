"""The update itself, against gradients and variances that can be enumerated."""

import io
import itertools

import numpy as np
import pytest
import torch as th
from stable_baselines3.common.env_util import make_vec_env

from sb3_ext.policy_gradient import REINFORCE, LinearSoftmaxPolicy, rollout
from sb3_ext.policy_gradient.baselines import BASELINES, Baseline
from tests.policy_gradient.envs import AnySpaces, Bandit, Fork, arms, weights

EVERY_BASELINE = [
    *({"baseline": name} for name in (*BASELINES, 2.5)),
    *(
        {"baseline": n, "optimal_baseline": True}
        for n, kind in BASELINES.items()
        if "optimal_baseline" in kind.arguments
    ),
]
FORK_THETA = [0.3, -0.2, 0.5, 0.0]
FORK_TRAJECTORIES = [(0,), (1, 0), (1, 1)]


def fork_features(states):
    return th.eye(4).reshape(2, 2, 4)[states]


def fork_probabilities(theta):
    first, second = theta.reshape(2, 2).softmax(dim=1)
    return th.stack([first[0], first[1] * second[0], first[1] * second[1]])


class Script:
    """Stands in for the agent's generator, with noise that forces given actions."""

    def __init__(self, actions):
        self.actions = iter(actions)

    def gumbel(self, size):
        return 100 * np.eye(2)[[next(self.actions)]]


def hold_still(model, theta):
    """Undo every policy step, so that only the baseline learns."""
    model.policy.theta.copy_(th.tensor(theta))

    def undo(*_):
        model.policy.theta.copy_(th.tensor(theta))

    return model.policy.optimizer.register_step_post_hook(undo)


@pytest.mark.parametrize("baseline", EVERY_BASELINE, ids=str)
@pytest.mark.parametrize(("returns", "gamma"), [("reward_to_go", 1.0), ("trajectory", 1.0), ("trajectory", 0.5)])
def test_the_expected_update_is_the_exact_gradient(returns, gamma, baseline):
    theta = th.tensor(FORK_THETA, requires_grad=True)
    probabilities = fork_probabilities(theta)
    (exact,) = th.autograd.grad(probabilities @ th.tensor([1.0, 0.5, 0.5 + 4 * gamma]), theta)

    policy_kwargs = {"features": fork_features, "optimizer_class": th.optim.SGD, "net_arch": []}
    settings = {"returns": returns, "gamma": gamma, "normalize_returns": False, "policy_kwargs": policy_kwargs}
    model = REINFORCE(LinearSoftmaxPolicy, Fork(), 0.1, n_episodes=2, seed=0, **settings, **baseline)
    hold_still(model, FORK_THETA)
    model.learn(12)
    assert (model.rollout_buffer.values != 0).all() == (baseline["baseline"] != "none")
    model.save(file := io.BytesIO())

    expected = th.zeros(4)
    for first, second in itertools.product(range(3), repeat=2):
        model = REINFORCE.load(file, Fork())
        model._random.generator = Script(FORK_TRAJECTORIES[first] + FORK_TRAJECTORIES[second])
        step = (model.learn(1).policy.theta - theta) / 0.1
        expected += probabilities[first] * probabilities[second] * step
    th.testing.assert_close(expected, exact, atol=1e-5, rtol=0)


def fitted_on_bandit(rewards, baseline):
    """A model whose baseline has learned under π = [0.75, 0.25]."""
    settings = {"policy_kwargs": {"features": arms(2), "net_arch": []}, "log_gradient_variance": True}
    model = REINFORCE(
        LinearSoftmaxPolicy, make_vec_env(lambda: Bandit(rewards), 20), 0.02, 200, seed=0, **settings, **baseline
    )
    hold_still(model, [np.log(3), 0])
    return model.learn(4000)


@pytest.mark.parametrize("kind", ["constant", "value"])
def test_the_optimal_baseline_is_not_the_mean_reward(kind):
    ordinary, optimal = (fitted_on_bandit((1.0, 0.0), {"baseline": kind, "optimal_baseline": o}) for o in (False, True))
    assert ordinary.rollout_buffer.values[0] == pytest.approx(0.75, abs=0.07)
    assert optimal.rollout_buffer.values[0] == pytest.approx(0.25, abs=0.07)


def test_logged_variance_is_the_known_one_and_falls_with_each_better_baseline():
    def variance(**baseline):
        return fitted_on_bandit((3.0, 2.0), baseline).logger.name_to_value["train/gradient_variance"]

    # g = ±(r − B)(1 − π(a)) [1, −1], so the total variance is 2 · 0.75 · 0.25 · (2.25 − B)².
    none = variance(baseline="none")
    assert none == pytest.approx(0.375 * 2.25**2, rel=0.2)
    assert variance(baseline=2.25) == pytest.approx(0, abs=1e-6)
    for kind in ("constant", "value"):
        assert 10 * variance(baseline=kind, optimal_baseline=True) < variance(baseline=kind) < none / 10


def test_the_optimal_constant_for_trajectories_weights_each_by_its_summed_score():
    settings = {"returns": "trajectory", "baseline": "constant", "optimal_baseline": True, "gamma": 1.0}
    model = REINFORCE(LinearSoftmaxPolicy, AnySpaces(), 0.0, 8, policy_kwargs={"features": arms(3)}, seed=0, **settings)
    buffer = model.learn(1).rollout_buffer
    bounds = np.flatnonzero(buffer.ends)[:-1] + 1
    norms = [(np.square((np.eye(3)[taken] - 1 / 3).sum(axis=0))).sum() for taken in np.split(buffer.actions, bounds)]
    totals = [rewards.sum() for rewards in np.split(buffer.rewards, bounds)]
    assert model.constant_baseline == pytest.approx(np.average(totals, weights=norms), rel=1e-5)


def test_the_policy_step_leaves_the_baseline_and_the_fit_leaves_the_policy():
    model = REINFORCE("MlpPolicy", AnySpaces(), n_episodes=4, vf_steps=2, seed=0)
    theta, moved = set(model.policy.actor_parameters()), []
    model.policy.optimizer.register_step_pre_hook(
        lambda *_: moved.append({name for name, p in model.policy.named_parameters() if p.grad is not None})
    )
    model.learn(1)
    rest = set(dict(model.policy.named_parameters())) - theta
    assert moved == [theta, rest, rest]


def test_one_episode_of_one_step_with_normalized_advantages_stays_finite():
    model = REINFORCE("MlpPolicy", Bandit(), n_episodes=1, normalize_advantage=True, seed=0).learn(5)
    assert np.isfinite(weights(model)).all()


def sgd_step(rewards, **settings):
    policy_kwargs = {"features": arms(2), "optimizer_class": th.optim.SGD}
    settings = {"baseline": "none", "normalize_returns": False, "policy_kwargs": policy_kwargs} | settings
    model = REINFORCE(LinearSoftmaxPolicy, Bandit(rewards), 1.0, 20, seed=0, **settings)
    model.policy.theta[0] = 1.0
    return model.learn(1).policy.theta - th.tensor([1.0, 0])


def test_normalized_advantages_do_not_depend_on_the_rewards_unit_or_offset():
    th.testing.assert_close(*(sgd_step(rewards, normalize_advantage=True) for rewards in [(1, 0), (150, 50)]))


def test_the_entropy_bonus_climbs_the_entropy():
    theta = th.tensor([1.0, 0], requires_grad=True)
    (gradient,) = th.autograd.grad(th.distributions.Categorical(logits=theta).entropy(), theta)
    th.testing.assert_close(sgd_step((0, 0), ent_coef=0.1), 0.1 * gradient)


def test_the_gradient_is_clipped():
    assert sgd_step((100, 0), max_grad_norm=0.5).norm().item() == pytest.approx(0.5)


def test_a_rollout_taken_in_pieces_gives_the_same_update(monkeypatch):
    def update():
        settings = {"optimal_baseline": True, "policy_kwargs": {"optimizer_class": th.optim.SGD}}
        return weights(REINFORCE("MlpPolicy", AnySpaces(), 0.1, 8, seed=0, **settings).learn(60))

    whole = update()
    monkeypatch.setattr(rollout, "_MAX_STEPS_AT_ONCE", 4)
    np.testing.assert_allclose(update(), whole, atol=1e-5)


@pytest.mark.parametrize("unit", [1e-3, 1e3])
def test_the_baseline_is_fitted_whatever_the_unit_of_reward(unit):
    model = REINFORCE("MlpPolicy", Bandit((unit, unit)), 3e-3, n_episodes=4, seed=0).learn(80)
    assert model.rollout_buffer.values[0] == pytest.approx(unit, rel=0.05)


def test_a_new_baseline_is_one_class_and_is_used_logged_checked_and_saved(monkeypatch):
    class MeanOfBest(Baseline):
        def constant(self):
            return self.means["best"].value

        def fit(self, rollout, weights):
            self.means["best"].update(rollout.buffer.returns.max(keepdims=True), n_episodes=1)
            return {"best": self.constant()}

    monkeypatch.setitem(BASELINES, "best", MeanOfBest)
    model = REINFORCE("MlpPolicy", Bandit((3.0, 1.0)), n_episodes=50, baseline="best", seed=0).learn(50)
    assert model.logger.name_to_value["train/best"] == 3
    model.save(file := io.BytesIO())
    assert set(REINFORCE.load(file, Bandit((3.0, 1.0))).learn(50).rollout_buffer.advantages) == {0, -2}
    with pytest.raises(ValueError, match=r"optimal_baseline .* baseline='best'"):
        REINFORCE("MlpPolicy", Bandit(), baseline="best", optimal_baseline=True)
