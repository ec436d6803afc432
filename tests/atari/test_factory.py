import numpy as np
import pytest


@pytest.mark.parametrize(
    ("env_id", "message"),
    [
        ("ms_pacman", "did you mean 'MsPacman'"),
        ("CartPole-v1", "not an Atari id"),
        (None, "not an Atari id"),
        ("Pong-v4", "use 'PongNoFrameskip-v4'"),
    ],
)
def test_a_bad_id_is_refused_with_the_way_out(make, env_id, message):
    with pytest.raises(ValueError, match=f"env_id .*{message}"):
        make(env_id)


@pytest.mark.parametrize(
    "settings",
    [
        {"n_envs": 0},
        {"n_envs": 2.0},
        {"seed": -1},
        {"seed": True},
        {"training": "False"},
        {"clip_reward": 5},
        {"noop_max": -1},
        {"frame_skip": 0},
        {"max_pool": True, "frame_skip": 1},
        {"fire_reset": True},
        {"n_stack": 0},
        {"screen_size": 200},
        {"sticky_action_probability": 1},
        {"sticky_action_probability": "0.25"},
        {"max_episode_frames": 0},
        {"n_threads": 0},
        {"monitor_dir": __file__},
    ],
    ids=lambda settings: next(iter(settings)),
)
def test_a_bad_argument_is_refused_by_name_and_value(make, settings):
    name, value = next(iter(settings.items()))
    with pytest.raises(ValueError) as error:
        make("MsPacman", **settings)
    assert str(error.value).startswith(f"{name} ({value!r})")


def test_numpy_scalars_are_accepted(make):
    env = make("Pong", np.int64(2), seed=np.uint32(2**32 - 1), frame_skip=np.int64(2), n_threads=np.int64(1))
    assert env.reset().shape == (2, 4, 84, 84)


@pytest.mark.parametrize("training", [True, False])
def test_explicit_switches_override_training(make, training):
    env = make("MsPacman", training=training, clip_reward=False, terminal_on_life_loss=True)
    env.reset()
    total, done = 0, [False]
    while not done[0]:
        _, reward, done, (info,) = env.step(np.array([0]))
        total += reward[0]
    assert info["lives"] == 2
    assert total > 0 and total % 10 == 0
