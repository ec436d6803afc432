"""Trains d3rlpy's agents, in an environment that has only d3rlpy: it needs an older Gymnasium than SB3 does.

It reads a JSON list of jobs from its input. Each job's network is saved as TorchScript, with its CPU time.
"""

import json
import sys
import time

import d3rlpy
import numpy as np
import torch as th


def train(agent: str, logs: str, seed: int, n_updates: int, out: str, settings: dict) -> None:
    """:param settings: ours. With its own, d3rlpy would not copy its target network once in so few updates."""
    d3rlpy.seed(seed)
    data = np.load(logs)
    observations, terminations = data["observations"].astype(np.float32), data["terminations"]
    dataset = d3rlpy.dataset.MDPDataset(
        observations,
        data["actions"],
        data["rewards"].astype(np.float32),
        terminations,
        data["truncations"] & ~terminations,
        action_space=d3rlpy.ActionSpace.DISCRETE,
        action_size=int(data["n_actions"]),
    )
    is_raw = "action_masks" in data
    shared = {
        "batch_size": settings["batch_size"],
        "learning_rate": settings["learning_rate"],
        "encoder_factory": d3rlpy.models.VectorEncoderFactory(settings["net_arch"]),
        "observation_scaler": d3rlpy.preprocessing.StandardObservationScaler() if is_raw else None,
    }
    if agent != "bc":
        if agent == "cql_quantiles":
            shared["q_func_factory"] = d3rlpy.models.QRQFunctionFactory(n_quantiles=settings["n_quantiles"])
        config = d3rlpy.algos.DiscreteCQLConfig(
            **shared,
            target_update_interval=settings["updates_per_target"],
            reward_scaler=d3rlpy.preprocessing.MultiplyRewardScaler(1 / data["rewards"].std()) if is_raw else None,
        )
    else:
        config = d3rlpy.algos.DiscreteBCConfig(**shared)
    model, clock = config.create(device="cpu"), []
    model.fit(
        dataset,
        n_updates,
        n_updates,
        logger_adapter=d3rlpy.logging.NoopAdapterFactory(),
        show_progress=False,
        callback=lambda *_: clock.append(time.process_time()),
    )

    def scores(batch: th.Tensor) -> th.Tensor:
        batch = model.observation_scaler.transform(batch) if is_raw else batch
        modules = model.impl.modules
        return modules.q_funcs[0](batch).q_value if agent != "bc" else modules.imitator(batch).logits

    model.impl.modules.freeze()
    rate = (n_updates - 1) / (clock[-1] - clock[0])
    th.jit.trace(scores, th.from_numpy(observations[:2])).save(out, _extra_files={"rate": str(rate)})


if __name__ == "__main__":
    th.set_num_threads(1)
    for job in json.load(sys.stdin):
        train(**job)
