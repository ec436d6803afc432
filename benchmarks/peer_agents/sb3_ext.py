"""Our agents, accelerated, through ``learn()``."""

from typing import Any

from peer_agents import ENV, N_ATOMS, N_QUANTILES, PER_ALPHA, PER_BETA, V_MAX, V_MIN, Task, Work
from sb3_ext import AS_PUBLISHED, DoubleDuelingPERDQN, PrioritizedQRDQN, RainbowDQN

PRIORITIZED = {"per_alpha": PER_ALPHA, "per_beta": PER_BETA, "per_final_beta": PER_BETA}
ALGORITHMS: dict[str, tuple[type, dict[str, Any]]] = {
    "dqn": (DoubleDuelingPERDQN, {"per_mode": "uniform", "double_q": False, "td_loss": "huber"}),
    "per_dqn": (DoubleDuelingPERDQN, PRIORITIZED | {"td_loss": "huber"}),
    "rainbow": (RainbowDQN, PRIORITIZED | {"n_atoms": N_ATOMS, "v_min": V_MIN, "v_max": V_MAX}),
    # Tianshou's QR-DQN always has double targets.
    "per_qrdqn": (PrioritizedQRDQN, PRIORITIZED | {"double_q": True}),
}


class Agent:
    def __init__(self, task: Task) -> None:
        algorithm, switches = ALGORITHMS[task.algorithm]
        head = {"n_quantiles": N_QUANTILES} if task.algorithm == "per_qrdqn" else {}
        self.model = algorithm(
            "MlpPolicy",
            ENV,
            **task.sb3_arguments(),
            policy_kwargs={"net_arch": task.net_arch, **head},
            dueling=task.dueling,
            device=task.device,
            accelerate="always",
            **AS_PUBLISHED | switches,
        )

    def learn(self, n_steps: int) -> None:
        self.model.learn(n_steps, reset_num_timesteps=False)

    def work(self) -> Work:
        return Work.from_adam(self.model.num_timesteps, self.model.policy.optimizer)

    def describe(self) -> str:
        return f"{self.model.device.type}, {self.model.plan.path}"
