"""rl_zoo3 with our algorithms. Needs the ``zoo`` extra."""

from sb3_ext.zoo.errors import ZOO_MODULES, require_extra

__all__ = ["register"]


def register() -> None:
    """Make rl_zoo3's ``train()`` and ``enjoy()`` in this process behave as ``sb3-ext train`` and ``enjoy`` do.

    Adds ``per_dqn``, ``rainbow``, ``per_qrdqn`` and ``reinforce`` with their configs and search spaces, and MinAtar's
    env ids. This imports rl_zoo3, which replaces Gymnasium's ``TimeLimit`` for the whole process.
    """
    require_extra("sb3_ext.zoo", "zoo", *ZOO_MODULES)
    from sb3_ext.zoo.registration import register_all

    register_all()
