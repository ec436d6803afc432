# Budgets alone, for sweeps of the agents' defaults.
default: {n_timesteps: 100_000}
CartPole-v1: {n_timesteps: 50_000}
