"""Loads a capture's depth and normal maps as its views' targets: undistorted, and in the trainer's terms."""

import functools
import math
import warnings
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from renderkit.errors import InputError
from renderkit.geometry.camera_rays import ray_lengths
from renderkit.geometry.sim3 import Float64Array
from renderkit.io.captures.photos import same_aspect
from renderkit.io.captures.priors import read_depth_map, read_normal_map
from renderkit.scene.outputs import NORMAL_MAP_AXES
from renderkit.scene.schema import FitSpec
from renderkit.train.capture import LoadedCapture
from renderkit.train.capture_views import DEVICE_FRACTION, LoadedView, find_undistortion
from renderkit.train.prior_conventions import find_depth_convention, find_normal_axes

# A bilinear sample of depth that differs from the nearest by this fraction lies between two surfaces.
_MAX_DEPTH_STEP = 0.02


def with_priors(capture: LoadedCapture, config: FitSpec) -> LoadedCapture:
    """The capture with the maps that `config` gives a weight. One that cannot be used gets a warning."""
    has_depths, has_normals = (
        any(kind in view.source.priors for view in capture.train) for kind in ("depth", "normal")
    )
    for keys, has_maps, kind in (
        (("depth_kind", "depth_weight"), has_depths, "depth"),
        (("normal_weight",), has_normals, "normal"),
    ):
        if not has_maps and (given := [key for key in keys if getattr(config, key)]):
            warnings.warn(f"{capture.path}: has no {kind} maps, so {given[0]} has no effect", stacklevel=2)
    if has_depths and config.depth_weight != 0:
        capture = _with_depths(_with_maps(capture, "depth"), config)
    if has_normals and config.normal_weight != 0:
        capture = _with_normals(_with_maps(capture, "normal"), config)
    return capture


def _with_depths(capture: LoadedCapture, config: FitSpec) -> LoadedCapture:
    """Converts metric maps to camera z in the normalised unit, and any others to a median of 1."""
    if not any("depth" in view.targets for view in capture.train):
        return capture
    if capture.is_rendered and config.depth_kind in (None, "metric"):
        for loaded in (*capture.train, *capture.test):
            if "depth" in loaded.targets:
                loaded.targets["depth"].mul_((loaded.source.depth_unit or 1) / capture.to_capture.scale)
        return replace(capture, depth_kind="metric")
    data = capture.dataset()
    kind, scale, is_euclidean, mismatch = find_depth_convention(data, config.depth_kind)
    if mismatch and not config.depth_kind:
        return _without(capture, "depth", mismatch, "depth_kind")
    if mismatch:
        warnings.warn(f"{capture.path}: its depth maps {mismatch}, as far as can be told", stacklevel=2)
    for view in (*data.train.stored, *data.test.stored):
        if (depth := view.targets.get("depth")) is not None:
            if is_euclidean and view.camera:
                depth /= ray_lengths(view.camera).to(depth.device)
            depth *= scale if kind == "metric" else 1 / depth[depth > 0].median()
    return replace(capture, depth_kind=kind)


def _with_normals(capture: LoadedCapture, config: FitSpec) -> LoadedCapture:
    """Rotates the normals from their files' axes to the camera's."""
    views = [view for view in (*capture.train, *capture.test) if "normal" in view.targets]
    if any("normal" in view.targets for view in capture.train):
        to_camera, mismatch = (
            (_rendered_axes, None) if capture.is_rendered else find_normal_axes(capture.dataset())
        )
        if mismatch and config.normal_weight is None:
            return _without(capture, "normal", mismatch, "normal_weight")
        for view in views:
            normal = view.targets["normal"]
            normal.copy_(normal.double() @ torch.from_numpy(to_camera(view).T).to(normal.device))
    return capture


def _rendered_axes(view: LoadedView) -> Float64Array:
    """A render's EXR has normals in the camera's axes, and any other image in those of a normal map."""
    return np.eye(3) if view.source.priors["normal"].suffix.lower() == ".exr" else np.diag(NORMAL_MAP_AXES)


def _without(capture: LoadedCapture, kind: str, mismatch: str, option: str) -> LoadedCapture:
    """Drops maps that would harm the fit, with a warning."""
    advice = f"set fit.{option} to use them anyway"
    warnings.warn(f"{capture.path}: its {kind} maps {mismatch}, so they are not used; {advice}", stacklevel=2)
    train, test = (
        [
            replace(view, targets={key: one for key, one in view.targets.items() if key != kind})
            for view in part
        ]
        for part in (capture.train, capture.test)
    )
    return replace(capture, train=train, test=test)


def _with_maps(capture: LoadedCapture, kind: str) -> LoadedCapture:
    """Adds one kind of map to the views, as its file has it. What a GPU cannot hold stays on the host."""
    device, problems = capture.device, list[str]()
    free_bytes = DEVICE_FRACTION * torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else math.inf
    undistortion = functools.lru_cache(1)(functools.partial(find_undistortion, face=None, device=device))
    views = [*capture.train, *capture.test]
    for index, stored in enumerate(_read_maps(views, kind)):
        if isinstance(stored, InputError):
            problems.append(str(stored))
        elif stored is not None:
            values, quarter_turns = stored
            view = views[index]
            target = _resample(values.to(device), undistortion(view.distorted).grid, view.image.shape[:2])
            if not target.any():
                problems.append(f"{view.source.priors[kind]}: has no known value")
                continue
            free_bytes -= target.nbytes
            target = target.cpu().pin_memory() if free_bytes < 0 else target
            turns = quarter_turns if kind == "normal" else view.normal_turns
            views[index] = replace(view, targets={**view.targets, kind: target}, normal_turns=turns)
    if problems:
        warnings.warn(
            f"skipped {len(set(problems)):,} {kind} map(s); the first is {problems[0]}", stacklevel=2
        )
    return replace(capture, train=views[: len(capture.train)], test=views[len(capture.train) :])


def _read_maps(views: Sequence[LoadedView], kind: str) -> Iterator[tuple[Tensor, int] | InputError | None]:
    """Decodes the views' maps on threads, a few at a time."""

    def read(view: LoadedView) -> tuple[Tensor, int] | InputError | None:
        try:
            return _read_map(view, kind) if kind in view.source.priors else None
        except InputError as error:
            return error

    with ThreadPoolExecutor(threads := torch.get_num_threads(), "renderkit-reader") as readers:
        for first in range(0, len(views), 2 * threads):
            yield from readers.map(read, views[first : first + 2 * threads])


def _read_map(view: LoadedView, kind: str) -> tuple[Tensor, int]:
    """A map `(H, W, C)` as its photo is stored, and the anticlockwise quarter turns that this took.

    An estimator sees a photo upright, and poses may be for the sideways pixels of its file.
    """
    path, size = view.source.priors[kind], view.source.intrinsics.size
    if view.source.face:
        raise InputError(f"{path}: is of a panorama, whose {kind} maps are not read")
    values = read_depth_map(path)[..., None] if kind == "depth" else read_normal_map(path)
    (height, width, _), quarter_turns = values.shape, 0
    if not same_aspect((width, height), size):
        if not (view.up[0] and same_aspect((height, width), size)):
            raise InputError(
                f"{path}: is {width}x{height}, but its photo is {size[0]}x{size[1]}, which is another shape"
            )
        quarter_turns = -int(view.up[0])
    return torch.from_numpy(np.rot90(values, quarter_turns).copy()), quarter_turns


def _resample(values: Tensor, grid: Tensor | None, size: Sequence[int]) -> Tensor:
    """A map at the view's undistorted pixels: bilinear within a surface, and else from the nearest pixel."""
    planes = values.permute(2, 0, 1)[None]
    planes = torch.cat([planes, planes.any(1, keepdim=True)], 1)
    if grid is None:
        nearest, bilinear = (
            functional.interpolate(planes, size, mode=mode) for mode in ("nearest-exact", "bilinear")
        )
    else:
        nearest, bilinear = (
            functional.grid_sample(planes, grid, mode, "border", align_corners=False)
            for mode in ("nearest", "bilinear")
        )
    is_known, nearest, bilinear = bilinear[0, -1] > 0.999, nearest[0, :-1], bilinear[0, :-1]
    if len(nearest) == 1:
        return bilinear.where(is_known & ((bilinear - nearest).abs() < _MAX_DEPTH_STEP * nearest), nearest)[0]
    return functional.normalize(bilinear.where(is_known, nearest).permute(1, 2, 0), dim=2).contiguous()
