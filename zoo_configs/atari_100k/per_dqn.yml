# The settings of benchmarks/atari_100k.py. Use a *NoFrameskip-v4 id, since the benchmark has no sticky actions.
# They start from those of DrQ(ε) (Agarwal et al. 2021) in Dopamine, and need less than half of its arithmetic. Here:
# - there are half as many updates, at a learning rate of 2.5e-4 in place of 1e-4, and γ is 0.98 in place of 0.99;
# - the hidden layer has 256 units, which the dueling streams share;
# - the hidden layer is normalised, evaluation uses an average of the weights, and gradients are clipped;
# - 4 envs step together, and the target network is copied after 4 updates, not after each. It is then so close to the
#   online network that double targets would add nothing;
# - the convolutions have no padding, and the first weights are torch's, not Xavier's;
# - images are shifted, but their brightness gets no noise;
# - ε reaches 0.01 at step 4000, not at step 6600;
# - a game starts with random no-ops, and FIRE is pressed at the start of each life.
atari:
  atari_vec_env: true
  policy: CnnPolicy
  n_timesteps: 100_000
  n_envs: 4
  learning_rate: 2.5e-4
  gamma: 0.98
  buffer_size: 100_000
  learning_starts: 1600
  batch_size: 32
  train_freq: 1
  gradient_steps: 2
  n_steps: 10
  target_update_interval: 8
  double_q: false
  exploration_fraction: 0.04
  exploration_final_eps: 0.01
  per_mode: uniform
  td_loss: huber
  max_grad_norm: 10
  augment: true
  layer_norm: true
  weight_averaging: 2000
  policy_kwargs:
    features_extractor_class: NatureConvolutions
    net_arch: [256]
    dueling_streams: false
    optimizer_kwargs: {eps: 1.5e-4}
