"""Reads all that a described fit names: its dataset, and its scene if that has values."""

import warnings
import zlib
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from renderkit.errors import InputError
from renderkit.geometry.sim3 import Similarity
from renderkit.io.images.buffer import ImageBuffer
from renderkit.io.images.profiles import same_color_space, to_srgb
from renderkit.io.images.reader import ImageReader, read_image
from renderkit.primitives.schema2d import Object2DSpec
from renderkit.scene.build import build_scene
from renderkit.scene.color import convert_to_srgb
from renderkit.scene.module import (
    Scene,
    get_color_space,
    get_to_capture,
    resize,
    set_background,
    set_to_capture,
)
from renderkit.scene.schema import DEFAULT_SIZE, FitSpec
from renderkit.scene.source import SceneSource
from renderkit.train.config import (
    DEFAULT_SH_DEGREE,
    capture_of,
    default_count,
    needs_initialization,
    with_defaults,
)
from renderkit.train.data import Dataset
from renderkit.train.init import adopt_color_space, align, match_channels_to, set_sh_degree
from renderkit.train.run.checkpoint import Checkpoint, checksum_arrays
from renderkit.train.strategies import preset_strategy
from renderkit.train.target_image import MaskedImage, apply_mask


@dataclass(frozen=True)
class Setup:
    """A fit's inputs on their device."""

    source: SceneSource
    config: FitSpec
    """The options, with the defaults filled in."""
    data: Dataset
    scene: Scene | None
    """None if it is to be initialised from the data."""
    background: list[float] | None
    inputs: tuple[Path, ...]
    """The files of the target."""
    target_fingerprint: int
    fingerprint: int
    """The checksum by which a checkpoint knows the target, the mask, the camera and the start values."""
    init: Path | None = None
    """The model of `--init`."""
    poses: dict[str, Any] | None = None
    """The summary of posing, if the target is a video or photos without poses."""


def set_up(
    target: Path | ImageBuffer,
    source: SceneSource,
    device: torch.device,
    *,
    mask: ImageBuffer | None = None,
    read: ImageReader = read_image,
    checkpoint: Checkpoint | None = None,
    ranks: int = 1,
    init: Path | None = None,
    poses: dict[str, Any] | None = None,
) -> Setup:
    """`mask` stands in for the scene's, `read` decodes a target image, and `poses` names a posed capture."""
    legacy = checkpoint if checkpoint and checkpoint.is_legacy else None
    if (capture := capture_of(source)) and mask is not None:
        raise InputError("mask: is for an image; a capture's masks go in its folder `masks`")
    if needs_initialization(source):
        _check_nothing_is_preset(source, on_image=not capture)
    if capture:
        capture = Path(poses["output"]) if poses else capture
        setup = set_up_capture(capture, source, device, legacy.fingerprint if legacy else None)
    else:
        setup = _set_up_image(target, source, device, mask, read, is_legacy=bool(legacy), init=init)
    config, data, scene, type = setup.config.model_copy(), setup.data, setup.scene, None
    if len(source.spec.objects) == 1:
        ((name, spec),) = source.spec.objects.items()
        if not (scene or config.bpp):
            config.count = config.count or default_count(data, spec.type)
        elif scene and init and data.target and not config.count:
            model = scene.objects[name]
            if preset_strategy(spec.type, on_image=True).can_densify(scene, model, data):
                config.count = model.count  # so that it goes on with the strategy that made it
        type = spec.type if config.count or capture else None
    return replace(setup, config=with_defaults(config, data, type, ranks), init=init, poses=poses)


def set_up_capture(
    path: Path,
    source: SceneSource,
    device: torch.device,
    v1_fingerprint: int | None = None,
    *,
    priors: bool = True,
) -> Setup:
    """Loads a capture, and puts a scene that has values in its normalised coordinates."""
    from renderkit.train.capture import load_capture  # late, so that an image's fit starts sooner
    from renderkit.train.priors import with_priors

    image, config, recover = source.spec.image, source.spec.fit, None
    scene = None if needs_initialization(source) else build_scene(source, device)

    def choose_background(default: list[float]) -> list[float] | None:
        return image.background if "background" in image.model_fields_set else default

    if v1_fingerprint is not None:
        from renderkit.train.run.v1_inputs import recover_v1_split

        recover = partial(recover_v1_split, v1_fingerprint, choose_background)
    capture = load_capture(path, config.holdout, config.max_side, device, recover)
    capture = with_priors(capture, config) if priors else capture
    data = capture.dataset()
    # A sky in a backdrop's place would show through thin surfaces, and move their depth.
    backdrop = data.find_backdrop() if config.geometry else None
    background = choose_background(backdrop or capture.default_background)
    changes = {"holdout": capture.holdout, "max_side": capture.max_side}
    fingerprint = (
        v1_fingerprint
        if v1_fingerprint is not None and capture.is_recovered
        else capture.fingerprint(background)
    )
    values = fingerprint
    if scene:
        convert_to_srgb(scene)
        set_to_capture(scene, get_to_capture(scene) or Similarity())
        set_background(scene, background)
        values = _checksum(scene, fingerprint)
        align(scene, data)
        if config.sh_degree is not None:
            set_sh_degree(scene, config.sh_degree)
    elif config.sh_degree is None and any(
        "harmonics" in spec.ARRAYS for spec in source.spec.objects.values()
    ):
        changes["sh_degree"] = DEFAULT_SH_DEGREE
    return Setup(
        source, config.model_copy(update=changes), data, scene, background, capture.files, fingerprint, values
    )


def _set_up_image(
    target: Path | ImageBuffer,
    source: SceneSource,
    device: torch.device,
    mask: ImageBuffer | None,
    read: ImageReader,
    *,
    is_legacy: bool,
    init: Path | None,
) -> Setup:
    config, scene = source.spec.fit, None
    paths = {
        key: source.path(value) for key in ("target", "mask") if (value := getattr(config, key)) is not None
    }
    image = target if isinstance(target, ImageBuffer) else read(paths["target"])
    if mask is None and "mask" in paths:
        mask = read_image(paths["mask"])
    masked, stored = apply_mask(image, mask, paths.get("target", "target"), paths.get("mask", "mask"))
    image = matched = masked.image
    stored_image = stored.image
    if not needs_initialization(source):
        build = build_scene
        if is_legacy:
            from renderkit.train.run.v1_inputs import build_v1_scene as build  # type: ignore[assignment]
        scene = build(source, device, DEFAULT_SIZE if source.spec.is_3d else image.size)
        resize(scene, image.size)
        matched = match_channels_to(scene, image)
        if init and image.has_alpha and not matched.has_alpha:
            warnings.warn(
                f"{init}: has a background, so the target is composited over it and its alpha is not fitted",
                stacklevel=2,
            )
        stored_image = matched if stored_image is image else match_channels_to(scene, stored_image)

    # The fingerprint takes the values as they are stored, so it does not depend on how colours are converted.
    layout = zlib.crc32(repr((stored_image.pixels.shape, source.spec.image.background)).encode())
    camera = source.spec.camera.model_dump_json(exclude_defaults=True) if source.spec.camera else ""
    arrays = [array for array in (stored_image.pixels, stored.weights) if array is not None]
    fingerprint = _checksum(scene, checksum_arrays(arrays, zlib.crc32(camera.encode(), layout)))
    target_fingerprint = checksum_arrays(arrays, layout) if scene else fingerprint

    if scene and not is_legacy and _must_convert(scene, image, config):
        convert_to_srgb(scene)
        image = to_srgb(image, config.target)
        matched = match_channels_to(scene, image)
    if scene:
        adopt_color_space(scene, replace(matched, profile=image.profile))
    data = Dataset.from_target(MaskedImage(matched, masked.weights), device)
    return Setup(source, config, data, scene, None, (*paths.values(),), target_fingerprint, fingerprint)


def _must_convert(scene: Scene, image: ImageBuffer, config: FitSpec) -> bool:
    """Whether the scene and the image are both converted to sRGB, as their profiles differ.

    A scene with no profile takes the image's if all of it is fitted, as its values are only a start.
    """
    color = get_color_space(scene)
    adopts = not (color.profile or color.transforms or "optimize" in config.model_fields_set)
    return not (adopts or same_color_space(color.profile, image.profile))


def _check_nothing_is_preset(source: SceneSource, *, on_image: bool) -> None:
    """Refuses the keys that initialisation would overwrite."""
    ((name, spec),) = source.spec.objects.items()
    if given := spec.model_fields_set & {
        *preset_strategy(spec.type, on_image=on_image).OWN_KEYS,
        *spec.ARRAYS,
    }:
        problem = f"is chosen by the fit, as the object has no `{spec.ARRAYS[0]}`, `file` or `random`"
        raise source.error(("objects", name, min(given)), problem)
    if spec.keyframes or (isinstance(spec, Object2DSpec) and not spec.transform.is_identity):
        key = "keyframes" if spec.keyframes else "transform"
        raise source.error(("objects", name, key), "is for an object that has values; add it to the result")
    if on_image and (source.spec.image.model_fields_set or source.spec.camera):
        keys = ("image", min(given)) if (given := source.spec.image.model_fields_set) else ("camera",)
        raise source.error(keys, "comes from the target; set it when you render the result")


def _checksum(scene: Scene | None, checksum: int) -> int:
    return checksum_arrays(
        [array.detach().cpu().numpy() for array in scene.parameters()] if scene else [], checksum
    )
