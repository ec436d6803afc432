# Beyond the Rainbow (Clark et al. 2024) for 200M frames, with the defaults of its authors' code. Use an ALE/*-v5 id,
# which has the sticky actions that they use. One difference: here ε falls linearly and then stays at 0.01, and there
# it decays exponentially and is turned off half way through.
atari:
  atari_vec_env: true
  env_kwargs: {terminal_on_life_loss: false}
  policy: CnnPolicy
  n_timesteps: 50_000_000
  n_envs: 64
  learning_rate: 1e-4
  gamma: 0.997
  buffer_size: 1_048_576
  learning_starts: 200_000
  batch_size: 256
  train_freq: 1
  gradient_steps: 1
  n_steps: 3
  # 500 updates
  target_update_interval: 32_000
  # 2M steps
  exploration_fraction: 0.04
  exploration_final_eps: 0.01
  max_grad_norm: 10
  head: implicit
  double_q: false
  munchausen: true
  munchausen_alpha: 0.9
  munchausen_tau: 0.03
  munchausen_clip: -1
  per_alpha: 0.2
  per_beta: 0.4
  per_final_beta: 0.4
  policy_kwargs:
    features_extractor_class: ImpalaCNN
    features_extractor_kwargs: {width: 2, spectral_norm: true}
    net_arch: [512]
    n_quantiles: 8
    # 0.005 / batch_size
    optimizer_kwargs: {eps: 1.953125e-5}
  # What the defaults add is off.
  normalize_observations: false
  normalize_returns: false
  layer_norm: false
  weight_averaging: 0
  cut_windows: false
  exploration_hold: 1
  slow_noise: false
  match_mean: false
