"""Losses and measures of return distributions, as pure tensor functions. Knows no agent."""
