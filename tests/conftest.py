import hypothesis
import pytest
import torch

hypothesis.settings.register_profile(
    "treadle", derandomize=True, deadline=None, max_examples=30, database=None
)
hypothesis.settings.load_profile("treadle")

# The suite runs in as many processes as there are cores.
torch.set_num_threads(1)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
