"""Makes the `Trainer` of a fit that has been set up, on a scene that is initialised if it has no values."""

import math
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch

from renderkit.io.images.buffer import ImageBuffer
from renderkit.ranks import Ranks
from renderkit.scene.module import primitive_count
from renderkit.train.config import OptionError
from renderkit.train.data import Dataset
from renderkit.train.init import initialize_scene, initializer_for
from renderkit.train.losses import Loss
from renderkit.train.problem import expected_views, lr_key
from renderkit.train.run.results import stored_corrections
from renderkit.train.run.stored import StoredRun
from renderkit.train.scene_params import is_selected
from renderkit.train.setup import Setup
from renderkit.train.strategies import (
    FINETUNING_ON_IMAGE,
    configure_strategy,
    strategy_values,
)
from renderkit.train.strategies.base import PresetStrategy, Strategy
from renderkit.train.target_image import MaskedImage
from renderkit.train.trainer import Trainer

_WARM_UP_SIDE, _WARM_UP_COUNT, _WARM_UP_BITS = 256, 12_000, 300_000
_warm: set[object] = set()


@dataclass(frozen=True)
class Extensions:
    """What a caller adds to a fit in Python, and no scene file can hold."""

    callbacks: Sequence[Any] = ()
    losses: dict[Loss, float] = field(default_factory=dict)
    """The caller's own terms. With any, a built-in term counts only if `fit.loss` names it."""
    strategy: Strategy | None = None
    tensorboard: bool = False

    @property
    def has_code(self) -> bool:
        return bool(self.callbacks or self.losses or self.strategy)


def make_trainer(setup: Setup, extensions: Extensions, ranks: Ranks) -> Trainer:
    """Initialises the scene if it has no values, and prepares its trainer."""
    config, data, scene, strategy = setup.config, setup.data, setup.scene, extensions.strategy
    if config.bpp:
        ((name, spec),), strategy = setup.source.spec.objects.items(), _codec_strategy(extensions)
        scene = initialize_scene(name, spec, data, config, strategy, config.steps, None)
    elif not scene:
        ((name, spec),) = setup.source.spec.objects.items()
        initializer = initializer_for(spec.type, data, strategy, config.strategy)
        initializer = initializer.for_background(data, setup.background)
        if not all(is_selected(f"objects.{name}.{key}", config.optimize) for key in initializer.MODIFIES):
            initializer = replace(initializer, densifications=0)  # it would change what is frozen
        if strategy is None or isinstance(strategy, type(initializer)):
            strategy, initializer = initializer, configure_strategy(initializer, config.strategy)
        elif type(strategy).densify is Strategy.densify:
            initializer = replace(initializer, densifications=0)
        views = expected_views(config, data, ranks)
        scene = initialize_scene(name, spec, data, config, initializer, views, setup.background)
        if not initializer.schedule(views, config.count or 0).starts:  # MVP's sheet may have fewer tiles
            config = config.model_copy(update={"count": primitive_count(scene)})
    elif key := next(filter(_is_for_initialization, config.strategy or ()), None):
        raise OptionError(("strategy", key), "is for a fit from scratch, and this scene has values")
    elif setup.init and data.target and not strategy:  # any other scene on an image is a rough guess
        config = config.model_copy(update={"strategy": {**FINETUNING_ON_IMAGE, **(config.strategy or {})}})
    losses: dict[Any, float] = {**config.loss.model_dump(), **extensions.losses}
    trainer = Trainer(
        scene,
        data,
        losses=losses,
        strategy=strategy,
        callbacks=extensions.callbacks,
        config=config,
        ranks=ranks,
    )
    if setup.init and config.refine:
        _load_corrections(trainer, StoredRun(setup.init))
    return trainer


def _codec_strategy(extensions: Extensions) -> PresetStrategy:
    from renderkit.train.codec.strategy import CodecStrategy

    if extensions.losses or extensions.strategy:
        raise OptionError(("bpp",), "has its own loss and strategy, whose values `strategy` takes as a dict")
    return CodecStrategy()


def used_hyperparameters(trainer: Trainer, setup: Setup) -> dict[str, Any]:
    """The values of `fit.strategy`, `fit.lr` and `fit.lr_final_factor` that had a part in the fit."""
    backend, groups = trainer.backend, trainer.problem.groups
    used = {
        "strategy": {
            key: value
            for key, value in strategy_values(backend.strategy).items()
            if not (backend.ignores(key) or (setup.scene and _is_for_initialization(key)))
        }
    }
    for key in ("lr", "lr_final_factor") if backend.USES_GROUPS else ():
        used[key] = {lr_key(name): getattr(group, key) for name, group in groups.items()}
    return used


def _is_for_initialization(key: str) -> bool:
    return key.startswith("init_")


@torch.no_grad()
def _load_corrections(trainer: Trainer, stored: StoredRun) -> None:
    """Starts each view's pose and exposure where the run that is extended left them."""
    capture = trainer.data.require_capture()
    if not stored.settings.get("refine"):
        return
    if not (deltas := stored_corrections(stored, capture.train, capture)):
        warnings.warn(f"{stored.path}: has no corrections for these photos, so they start anew", stacklevel=2)
        return
    for kind in trainer.config.refine or ():
        trainer.backend.deltas[kind].copy_(torch.stack([getattr(delta, kind) for delta in deltas]))


def warm_up_kernels(setup: Setup, extensions: Extensions) -> None:
    """Runs a tiny fit of the same kind as an image's once, because CUDA loads each kernel on first use."""
    if setup.scene or not (target := setup.data.target) or extensions.losses or extensions.strategy:
        return
    types = tuple(spec.type for spec in setup.source.spec.objects.values())
    kind = (
        types,
        setup.data.device,
        len(target.pixels),
        target.mask is None,
        str(setup.config.loss),
        not setup.config.bpp,
    )
    if kind in _warm:
        return
    _warm.add(kind)
    corner = ImageBuffer(
        np.ascontiguousarray(target.source.image.pixels[:_WARM_UP_SIDE, :_WARM_UP_SIDE]),
        is_float=target.source.image.is_float,
    )
    weights = None if target.mask is None else np.ones(corner.size[::-1], np.float32)
    data = Dataset.from_target(MaskedImage(corner, weights), setup.data.device)
    size = {"bpp": _WARM_UP_BITS / math.prod(corner.size)} if setup.config.bpp else {"count": _WARM_UP_COUNT}
    config = setup.config.model_copy(update={**size, "steps": None, "time": 1.0})
    backend = make_trainer(replace(setup, data=data, config=config), Extensions(), Ranks()).backend
    torch.stack([losses for losses, _ in backend.advance(np.linspace(0.1, 0.9, 4), (1, 4))]).tolist()
