# PrioritizedQRDQN. Settings that an entry leaves out keep the agent's defaults.

# Any other env. With no policy named, the one that suits the observations is used.
default:
  n_timesteps: 200_000

# The defaults suit these, so they have only a budget.
CartPole-v1:
  n_timesteps: 50_000
Acrobot-v1:
  n_timesteps: 100_000
MountainCar-v0:
  n_timesteps: 120_000
LunarLander-v3:
  n_timesteps: 100_000

# The settings of rainbow.yml, with 32 quantiles.
MinAtar/Breakout-v0: &minatar
  policy: CnnPolicy
  n_timesteps: 1_000_000
  n_envs: 24
  # Some games never end once they are played well.
  env_kwargs: {max_episode_steps: 10_000}
  learning_rate: lin_1e-3_5e-5
  buffer_size: 100_000
  batch_size: 64
  train_freq: 1
  gradient_steps: 1
  target_update_interval: 4000
  policy_kwargs: {n_quantiles: 32, optimizer_kwargs: {eps: 1.5625e-4}}
  learning_starts: 5000
  per_alpha: 0.6
  per_beta: 0.4
  per_eps: 1e-6
  exploration_fraction: 0.1
  double_q: false
  dueling: false
  normalize_observations: false
  normalize_returns: false
  layer_norm: false
  weight_averaging: 0
  cut_windows: false
  exploration_hold: 1
  match_mean: false
MinAtar/Asterix-v0: *minatar
MinAtar/Freeway-v0: *minatar
MinAtar/Seaquest-v0: *minatar
MinAtar/SpaceInvaders-v0: *minatar
MinAtar/Asterix-v1: *minatar
MinAtar/Breakout-v1: *minatar
MinAtar/Freeway-v1: *minatar
MinAtar/Seaquest-v1: *minatar
MinAtar/SpaceInvaders-v1: *minatar

# QR-DQN (Dabney et al. 2018) for 200M frames, with the priorities and n-step returns of Hessel et al. 2018.
atari:
  atari_vec_env: true
  policy: CnnPolicy
  n_timesteps: 50_000_000
  learning_rate: 5e-5
  buffer_size: 1_000_000
  learning_starts: 50_000
  batch_size: 32
  train_freq: 4
  gradient_steps: 1
  n_steps: 3
  target_update_interval: 10_000
  exploration_fraction: 0.02
  exploration_final_eps: 0.01
  kappa: 1
  per_alpha: 0.5
  per_beta: 0.4
  policy_kwargs:
    n_quantiles: 200
    optimizer_kwargs: {eps: 3.125e-4}
  # What the defaults add is off.
  normalize_observations: false
  normalize_returns: false
  layer_norm: false
  weight_averaging: 0
  cut_windows: false
  exploration_hold: 1
  match_mean: false
