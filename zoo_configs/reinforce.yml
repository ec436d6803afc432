# REINFORCE. Settings that an entry leaves out keep the agent's defaults.

# Any other env. With no policy named, the one that suits the observations is used.
default:
  n_timesteps: 1_000_000

CartPole-v1:
  policy: MlpPolicy
  n_timesteps: 150_000

Acrobot-v1:
  policy: MlpPolicy
  n_timesteps: 500_000

LunarLander-v3:
  policy: MlpPolicy
  n_timesteps: 1_000_000

Pendulum-v1:
  policy: MlpPolicy
  n_timesteps: 1_000_000

InvertedPendulum-v5:
  policy: MlpPolicy
  n_timesteps: 300_000

# A starting point for harder continuous tasks; not tuned.
LunarLanderContinuous-v3: &continuous
  policy: MlpPolicy
  n_timesteps: 1_000_000
  normalize: true
  normalize_advantage: true
  learning_rate: lin_3e-3
BipedalWalker-v3: *continuous
InvertedDoublePendulum-v5: *continuous
Reacher-v5: *continuous
Hopper-v5: *continuous
HalfCheetah-v5: *continuous
Walker2d-v5: *continuous
