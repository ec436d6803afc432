# Data-efficient Rainbow (van Hasselt et al. 2019), as in benchmarks/atari_100k.py.
atari:
  atari_vec_env: true
  policy: CnnPolicy
  n_timesteps: 100_000
  learning_rate: 1e-4
  buffer_size: 100_000
  learning_starts: 1600
  batch_size: 32
  train_freq: 1
  gradient_steps: 1
  n_steps: 20
  target_update_interval: 2000
  max_grad_norm: 10
  noisy_std: 0.1
  per_alpha: 0.5
  v_min: -10
  v_max: 10
  policy_kwargs:
    features_extractor_class: DataEfficientCNN
    optimizer_kwargs: {eps: 1.5e-4}
  # What the defaults add is off.
  normalize_observations: false
  normalize_returns: false
  layer_norm: false
  weight_averaging: 0
  cut_windows: false
  exploration_hold: 1
  slow_noise: false
