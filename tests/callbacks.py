"""A callback for tests that stop or watch a fit."""

from renderkit.train import Callback
from renderkit.train.start import Extensions


class AfterChunk(Callback):
    """Calls a function with the progress after each chunk of steps, and cuts no chunk short."""

    every = None

    def __init__(self, function):
        self.function = function

    def on_step(self, trainer, progress):
        self.function(progress)


def listening(function):
    """The `extensions` of `run_fit` that call a function after each chunk."""
    return Extensions([AfterChunk(function)] if function else [])
