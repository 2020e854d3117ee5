"""Densification strategies, and the default for each type on each kind of dataset."""

from collections.abc import Mapping
from dataclasses import fields, replace
from importlib import import_module
from typing import Any, TypeVar, cast, get_type_hints

from pydantic import TypeAdapter, ValidationError

from renderkit.errors import suggestion
from renderkit.scene.validate import error_message
from renderkit.train.config import OptionError
from renderkit.train.strategies.base import FineTuning, PresetStrategy, Strategy
from renderkit.train.strategies.image import WarmRestarts

_S = TypeVar("_S", bound=Strategy)

# Each is imported on first use, as `module:class`.
IMAGE_PRESETS = {
    "gaussians2d": "image:Gaussians2DStrategy",
    "gaussians3d": "billboard:Gaussians3DBillboard",
    "spheres": "billboard:SpheresBillboard",
    "points": "billboard:PointsBillboard",
    "mvp": "billboard:MVPBillboard",
    "hashgrid": "image:HashGridStrategy",
}
CAPTURE_PRESETS = {
    "gaussians3d": "split:SplitStrategy",
    "spheres": "capture:SpheresStrategy",
    "points": "capture:PointsStrategy",
    "mvp": "capture:MVPStrategy",
}
# Those that `fit.strategy.name` chooses between, for 3D Gaussians on a capture.
NAMED_PRESETS = {"split": "split:SplitStrategy", "mcmc": "capture:MCMCStrategy"}
# What a trained model changes of any default strategy, on an image and on a capture.
FINETUNING_ON_IMAGE = {"warmup_steps": FineTuning.warmup_steps}
FINETUNING_ON_CAPTURE = {key: getattr(FineTuning, key) for key in ("warmup_steps", "short_run_power", "hold")}

_DENSIFICATION_KEYS = (
    "densifications", "min_steps_per_densification", "densify_start", "densify_stop", "count_reached",
    "init_fraction", "init_min_count", "restarts", "stage_end",
)  # fmt: skip


def preset_strategy(type: str, *, on_image: bool, values: Mapping[str, Any] | None = None) -> PresetStrategy:
    """The strategy that initialises and densifies an object of this type. `values` are `fit.strategy`."""
    presets = IMAGE_PRESETS if on_image else CAPTURE_PRESETS
    if type not in presets:
        raise OptionError(("type",), f"cannot fit this data with {type!r}{suggestion(type, presets)}")
    if (name := (values or {}).get("name")) is None or presets[type] not in NAMED_PRESETS.values():
        return _load(presets[type])
    if (key := str(name).lower()) not in NAMED_PRESETS:
        raise OptionError(("strategy", "name"), f"unknown strategy {name!r}{suggestion(key, NAMED_PRESETS)}")
    return _load(NAMED_PRESETS[key])


def is_preset_for(strategy: Strategy | None, type: str, *, on_image: bool) -> bool:
    """Whether a strategy is, or derives from, one of those for this type and kind of dataset."""
    default = (IMAGE_PRESETS if on_image else CAPTURE_PRESETS).get(type)
    paths = NAMED_PRESETS.values() if default in NAMED_PRESETS.values() else filter(None, [default])
    return any(isinstance(strategy, _load(path).__class__) for path in paths)


def _load(path: str) -> PresetStrategy:
    module, _, name = path.partition(":")
    return cast(PresetStrategy, getattr(import_module(f"{__name__}.{module}"), name)())


def finetuning_strategy(*, on_image: bool) -> Strategy:
    """The strategy for a scene that keeps its primitives."""
    return WarmRestarts() if on_image else FineTuning()


def strategy_values(strategy: Strategy) -> dict[str, Any]:
    """The hyperparameters that are numbers, flags or text, by key."""
    values = {field.name: getattr(strategy, field.name) for field in fields(strategy)}
    unused = (*strategy.UNUSED, *(_DENSIFICATION_KEYS if type(strategy).densify is Strategy.densify else ()))
    name = {"name": strategy.ALIAS} if isinstance(strategy, PresetStrategy) and strategy.ALIAS else {}
    return name | {
        key: value
        for key, value in values.items()
        if isinstance(value, int | float | str) and key not in unused
    }


def check_strategy_instance(strategy: object) -> None:
    """Refuses a caller's class in place of its instance, defaults that it lost, and values out of range."""
    if isinstance(strategy, type):
        raise TypeError(f"strategy: {strategy.__name__} is a class; write {strategy.__name__}()")
    if isinstance(strategy, Strategy):
        kind = type(strategy)
        if lost := [
            one.name for one in fields(kind) if getattr(kind, one.name, one.default) is not one.default
        ]:
            raise TypeError(f"{kind.__name__}.{lost[0]}: needs an annotation, and its class `@dataclass`")
        values = strategy_values(strategy)
        configure_strategy(
            strategy, {key: values[key] for key in values if values[key] != getattr(kind, key, None)}
        )


def configure_strategy(strategy: _S, values: Mapping[str, Any] | None) -> _S:
    """The strategy with the values of `fit.strategy`, which are validated against its fields."""
    if not values:
        return strategy
    known, hints, changes = strategy_values(strategy), get_type_hints(type(strategy), include_extras=True), {}
    for key, value in values.items():
        if key not in known:
            hint = suggestion(key, known)
            if key == "name":
                hint = "; it is for 3D Gaussians on a capture, from scratch or with a `count`"
            elif "name" in known and key in strategy_values(_load(NAMED_PRESETS["mcmc"])):
                hint = "; it needs `fit.strategy.name: mcmc`"
            raise OptionError(("strategy", key), f"{type(strategy).__name__} has no such key{hint}")
        if key == "name":  # `preset_strategy` has heeded it
            if str(value).lower() != known[key]:
                raise OptionError(
                    ("strategy", key), f"is {value}, but the strategy is {type(strategy).__name__}"
                )
            continue
        try:
            changes[key] = TypeAdapter(hints[key]).validate_python(value)
        except ValidationError as error:
            raise OptionError(("strategy", key), error_message(dict(error.errors()[0]))) from None
    return replace(strategy, **changes)
