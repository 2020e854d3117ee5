import pytest
import torch

from renderkit.fitting import loop, runner


@pytest.fixture
def one_thread():
    """Tiny fits gain nothing from more, and on busy cores the threads wait for each other."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.fixture
def at_step_10(monkeypatch):
    """Has the next fit that gets so far call a function."""
    actions, report = [], runner._Run._report

    def reporting(self, progress):
        report(self, progress)
        if progress.step >= 10 and actions:
            actions.pop()()

    monkeypatch.setattr(loop, "BURST_SECONDS", 0)
    monkeypatch.setattr(runner._Run, "_report", reporting)
    return actions.append
