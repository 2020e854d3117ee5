import pytest
import torch


@pytest.fixture
def one_thread():
    """Tiny fits gain nothing from more, and on busy cores the threads wait for each other."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)
