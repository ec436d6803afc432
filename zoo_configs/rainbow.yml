# RainbowDQN. Settings that an entry leaves out keep the agent's defaults.

# Any other env. With no policy named, the one that suits the observations is used.
default:
  n_timesteps: 200_000

# The defaults suit these, so they have only a budget.
CartPole-v1:
  n_timesteps: 50_000
Acrobot-v1:
  n_timesteps: 100_000
LunarLander-v3:
  n_timesteps: 100_000

# With its defaults, Rainbow fails here on some seeds.
MountainCar-v0:
  n_timesteps: 120_000
  normalize: {norm_obs: true, norm_reward: false}
  learning_rate: lin_4e-3
  buffer_size: 100_000
  learning_starts: 1000
  train_freq: 4
  n_steps: 8
  target_update_interval: 1000
  exploration_initial_eps: 0.01
  exploration_final_eps: 0.01
  noisy_std: 0.1
  v_min: -100
  v_max: 0
  per_alpha: 0.2
  per_beta: 0.7
  per_eps: 1e-6
  max_grad_norm: 10
  policy_kwargs: {net_arch: [64, 64]}
  normalize_observations: false
  normalize_returns: false
  layer_norm: false
  weight_averaging: 0
  cut_windows: false
  exploration_hold: 1
  slow_noise: false

# The settings of benchmarks/minatar_scores.py.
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
  learning_starts: 5000
  per_alpha: 0.6
  per_beta: 0.4
  per_eps: 1e-6
  noisy_std: 0.5
  exploration_initial_eps: 0
  max_grad_norm: 10
  normalize_observations: false
  normalize_returns: false
  layer_norm: false
  weight_averaging: 0
  cut_windows: false
  exploration_hold: 1
  slow_noise: false
MinAtar/Asterix-v0: *minatar
MinAtar/Freeway-v0: *minatar
MinAtar/Seaquest-v0: *minatar
MinAtar/SpaceInvaders-v0: *minatar
MinAtar/Asterix-v1: *minatar
MinAtar/Breakout-v1: *minatar
MinAtar/Freeway-v1: *minatar
MinAtar/Seaquest-v1: *minatar
MinAtar/SpaceInvaders-v1: *minatar

# Hessel et al. 2018, for 200M frames.
atari:
  atari_vec_env: true
  policy: CnnPolicy
  n_timesteps: 50_000_000
  learning_rate: 6.25e-5
  buffer_size: 1_000_000
  learning_starts: 20_000
  batch_size: 32
  train_freq: 4
  gradient_steps: 1
  n_steps: 3
  target_update_interval: 8000
  max_grad_norm: 10
  noisy_std: 0.5
  per_alpha: 0.5
  per_beta: 0.4
  n_atoms: 51
  v_min: -10
  v_max: 10
  policy_kwargs:
    features_extractor_class: NatureConvolutions
    net_arch: [512]
    optimizer_kwargs: {eps: 1.5e-4}
  # What the defaults add is off.
  normalize_observations: false
  normalize_returns: false
  layer_norm: false
  weight_averaging: 0
  cut_windows: false
  exploration_hold: 1
  slow_noise: false
