import pytest

from sb3_ext.atari import make_atari_vec_env


@pytest.fixture
def make():
    """`make_atari_vec_env` on one thread, seeded by default, and closed after the test."""
    envs = []

    def _make(*args, **kwargs):
        envs.append(make_atari_vec_env(*args, **{"seed": 0, "n_threads": 1, **kwargs}))
        return envs[-1]

    yield _make
    for env in envs:
        env.close()
