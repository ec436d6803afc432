"""What a first script costs: default arguments, a new process and an empty compile cache, against stock DQN.

python benchmarks/first_run.py

The first table has the seconds of one ``learn``. The second has one update of a 50,000-step run, beside the time that
``torch.mm`` takes for its matrix products alone.
"""

import argparse
import json
import statistics
import timeit
from functools import partial
from typing import Any

import torch as th
from speed import PAIRS, in_fresh_process, timed
from stable_baselines3 import DQN
from stable_baselines3.common.callbacks import ConvertCallback

AGENTS: dict[str, Any] = {"stock": DQN, **{name: ours for name, (ours, _) in PAIRS.items()}}
N_UPDATES = 200


def products_of_an_update(model: Any) -> list[partial]:
    """The eager update's products, on new matrices of their sizes."""
    model.accelerate = "never"
    model.train(1, model.batch_size)
    with th.profiler.profile(record_shapes=True) as profile:
        model.train(1, model.batch_size)
    products = [event for event in profile.events() if event.name in ("aten::mm", "aten::addmm")]
    sizes = [[shape for shape in event.input_shapes if len(shape) == 2][-2:] for event in products]
    return [partial(th.mm, th.rand(left), th.rand(right), out=th.empty(left[0], right[1])) for left, right in sizes]


def time_update(agent: str, env: str) -> dict[str, Any]:
    th.set_num_threads(1)
    model = AGENTS[agent]("MlpPolicy", env, seed=0, device="cpu")
    model.learn(50_000, ConvertCallback(lambda *_: model.num_timesteps < 5000))
    path, update = model.plan.path, partial(model.train, N_UPDATES, model.batch_size)
    seconds = statistics.median(timeit.repeat(update, number=1, repeat=9)) / N_UPDATES
    products = products_of_an_update(model)
    alone = timeit.repeat(lambda: [product() for product in products], number=N_UPDATES, repeat=9)
    return {"path": path, "update": seconds, "products": statistics.median(alone) / N_UPDATES}


def time_learn(agent: str, env: str, n_steps: int) -> float:
    return timed(AGENTS[agent]("MlpPolicy", env, seed=0, device="cpu"), n_steps)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--env", default="CartPole-v1")
    parser.add_argument("--steps", nargs="*", type=int, default=[20_000, 50_000, 200_000])
    parser.add_argument("--worker", choices=AGENTS, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if agent := arguments.worker:
        env, steps = arguments.env, arguments.steps
        print(json.dumps(time_learn(agent, env, *steps) if steps else time_update(agent, env)))
        return

    def measure(agent: str, *steps: int) -> Any:
        return in_fresh_process(__file__, "--worker", agent, "--env", arguments.env, "--steps", *map(str, steps))

    print(f"| steps | {' | '.join(AGENTS)} |\n{'|---' * (len(AGENTS) + 1)}|")
    for n_steps in arguments.steps:
        stock, *ours = (measure(agent, n_steps) for agent in AGENTS)
        cells = [f"{seconds:.1f} s, {stock / seconds:.2f}×" for seconds in ours]
        print(f"| {n_steps:,} | {stock:.1f} s | {' | '.join(cells)} |", flush=True)

    print("\n| agent | path | update | its products | ratio |\n|---|---|---|---|---|")
    for agent in PAIRS:
        path, update, products = measure(agent).values()
        print(f"| {agent} | {path} | {update * 1e6:.0f} µs | {products * 1e6:.0f} µs | {update / products:.1f} |")


if __name__ == "__main__":
    main()
