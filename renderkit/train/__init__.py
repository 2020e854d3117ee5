"""Training: a `Trainer` optimises a scene to match a `Dataset`. docs/training.md is its manual.

The names are imported on first use, so that a command checks its input before it imports torch.
"""

from typing import TYPE_CHECKING

from renderkit.io.lazy import lazy_getattr

if TYPE_CHECKING:
    from renderkit.primitives.base import Primitive
    from renderkit.train.callbacks import Callback, EarlyStopping, HeldOutCurve, Progress, TensorBoard
    from renderkit.train.data import Dataset, TrainView
    from renderkit.train.init import initialize
    from renderkit.train.losses import L1, L2, SSIM, Loss, RenderOutput
    from renderkit.train.optim import ParamGroup
    from renderkit.train.strategies.base import DensifyResult, Strategy, TrainState
    from renderkit.train.strategies.capture import MCMCStrategy
    from renderkit.train.strategies.split import SplitStrategy
    from renderkit.train.surface_losses import (
        DepthLoss,
        Flatness,
        NormalConsistency,
        NormalLoss,
        PatchConsistency,
    )
    from renderkit.train.trainer import Trainer
else:
    _MODULES = (
        "data",
        "losses",
        "surface_losses",
        "optim",
        "callbacks",
        "strategies.base",
        "strategies.capture",
        "strategies.split",
        "init",
        "trainer",
    )
    __getattr__ = lazy_getattr(__name__, *(f"{__name__}.{module}" for module in _MODULES))

__all__ = [
    "L1",
    "L2",
    "SSIM",
    "Callback",
    "Dataset",
    "DensifyResult",
    "DepthLoss",
    "EarlyStopping",
    "Flatness",
    "HeldOutCurve",
    "Loss",
    "MCMCStrategy",
    "NormalConsistency",
    "NormalLoss",
    "ParamGroup",
    "PatchConsistency",
    "Primitive",
    "Progress",
    "RenderOutput",
    "SplitStrategy",
    "Strategy",
    "TensorBoard",
    "TrainState",
    "TrainView",
    "Trainer",
    "initialize",
]
