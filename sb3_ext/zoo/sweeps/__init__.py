"""Running each algorithm on each env with each seed, on this machine or a cluster."""
