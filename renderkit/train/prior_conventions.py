"""Finds what a capture's depth and normal maps hold, by comparing them with its geometry.

Depth is metric if one scale makes it agree with the SfM points or, without those, with other views, either as
camera z or as Euclidean depth: the distance along the ray. Otherwise it is relative or inverse, by whether it
rises or falls with the true depth. Normals are in the axes in which they agree best with the normals of the
points. The same comparisons tell maps that are flipped, or of other photos.
"""

import itertools
import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from renderkit.geometry.camera_math import stereo_neighbors
from renderkit.geometry.camera_rays import depth_rays, project_points, ray_lengths, world_to_camera
from renderkit.geometry.sim3 import Float64Array
from renderkit.geometry.tensor_math import dot, matmul_exact
from renderkit.primitives.cloud.neighbors import Neighbors, subsample
from renderkit.scene.schema import DepthKind
from renderkit.train.capture_views import LoadedView
from renderkit.train.data import Dataset
from renderkit.train.init_points import depth_points, swept_depths

_VIEWS, _PIXELS_PER_VIEW = 12, 1000
# Of about this many points that fall close together in a view, the nearest is taken to be visible.
_POINTS_PER_CELL = 6
_MIN_SAMPLES = 50
# The median relative error of metric depth: against the SfM points, and against the neighbouring views.
_MAX_POINT_ERROR, _MAX_VIEW_ERROR = 0.025, 0.0125
# A unit that the files may have is taken if its error is no further above the best scale's.
_UNIT_TOLERANCE = 0.003
# Metric depth is Euclidean if its error as such is under this fraction of its error as camera z.
_EUCLIDEAN_RATIO = 0.85
# Millimetres and metres, for poses in metres.
_USUAL_UNITS = (1e-3, 1.0)
# The maps' median depths that are tried, in distances to the subject, and then the factors around the best.
_COARSE_DEPTHS, _FINE_FACTORS = np.geomspace(0.1, 10, 150), np.geomspace(0.97, 1 / 0.97, 41)
_BASELINE, _MIN_OVERLAP = 0.3, 0.2
_NORMAL_POINTS = 50_000
# By this much, in mean cosine, other axes must beat the usual ones.
_AXES_MARGIN = 0.02
# Maps do not match if another reading of them leaves this fraction of their error, less this much.
_MISMATCH_RATIO, _MISMATCH_MARGIN = 0.9, 0.02
# Depth maps with a larger error of `_rank_errors` tell nothing.
_MAX_RANK_ERROR = 0.98

# The median relative error of the maps, as a function of the factor on their values.
ScaleError = Callable[[float], float]
# The matrix from the axes of a view's normal map to its camera's.
ToCamera = Callable[[LoadedView], Float64Array]
# The map of a training view, by its index.
_Maps = Callable[[int], Tensor]


class DepthConvention(NamedTuple):
    kind: DepthKind
    scale: float
    """The factor from a metric map's values to normalised units."""
    is_euclidean: bool
    """Whether a metric map holds distances along the rays, in place of camera z."""
    mismatch: str | None
    """How the maps fail to match their photos, if they do."""


class _Samples(NamedTuple):
    """Pixels of a training view whose depth is known from elsewhere."""

    view_index: int
    pixels: Tensor
    """`(N, 2)`."""
    depths: Tensor
    rows: Tensor | None = None
    """Each one's row in the points that it came from."""


def find_depth_convention(data: Dataset, given: DepthKind | None) -> DepthConvention:
    """What the training views' depth maps hold. A `given` kind is kept."""
    indices, own = _views_with(data, "depth"), partial(_stored_map, data, "depth")
    samples = [*_visible_points(data, indices, _sfm_points(data))]
    has_points = sum(len(values) for values, _ in _depth_pairs(samples, own)) >= _MIN_SAMPLES
    if not has_points:
        samples = [_Samples(index, *swept_depths(data, index)) for index in indices[::3]]
    scale, is_euclidean = None, False
    if given in (None, "metric"):
        limit = math.inf if given else _MAX_POINT_ERROR if has_points else _MAX_VIEW_ERROR
        error = (
            partial(_error_against_points, samples)
            if has_points
            else partial(_error_against_views, data, indices)
        )
        converted = partial(_euclidean_to_z, data)
        scale, z_error = _metric_scale(data, indices, error(own), limit)
        euclidean_scale, euclidean_error = _metric_scale(data, indices, error(converted), limit)
        if euclidean_scale and euclidean_error < _EUCLIDEAN_RATIO * z_error:
            scale, is_euclidean = euclidean_scale, True
    rising, falling = _rank_errors(_depth_pairs(samples, own))
    kind = given or ("metric" if scale else "inverse" if falling < rising else "relative")
    wrong, right = (rising, falling) if kind == "inverse" else (falling, rising)
    mismatch = _find_mismatch(data, "depth", lambda maps: min(_rank_errors(_depth_pairs(samples, maps))))
    if not mismatch and _MAX_RANK_ERROR < right < math.inf and (given or not scale):
        mismatch = f"are not {kind} depth" if wrong < _MAX_RANK_ERROR else "do not follow the photos' depth"
    if not (mismatch or scale) and _is_clearly_less(
        _euclidean_rank_error(data, samples, own), min(rising, falling)
    ):
        mismatch = "hold distances along the ray with no metric scale"
    return DepthConvention(kind, scale or 1.0, is_euclidean, mismatch)


def _euclidean_to_z(data: Dataset, index: int) -> Tensor:
    depth = _stored_map(data, "depth", index)
    return depth / ray_lengths(data.cameras[index]).to(depth.device)


def _euclidean_rank_error(data: Dataset, samples: list[_Samples], maps: _Maps) -> float:
    """The lesser of `_rank_errors`, against the samples' distances along the ray in place of camera z."""
    distances = [
        _Samples(index, pixels, depths * _lookup(ray_lengths(data.cameras[index]), pixels))
        for index, pixels, depths, _ in samples
    ]
    return min(_rank_errors(_depth_pairs(distances, maps)))


def _metric_scale(
    data: Dataset, indices: list[int], error: ScaleError, max_error: float
) -> tuple[float | None, float]:
    """The factor from the maps' values to normalised units, and the least error. None from `max_error` up."""
    capture, maps = data.require_capture(), [data.train.stored[index].targets["depth"] for index in indices]
    typical = float(np.median([float(depth[depth > 0].median()) for depth in maps]))
    best = min(_COARSE_DEPTHS / typical, key=error)
    best = min(best * _FINE_FACTORS, key=error)
    stated = capture.train[indices[0]].source.depth_unit
    units = [unit / capture.to_capture.scale for unit in (stated, *_USUAL_UNITS) if unit]
    if (least := error(best)) < max_error:
        return next((unit for unit in units if error(unit) < least + _UNIT_TOLERANCE), best), least
    if math.isinf(least) and (stated or math.isinf(max_error)):  # nothing to compare with
        plausible = (one for one in units if _COARSE_DEPTHS[0] < one * typical < _COARSE_DEPTHS[-1])
        return next(plausible, units[0]), least
    return None, least


def find_normal_axes(data: Dataset) -> tuple[ToCamera, str | None]:
    """The normal maps' axes, and how the maps fail to match their photos, if they do."""
    capture, indices = data.require_capture(), _views_with(data, "normal")
    own = partial(_stored_map, data, "normal")

    def flipped(signs: tuple[int, ...]) -> ToCamera:
        quarter_turn = np.array([[0.0, 1, 0], [-1, 0, 0], [0, 0, 1]])
        return lambda view: np.linalg.matrix_power(quarter_turn, view.normal_turns) * signs

    def from_world(view: LoadedView) -> Float64Array:
        return view.source.viewmat[:3, :3]

    # A visible normal faces the camera: its z is negative in OpenCV's axes, and positive in OpenGL's.
    is_opengl = sum(float(own(index)[..., 2].mean()) for index in indices) > 0
    usual = flipped((1, -1, -1) if is_opengl else (1, 1, 1))
    candidates = [*map(flipped, itertools.product((1, -1), repeat=3)), from_world]
    points = _sfm_points(data)
    if capture.depth_kind == "metric":
        generator = torch.Generator(data.device).manual_seed(0)
        points = depth_points(data, _NORMAL_POINTS, generator)[:, :3].contiguous()
    normals, samples = Neighbors(points.cpu()).normals().to(data.device), []
    for index, pixels, _, rows in _visible_points(data, indices, points):
        viewmat = data.cameras[index].viewmat
        true = matmul_exact(normals[rows], viewmat[:3, :3].T)
        samples.append((index, pixels, true * -dot(true, world_to_camera(points[rows], viewmat)).sign()))

    def error(maps: _Maps, to_camera: ToCamera) -> float:
        """1 - the mean cosine between the maps' normals and the points'."""
        total, count = 0.0, 0
        for index, pixels, true in samples:
            stored = _lookup(maps(index), pixels)
            products = (true[:, :, None] * stored[:, None]).sum(0).cpu().numpy()
            total += float((to_camera(capture.train[index]) * products).sum())
            count += int(stored.any(1).sum())
        return 1 - total / count if count >= _MIN_SAMPLES else math.inf

    best = min(candidates, key=partial(error, own))
    mismatch = _find_mismatch(data, "normal", lambda maps: min(error(maps, one) for one in candidates))
    return best if error(own, best) < error(own, usual) - _AXES_MARGIN else usual, mismatch


def _find_mismatch(data: Dataset, kind: str, error: Callable[[_Maps], float]) -> str | None:
    """Whether the maps would agree clearly better if they were flipped, or paired with other photos."""
    own = partial(_stored_map, data, kind)
    indices = [index for index, view in enumerate(data.train.stored) if kind in view.targets]

    def shifted(offset: int) -> _Maps:
        return lambda index: own(indices[(indices.index(index) + offset) % len(indices)])

    alternatives: dict[str, _Maps] = {
        "are upside down": lambda index: own(index).flip(0),
        "are mirrored": lambda index: own(index).flip(1),
        "are each of the next photo": shifted(-1),
        "are each of the photo before": shifted(1),
    }
    errors = {name: error(maps) for name, maps in alternatives.items()}
    best = min(errors, key=errors.__getitem__)
    return best if _is_clearly_less(errors[best], error(own)) else None


def _is_clearly_less(error: float, other: float) -> bool:
    return error + _MISMATCH_MARGIN < _MISMATCH_RATIO * other < math.inf


def _stored_map(data: Dataset, kind: str, index: int) -> Tensor:
    return data.train.stored[index].targets[kind]


def _views_with(data: Dataset, kind: str) -> list[int]:
    """The indices of a few training views that have this kind of map."""
    indices = [index for index, view in enumerate(data.train.stored) if kind in view.targets]
    return indices[:: math.ceil(len(indices) / _VIEWS)]


def _sfm_points(data: Dataset) -> Tensor:
    capture = data.require_capture()
    with np.errstate(over="ignore", invalid="ignore"):
        positions = capture.to_capture.inverse().apply(
            capture.points.positions if capture.points else np.zeros((0, 3))
        )
    points = subsample(torch.from_numpy(positions)).float()
    return points[points.isfinite().all(1)].to(data.device)


def _visible_points(data: Dataset, indices: list[int], points: Tensor) -> Iterator[_Samples]:
    """For each view, the nearest point in each cell of a grid over those that it has in its image."""
    for index in indices:
        local = world_to_camera(points, data.cameras[index].viewmat)
        pixels = project_points(local, data.cameras[index])
        rows = pixels[:, 0].isfinite().nonzero()[:, 0]
        if len(rows):
            rows = rows[local[rows, 2].argsort(stable=True)]
            xy, side = pixels[rows].cpu().numpy(), math.sqrt(len(rows) / _POINTS_PER_CELL)
            cells = ((xy - xy.min(0)) / (np.ptp(xy, axis=0) + 1) * side).astype(int)
            rows = rows[np.unique(cells, axis=0, return_index=True)[1]]
        yield _Samples(index, pixels[rows], local[rows, 2], rows)


def _lookup(image: Tensor, pixels: Tensor) -> Tensor:
    columns, rows = pixels.long().to(image.device).unbind(-1)
    return image[rows.clamp(0, len(image) - 1), columns.clamp(0, image.shape[1] - 1)].to(pixels.device)


def _depth_pairs(samples: list[_Samples], maps: _Maps) -> list[tuple[Tensor, Tensor]]:
    """For each view, the map's known values at the samples, and their depths."""
    pairs = ((_lookup(maps(index), pixels), depths) for index, pixels, depths, _ in samples)
    return [(values[values > 0].cpu(), depths[values > 0].cpu()) for values, depths in pairs]


def _rank_errors(pairs: list[tuple[Tensor, Tensor]]) -> tuple[float, float]:
    """How far the values' order is from the depths', and from its reverse. Constant maps have 1 for both."""

    def centered_ranks(array: Tensor) -> Tensor:
        below, up_to = (torch.searchsorted(array.sort()[0], array, right=right) for right in (False, True))
        return (below + up_to) / len(array) - 1

    values, depths = (torch.cat([*map(centered_ranks, arrays)]) for arrays in zip(*pairs, strict=True))
    if len(values) < _MIN_SAMPLES:
        return math.inf, math.inf
    return 2 * float((values - depths).abs().mean()), 2 * float((values + depths).abs().mean())


def _error_against_points(samples: list[_Samples], maps: _Maps) -> ScaleError:
    ratios = torch.cat([values / depths for values, depths in _depth_pairs(samples, maps)]).log()
    return lambda scale: float((ratios + math.log(scale)).abs().median())


def _error_against_views(data: Dataset, indices: list[int], maps: _Maps) -> ScaleError:
    """Reprojects some pixels of each view into a neighbour, and compares their depths with its map's."""
    with_maps = [index for index, view in enumerate(data.train.stored) if "depth" in view.targets]
    viewmats, pairs = data.viewmats[with_maps], []
    for index in indices:
        for other in stereo_neighbors(viewmats, with_maps.index(index), _BASELINE, 1):
            view, neighbor = (data.train.stored[one] for one in (index, with_maps[other]))
            assert view.camera and neighbor.camera
            depth, camera = maps(index).cpu(), neighbor.camera._replace(K=neighbor.camera.K.cpu())
            offsets = (depth[..., None] * depth_rays(view.camera)[1].cpu())[depth > 0]
            offsets = offsets[
                torch.linspace(0, len(offsets) - 1, _PIXELS_PER_VIEW, dtype=torch.float64).long()
            ]
            relative = torch.from_numpy(viewmats[other] @ np.linalg.inv(data.viewmats[index])).float()
            pairs.append(
                (
                    matmul_exact(offsets, relative[:3, :3].T),
                    relative[:3, 3],
                    camera,
                    maps(with_maps[other]).cpu(),
                )
            )

    def error(scale: float) -> float:
        errors = [torch.zeros(0)]
        for offsets, origin, camera, depth in pairs:
            points = origin + float(scale) * offsets
            pixels = project_points(points, camera)
            there = _lookup(depth, pixels.nan_to_num(0)) * pixels[:, 0].isfinite()
            errors.append((points[:, 2] / (float(scale) * there))[there > 0].log().abs())
        found = torch.cat(errors)
        return (
            float(found.median()) if len(found) > _MIN_OVERLAP * _PIXELS_PER_VIEW * len(pairs) else math.inf
        )

    return error
