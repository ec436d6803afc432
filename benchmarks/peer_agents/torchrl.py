"""TorchRL's collector, buffers and losses: eager, compiled, or compiled inside CUDA graphs."""

import sys
from functools import partial
from importlib import import_module

import torch as th
from tensordict import TensorDictBase
from tensordict.nn import CudaGraphModule, TensorDictSequential
from torchrl.collectors import Collector
from torchrl.data import LazyTensorStorage, TensorDictPrioritizedReplayBuffer, TensorDictReplayBuffer
from torchrl.envs import GymEnv
from torchrl.envs.transforms import MultiStepTransform
from torchrl.modules import MLP, DistributionalQValueActor, EGreedyModule, NoisyLinear, QValueActor
from torchrl.modules.models import DuelingMlpDQNet
from torchrl.objectives import DistributionalDQNLoss, DQNLoss, HardUpdate

from peer_agents import ENV, GAMMA, N_ATOMS, PER_ALPHA, PER_BETA, V_MAX, V_MIN, Task, Work

# The collector also gives each step's action values, which would only slow the buffer down.
STORED = ("observation", "action", *(("next", key) for key in ("observation", "reward", "done", "terminated")))


def build_env(task: Task) -> GymEnv:
    env = GymEnv(ENV, categorical_action_encoding=True, device=task.device)
    env.set_seed(task.seed)
    return env


def build_actor(task: Task, env: GymEnv) -> QValueActor:
    n_inputs, n_actions = env.observation_spec["observation"].shape[0], env.action_spec.n
    rainbow = task.algorithm == "rainbow"
    layers = {"activation_class": th.nn.ReLU}
    if rainbow:
        # By default the noise is on only while collecting.
        layers |= {"layer_class": NoisyLinear, "layer_kwargs": {"use_exploration_type": False}}
    if task.dueling:
        *hidden, width = task.net_arch
        network = DuelingMlpDQNet(
            out_features=(N_ATOMS, n_actions) if rainbow else n_actions,
            out_features_value=(N_ATOMS, 1) if rainbow else 1,
            mlp_kwargs_feature={"in_features": n_inputs, "num_cells": hidden, "out_features": width, **layers},
            mlp_kwargs_output={"in_features": width, "depth": 0, "num_cells": [], **layers},
        )
    else:
        network = MLP(n_inputs, n_actions, num_cells=task.net_arch, **layers)
    if rainbow:
        return DistributionalQValueActor(network, th.linspace(V_MIN, V_MAX, N_ATOMS), spec=env.action_spec)
    return QValueActor(network, spec=env.action_spec)


def build_loss(task: Task, actor: QValueActor) -> DQNLoss | DistributionalDQNLoss:
    if task.algorithm == "rainbow":
        return DistributionalDQNLoss(actor, gamma=GAMMA)
    loss = DQNLoss(actor, loss_function="smooth_l1", double_dqn=task.algorithm == "per_dqn", action_space="categorical")
    loss.make_value_estimator(gamma=GAMMA)
    return loss


def build_buffer(task: Task) -> TensorDictReplayBuffer:
    kind = TensorDictReplayBuffer
    if task.prioritized:
        try:
            import_module("torchrl._torchrl")
        except ImportError:
            sys.exit(
                "TorchRL's prioritized replay needs its C++ extension, which does not load with torch "
                f"{th.__version__}. Build TorchRL from source, or install it with the torch that its wheel was built "
                "for and give --python torchrl=PATH."
            )
        # A tree on the GPU would need a build of TorchRL with CUDA.
        kind = partial(TensorDictPrioritizedReplayBuffer, alpha=PER_ALPHA, beta=PER_BETA, sampler_device="cpu")
    return kind(
        storage=LazyTensorStorage(task.buffer_size, device=task.device),
        batch_size=task.batch_size,
        transform=MultiStepTransform(task.n_steps, GAMMA) if task.n_steps > 1 else None,
    )


class Agent:
    def __init__(self, task: Task, compiled: bool = False, cuda_graphs: bool = False) -> None:
        th.manual_seed(task.seed)
        env = build_env(task)
        actor = build_actor(task, env).to(task.device)
        exploration = EGreedyModule(env.action_spec, task.epsilon, task.epsilon, device=task.device)
        self.task, self.buffer, self.loss = task, build_buffer(task), build_loss(task, actor).to(task.device)
        self.noisy_layers = [layer for layer in actor.modules() if isinstance(layer, NoisyLinear)]
        # The compiler cannot trace fused Adam, and does better with the plain one.
        self.adam = th.optim.Adam(
            self.loss.parameters(), task.learning_rate, fused=None if compiled else True, capturable=cuda_graphs
        )
        # Called only when a copy is due: its own count is in Python, which a CUDA graph would not advance.
        self.copy_target = HardUpdate(self.loss, value_network_update_interval=1).step
        self.update = th.compile(self._update) if compiled else self._update
        if cuda_graphs:
            self.update = CudaGraphModule(self.update, warmup=20)
        collector = partial(
            Collector,
            policy=TensorDictSequential(actor, exploration),
            frames_per_batch=task.train_freq,
            return_same_td=True,
            track_traj_ids=False,
            auto_register_policy_transforms=False,
            cudagraph_policy={"warmup": 20} if cuda_graphs else False,
        )
        # Compiling so small a policy can make it slower, so both kinds are on offer.
        self.rollouts = {False: iter(collector(env))}
        if compiled:
            self.rollouts[True] = iter(collector(build_env(task), compile_policy={"warmup": 1}))
        self.env_steps = self.updates = 0

    def _update(self, batch: TensorDictBase) -> th.Tensor:
        """Returns the new priorities, since a CUDA graph writes them to its own copy of the batch."""
        self.adam.zero_grad()
        self.loss(batch)["loss"].backward()
        self.adam.step()
        return batch["td_error"]

    def _train(self) -> None:
        batch = self.buffer.sample()
        if self.task.n_steps > 1:
            batch["steps_to_next_obs"] = batch["steps_to_next_obs"].view(-1, 1)  # the loss needs the rewards' shape
        for layer in self.noisy_layers:
            layer.reset_noise()
        priorities = self.update(batch)
        if self.task.prioritized:
            self.buffer.update_priority(batch["index"], priorities.view(-1))
        self.updates += 1
        if self.updates % self.task.updates_per_target == 0:
            self.copy_target()

    def learn(self, n_steps: int, compiled_policy: bool = False) -> None:
        for _ in range(n_steps // self.task.train_freq):
            rollout = next(self.rollouts[compiled_policy]).select(*STORED)
            # The n-step transform holds on to the last steps, which the collector is about to overwrite.
            self.buffer.extend(rollout.clone() if self.task.n_steps > 1 else rollout)
            self.env_steps += rollout.numel()
            if self.env_steps > self.task.learning_starts:
                for _ in range(self.task.gradient_steps):
                    self._train()

    def work(self) -> Work:
        return Work.from_adam(self.env_steps, self.adam)

    def describe(self) -> str:
        return self.task.device
