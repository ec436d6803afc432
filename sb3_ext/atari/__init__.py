"""Atari games as a Stable-Baselines3 ``VecEnv``, on ale-py's threaded emulators."""

from importlib.util import find_spec

if find_spec("ale_py") is None:
    raise ModuleNotFoundError("sb3_ext.atari needs ale-py: pip install 'sb3-ext[atari]'", name="ale_py")

from sb3_ext.atari.factory import make_atari_vec_env

__all__ = ["make_atari_vec_env"]
