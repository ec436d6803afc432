"""Checks the arguments and assembles the Atari environment."""

import os
from numbers import Real

from stable_baselines3.common.vec_env import VecEnv, VecMonitor

from sb3_ext.arguments import require_choice, require_integer
from sb3_ext.atari.ids import atari_spec
from sb3_ext.atari.learning_signal import VecLearningSignal
from sb3_ext.atari.vec_env import INT32_RANGE, SCREEN_WIDTH, AtariVecEnv


def make_atari_vec_env(
    env_id: str,
    n_envs: int = 1,
    seed: int | None = None,
    training: bool = True,
    *,
    monitor_dir: str | os.PathLike[str] | None = None,
    terminal_on_life_loss: bool | None = None,
    clip_reward: bool | None = None,
    noop_max: int = 30,
    frame_skip: int = 4,
    max_pool: bool | None = None,
    fire_reset: bool | None = None,
    n_stack: int = 4,
    screen_size: int = 84,
    sticky_action_probability: float | None = None,
    full_action_space: bool = False,
    max_episode_frames: int = 108_000,
    color_render: bool = False,
    n_threads: int | None = None,
) -> VecEnv:
    """Make a ``VecEnv`` of one Atari game, ready for ``"CnnPolicy"``.

    Observations are grey uint8 stacks ``(n_stack, screen_size, screen_size)``, oldest frame first.
    ``info["episode"]``, and so every log and evaluation, holds the raw score of a whole game.

    :param env_id: ``"Pong"`` or ``"PongNoFrameskip-v4"`` (no sticky actions), or ``"ALE/Pong-v5"`` (0.25)
    :param n_envs: games played at once
    :param seed: game ``i`` gets ``seed + i`` at the first reset; ``None`` draws one from NumPy's global generator
    :param training: the default of ``terminal_on_life_loss`` and ``clip_reward``
    :param monitor_dir: a folder, created if need be, for a Monitor file with the games of all envs
    :param terminal_on_life_loss: a lost life ends the episode, though not the game
    :param clip_reward: give the sign of each reward
    :param noop_max: a game starts with 0 to this many frames without input
    :param frame_skip: emulator frames in a step, whatever the id
    :param max_pool: observe the maximum of a step's last two frames; by default whenever it has two
    :param fire_reset: play FIRE in place of the first action of each game and life; by default if the game has FIRE
    :param n_stack: frames in an observation
    :param screen_size: height and width of a frame
    :param sticky_action_probability: chance that a frame repeats the previous frame's action; by default the id's
    :param full_action_space: all 18 actions instead of those the game uses
    :param max_episode_frames: a game is truncated by the step that reaches this many emulator frames
    :param color_render: render the 210×160 colour screen, which emulates each game twice, instead of the agent's view
    :param n_threads: the most emulator threads to use; by default one for each env, up to the number of cores
    """
    spec = atari_spec(env_id)
    require_integer("n_envs", n_envs, 1)
    require_integer("frame_skip", frame_skip, 1)
    _require_integer_between("max_episode_frames", max_episode_frames, 1, INT32_RANGE // 2)
    _require_integer_between("noop_max", noop_max, 0, INT32_RANGE // 2)
    _require_integer_between("screen_size", screen_size, 1, SCREEN_WIDTH)
    # SB3 takes the shortest axis of an image for its channels.
    _require_integer_between("n_stack", n_stack, 1, screen_size)
    if seed is not None:
        require_integer("seed", seed, 0)
    if n_threads is not None:
        require_integer("n_threads", n_threads, 1)
    require_choice("training", training, (True, False))
    require_choice("full_action_space", full_action_space, (True, False))
    require_choice("color_render", color_render, (True, False))
    require_choice("terminal_on_life_loss", terminal_on_life_loss, (None, True, False))
    require_choice("clip_reward", clip_reward, (None, True, False))
    require_choice("max_pool", max_pool, (None, True, False))
    require_choice("fire_reset", fire_reset, (None, True, False))
    if max_pool and frame_skip == 1:
        raise ValueError("max_pool (True) needs two frames in a step, and frame_skip is 1; leave max_pool unset")
    if sticky_action_probability is None:
        sticky_action_probability = spec.kwargs["repeat_action_probability"]
    if not (isinstance(sticky_action_probability, Real) and 0 <= float(sticky_action_probability) < 1):
        raise ValueError(
            f"sticky_action_probability ({sticky_action_probability!r}) must be at least 0 and below 1; "
            "leave it unset to follow the id"
        )
    if not isinstance(monitor_dir, str | os.PathLike | None) or (monitor_dir and os.path.isfile(monitor_dir)):
        raise ValueError(f"monitor_dir ({monitor_dir!r}) must be the path of a folder, or None for no Monitor file")

    games = AtariVecEnv(
        spec,
        int(n_envs),
        noop_max=int(noop_max),
        frame_skip=int(frame_skip),
        max_pool=bool(frame_skip > 1 if max_pool is None else max_pool),
        fire_reset=fire_reset,
        n_stack=int(n_stack),
        screen_size=int(screen_size),
        sticky_action_probability=float(sticky_action_probability),
        full_action_space=bool(full_action_space),
        max_episode_frames=max_episode_frames,
        color_render=color_render,
        n_threads=n_threads,
    )
    if seed is not None:
        games.seed(int(seed))
        games.action_space.seed(int(seed))
    # VecMonitor's writer creates the folder, and adds ".monitor.csv" to the name.
    monitor_file = None if monitor_dir is None else os.path.join(monitor_dir, "0")
    # Evaluation gets the last wrapper too: EvalCallback expects the same layers as in training.
    return VecLearningSignal(
        VecMonitor(games, monitor_file),
        terminal_on_life_loss=training if terminal_on_life_loss is None else terminal_on_life_loss,
        clip_reward=training if clip_reward is None else clip_reward,
    )


def _require_integer_between(name: str, value: int, minimum: int, maximum: int) -> None:
    require_integer(name, value, minimum)
    if value > maximum:
        raise ValueError(f"{name} ({value!r}) must be at most {maximum}")
