"""Turns a trainer's options into a `Problem`: a strategy, and the parameter groups."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from renderkit.errors import InputError, suggestion
from renderkit.ranks import Ranks
from renderkit.scene.module import Scene, get_background, primitive_count
from renderkit.scene.schema import FitSpec
from renderkit.train.backend import Backend, Problem
from renderkit.train.config import STEPS_PER_SECOND, OptionError, with_defaults
from renderkit.train.data import Dataset
from renderkit.train.fused.gaussians2d import FusedGaussians2D
from renderkit.train.losses import LossTerms, WeightedLoss
from renderkit.train.param_groups import Groups
from renderkit.train.scene_params import SceneParams, select_parameters
from renderkit.train.scene_params.per_view import per_view_groups
from renderkit.train.strategies import (
    FINETUNING_ON_CAPTURE,
    FINETUNING_ON_IMAGE,
    configure_strategy,
    finetuning_strategy,
    is_preset_for,
    preset_strategy,
)
from renderkit.train.strategies.base import PresetStrategy, Strategy
from renderkit.train.surface_losses import (
    DepthLoss,
    Flatness,
    NormalConsistency,
    NormalLoss,
    PatchConsistency,
    SurfaceTerm,
)

# An estimator's maps are less exact than a sensor's.
_DEPTH_WEIGHTS, _NORMAL_WEIGHT = {"metric": 1.0, "relative": 0.3, "inverse": 0.3}, 0.05


def make_problem(
    scene: Scene,
    data: Dataset,
    config: FitSpec,
    losses: LossTerms | None,
    strategy: Strategy | None,
    ranks: Ranks,
) -> Problem:
    """Resolves the defaults, and refuses options that do not suit the scene or the data."""
    models = [model for _, model in scene.objects.items()]
    lone, count = models[0] if len(models) == 1 else None, primitive_count(scene)
    if config.count and not lone:
        raise OptionError(("count",), "is for a scene of one object; these objects keep their primitives")
    if config.count and config.count < count:
        raise OptionError(("count",), f"is less than the {count:,} primitives that the object has already")
    if config.refine and data.target:
        raise OptionError(("refine",), "is for a capture, and this target is an image")
    type = lone.spec.type if lone and (config.count or not data.target) else None
    config, grows = with_defaults(config, data, type, ranks.world_size), (config.count or 0) > count
    strategy = strategy or _default_strategy(scene, data, config, grows)
    strategy = strategy.for_geometry() if config.geometry else strategy
    strategy = configure_strategy(strategy.for_background(data, get_background(scene)), config.strategy)
    _check_strategy(strategy, scene, data, config, ranks)

    if "optimize" in config.model_fields_set:
        names = select_parameters(scene, data, config.optimize, densifies=grows)
    else:
        names = [name for name, array in scene.named_parameters() if array.requires_grad]
    groups = Groups()
    for name, model in scene.objects.items():
        for key, group in strategy.param_groups(model, data, config.count or model.count).items():
            if f"objects.{name}.{key}" in names:
                groups[f"objects.{name}.{key}"] = replace(group, activation=model.PARAMETERS[key].activation)
        if strategy.densifications and (animated := model.spec.key_animated_by_row()):
            raise OptionError(
                ("count",),
                f"densification replaces rows, and {name!r} has keyframes of `{animated}` by row",
            )
        if strategy.densifications and (
            frozen := [key for key in strategy.MODIFIES if f"objects.{name}.{key}" not in groups]
        ):
            raise OptionError(
                ("optimize",), f"leaves out {frozen[0]}, which densification to a `count` changes"
            )
    scene_params = SceneParams(scene, data, [name for name in names if name not in groups])
    groups |= scene_params.groups | per_view_groups(config.refine or (), data, len(data.train))
    if not groups:
        raise OptionError(("optimize",), "names no parameter")
    if "exposure" not in groups and config.optimize == ["*"] and (exposure := strategy.exposure_group(data)):
        groups["exposure"] = exposure
    groups = _override(_override(groups, "lr", config.lr), "lr_final_factor", config.lr_final_factor)
    loss = WeightedLoss(
        config.loss.model_dump() if losses is None else losses, data, _surface_terms(scene, data, config)
    )
    return Problem(scene, data, config, loss, strategy, groups, scene_params, ranks)


def _surface_terms(scene: Scene, data: Dataset, config: FitSpec) -> dict[SurfaceTerm, float]:
    """The terms of `fit.geometry`, and those of a capture's depth and normal maps."""
    terms: dict[SurfaceTerm, float] = {}
    has_gaussians = any(model.spec.type == "gaussians3d" for _, model in scene.objects.items())
    if geometry := config.geometry:
        if data.target or not has_gaussians:
            raise OptionError(
                ("geometry",), "is for 3D Gaussians on a capture, or on other views with cameras"
            )
        terms[Flatness()] = geometry.flatness / data.scene_scale
        terms[NormalConsistency(start=geometry.start)] = geometry.normal_consistency
        terms[PatchConsistency(start=geometry.start)] = geometry.patch_consistency
    if (capture := data.capture) and (kind := capture.depth_kind):
        terms[DepthLoss()] = _DEPTH_WEIGHTS[kind] if config.depth_weight is None else config.depth_weight
    if capture and any("normal" in view.targets for view in capture.train):
        default = _NORMAL_WEIGHT * has_gaussians  # the other types' normals cannot follow a map by themselves
        terms[NormalLoss()] = default if config.normal_weight is None else config.normal_weight
    return terms


def make_backend(problem: Problem) -> Backend:
    views = expected_views(problem.config, problem.data, problem.ranks)
    if problem.config.bpp:
        from renderkit.train.codec.backend import CodecBackend

        backend: Backend | None = CodecBackend(problem, views)
    else:
        backend = FusedGaussians2D.create(problem, views)
    if not backend:
        from renderkit.train.step import AdamBackend  # late, so that an image's fused fit starts sooner

        backend = AdamBackend(problem, views)
    if key := next(filter(backend.ignores, problem.config.strategy or ()), None):
        step = (
            "general step, which this fit takes"
            if backend.USES_GROUPS
            else "fused step, which has `fused_*` keys"
        )
        raise OptionError(("strategy", key), f"has no effect on the {step}")
    return backend


def expected_views(config: FitSpec, data: Dataset, ranks: Ranks) -> int | None:
    """How many views a fit will see in all. None for an image that only time limits."""
    if config.steps or data.target:
        return config.steps and config.steps * ranks.world_size
    return max(round((config.time or 0) * STEPS_PER_SECOND[data.device.type]), 1) * ranks.world_size


def lr_key(name: str) -> str:
    """The key under `fit.lr` for a parameter's dotted name: an array's own, `camera` or `transform`, say."""
    parts = name.split(".")
    return parts[2] if parts[0] == "objects" else parts[0] if parts[0] == "camera" else parts[-1]


def _default_strategy(scene: Scene, data: Dataset, config: FitSpec, grows: bool) -> Strategy:
    """The type's preset if there is a count to reach or to relocate within, and else one that fine-tunes."""
    if config.count:
        ((_, model),) = scene.objects.items()
        preset = preset_strategy(model.spec.type, on_image=bool(data.target), values=config.strategy)
        if not model.is_initial:
            trained: dict[str, Any] = FINETUNING_ON_IMAGE if data.target else FINETUNING_ON_CAPTURE
            preset = replace(preset.for_trained_model(), **trained)
        if grows:
            return preset
        if preset.can_densify(scene, model, data):  # an image's densification only adds
            return replace(preset, densifications=0) if data.target else preset
    return finetuning_strategy(on_image=bool(data.target))


def _check_strategy(strategy: Strategy, scene: Scene, data: Dataset, config: FitSpec, ranks: Ranks) -> None:
    """Refuses a preset for another type, and a count that the strategy cannot take the object to."""
    if strategy.densify_stop < strategy.densify_start:
        raise OptionError(("strategy", "densify_stop"), "must not be before `densify_start`")
    for _, model in scene.objects.items():
        can_densify = type(strategy).densify is not Strategy.densify
        if isinstance(strategy, PresetStrategy):
            if (
                not is_preset_for(strategy, model.spec.type, on_image=bool(data.target))
                or len(scene.objects) > 1
            ):
                raise InputError(
                    f"strategy: {type(strategy).__name__} is for one object of another type, or for other "
                    "data; leave it out, or derive from Strategy"
                )
            can_densify = strategy.can_densify(scene, model, data)
        if config.count and config.count > model.count:
            keeps = f"without a count, it keeps its {model.count:,} primitives"
            if not can_densify:
                why = ", which is not as a fit of this image would size and lay it out" * bool(
                    data.target and strategy.densifications
                )
                raise OptionError(
                    ("count",), f"{type(strategy).__name__} cannot densify this object{why}; {keeps}"
                )
            if not strategy.schedule(expected_views(config, data, ranks), config.count).starts:
                raise OptionError(
                    ("count",), f"the fit has no densifications, or too few steps for one; {keeps}"
                )


def _override(groups: Groups, field: str, values: Mapping[str, float] | None) -> Groups:
    keys = {name: lr_key(name) for name in groups}
    for key in values or ():
        if key not in keys.values():
            choices = dict.fromkeys(keys.values())
            raise OptionError((field, key), f"nothing of that name is optimised{suggestion(key, choices)}")
    return {
        name: replace(group, **{field: values[keys[name]]}) if values and keys[name] in values else group  # type: ignore[arg-type]
        for name, group in groups.items()
    }
