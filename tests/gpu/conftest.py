import pytest
import torch

from megac.models import load
from tests import real


@pytest.fixture(scope="session")
def llama():
    """The Llama-3.2-1B shape, with random weights."""
    return load.load_random(load.load_config(real.SHAPES / "llama-3.2-1b"), None, torch.device("cuda"))
