import pytest
from stable_baselines3.common.utils import set_random_seed


@pytest.fixture(autouse=True)
def seeded():
    """A model without a seed takes its weights and its noise from the global generators."""
    set_random_seed(0)
