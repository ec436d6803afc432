"""Eighteen quick tasks for judging default arguments. ``python -m benchmarks.suite --help`` runs them.

To tune, train on the tasks that are not ``set_aside``::

    task = TASKS["cartpole"]
    model = RainbowDQN(task.policy, task.make(), seed=1).learn(task.steps)
    print(task.scale(evaluate(model, task)))
"""

from benchmarks.suite.evaluation import evaluate
from benchmarks.suite.task import Task
from benchmarks.suite.tasks import TASKS

__all__ = ["TASKS", "Task", "evaluate"]
