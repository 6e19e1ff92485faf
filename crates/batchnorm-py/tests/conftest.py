import pytest
import torch


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture
def x():
    """An input for a `Block`."""
    return torch.randn(3, 4, 5, dtype=torch.float64)
