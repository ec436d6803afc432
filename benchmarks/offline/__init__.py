"""Learning from logs, beside d3rlpy and beside starting from nothing. ``python -m benchmarks.offline --help``"""
