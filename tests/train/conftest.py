import pytest
import torch

from renderkit.train import trainer
from renderkit.train.run.callbacks import ViewerLink


@pytest.fixture
def one_thread():
    """Tiny fits gain nothing from more, and on busy cores the threads wait for each other."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.fixture
def at_step_10(monkeypatch):
    """Has the next fit with a run folder that gets so far call a function."""
    actions = []

    def on_step(self, _, progress):
        if progress.step >= 10 and actions:
            actions.pop()()

    monkeypatch.setattr(trainer, "CHUNK_SECONDS", 0)
    monkeypatch.setattr(ViewerLink, "on_step", on_step)
    return actions.append
