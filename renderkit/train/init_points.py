"""The points that a capture's primitives start from: from SfM, depth maps or a plane sweep, and a sky.

The sweep tests each pixel's ray of a few photos at many depths against the neighbouring photos. The ray is
taken to end where a small window around it agrees best with them.
"""

import warnings
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from renderkit import ops
from renderkit.geometry.camera_math import stereo_neighbors, transform_viewmat
from renderkit.geometry.camera_rays import pixel_rays, unproject
from renderkit.geometry.sim3 import Float64Array, Similarity
from renderkit.geometry.tensor_math import dot
from renderkit.train.capture_views import LoadedView, load_views
from renderkit.train.data import Dataset, TrainView

# An SfM point that lies further from the subject, in its distances from the cameras, is a mismatch.
_MAX_POINT_DISTANCE = 1000.0
_KNN, _MIN_KNN_DISTANCE, _MAX_KNN_DISTANCE = 3, 1e-4, 1.0

# The fraction of the count that starts on metric depth maps, and how many of those are sampled.
_DEPTH_SEED_FRACTION, _DEPTH_SEED_VIEWS = 0.25, 64

# The sky is twice as far from the cameras as this quantile of the points is from the subject, or further.
_SCENE_QUANTILE, _MIN_SKY_DISTANCE, _SKY_VIEWS = 0.95, 10.0, 32
# In radians: how far below the horizon it reaches, and the gap about a ray with no point in it.
_MAX_SKY_DIP, _MIN_SKY_GAP = 0.1, 0.1
# Below the horizon, it is only behind pixels whose `_Thumbnail.texture` is under this.
_MAX_SKY_TEXTURE = 0.2

_SWEEP_VIEWS, _THUMBNAIL_SIDE, _WINDOW = 16, 128, 5
# Depth hypotheses, uniform in inverse depth (disparity).
_HYPOTHESES, _MIN_DEPTH, _MAX_DEPTH = 64, 0.25, 6.0
# A surface may be occluded in some neighbours, so of each two only the one that agrees better counts.
_NEIGHBORS = 4
# The distance between two cameras that tells depth best.
_BASELINE = 0.12
# The cap on a pixel's photometric error, and its error outside the neighbour's image.
_MAX_ERROR, _UNSEEN_ERROR = 0.25, 0.12
# Even a pixel whose depth is a guess gets this fraction of a sure one's points: a hole is slow to fill.
_MIN_CONFIDENCE = 0.3
# The contrast among a pixel's neighbours from which it counts as fully textured.
_FULL_TEXTURE = 0.05
# For the depth of a whole capture: the hypotheses, the photos, and the quantile of confidence that counts.
PARALLAX_DEPTHS = np.geomspace(0.25, 200, _HYPOTHESES).astype(np.float32)
_PARALLAX_VIEWS, _CONFIDENT_QUANTILE = 4, 0.7


class InitPoints(NamedTuple):
    """Points on a capture's surfaces, in normalised coordinates."""

    positions: Tensor
    colors: Tensor

    def knn_distances(self, most: float = _MAX_KNN_DISTANCE) -> Tensor:
        """The root mean square of each point's distances to its three nearest."""
        distances = ops.knn(self.positions, None, _KNN + 1)[1][:, 1:]
        return distances.square().mean(1).sqrt().clamp(_MIN_KNN_DISTANCE, most)

    def camera_distances(self, data: Dataset) -> Tensor:
        """Each point's distance to the nearest training camera."""
        return ops.knn(self.positions.new_tensor(data.camera_positions), self.positions, 1)[1][:, 0]


def sample_init_points(
    data: Dataset,
    min_count: int,
    max_count: int,
    generator: torch.Generator,
    count: int | None = None,
    *,
    textured: bool = False,
) -> InitPoints:
    """At most `max_count` SfM points and points of metric depth maps, topped up to `min_count` by a sweep.

    `count` is the fit's, if that is more than `max_count`. A `textured` sweep leaves out the pixels of
    one flat colour, whose depths are guesses.
    """
    capture, rows = data.capture, np.zeros((0, 6))
    if capture and capture.points is not None:
        with np.errstate(over="ignore", invalid="ignore"):  # a point that overflows is too far too
            sfm = capture.normalized_points()
            rows = sfm[np.linalg.norm(sfm[:, :3], axis=1) < _MAX_POINT_DISTANCE]
        reasons = {
            f"lie over {_MAX_POINT_DISTANCE:,.0f} times as far away as the subject": len(sfm) - len(rows),
            f"are more than --count {count or max_count} allows": len(rows) - max_count,
        }
        for reason, unused in reasons.items():
            if unused > 0:
                problem = f"{unused:,} of its {len(sfm):,} points {reason}"
                warnings.warn(
                    f"{capture.path}: {problem}, and are left out of the initialisation", stacklevel=2
                )
        rows = rows[
            np.sort(np.random.RandomState(generator.initial_seed()).permutation(len(rows))[:max_count])
        ]
    points = torch.tensor(rows, dtype=torch.float32, device=data.device)
    if capture and capture.depth_kind == "metric":
        wanted = max(min_count - len(points), round(_DEPTH_SEED_FRACTION * max_count))
        points = torch.cat([points, depth_points(data, min(wanted, max_count - len(points)), generator)])
    if len(points) < min_count:
        points = torch.cat([points, _plane_sweep(data, min_count - len(points), generator, textured)])
    return InitPoints(points[:, :3].contiguous(), points[:, 3:].contiguous())


@torch.no_grad()
def sample_sky_points(
    data: Dataset, points: InitPoints, count: int, generator: torch.Generator
) -> InitPoints | None:
    """Up to `count` points behind the others, on the rays of random pixels and in their colours.

    Below the horizon they are only in flat colours that have no point, such as a backdrop. Behind the ground,
    they would let it turn transparent.
    """
    views = [_Thumbnail(data.train.fetch(index)) for index in data.train.evenly_spaced(_SKY_VIEWS)]
    rays, colors, weights = [], [], []
    for view in views:
        directions = view.rays.flatten(0, 1)
        angles = ops.knn(functional.normalize(points.positions - view.center), directions, 1)[1][:, 0]
        is_open = (directions[:, 1] > -_MAX_SKY_DIP) | (
            (angles > _MIN_SKY_GAP) & (view.texture() < _MAX_SKY_TEXTURE)
        )
        rays.append(torch.cat([view.center.expand_as(directions), directions], 1))
        colors.append(view.colors.flatten(1).T)
        weights.append(view.mask.flatten() * is_open)
    # There are fewer if under half of the pixels may be sky.
    if (count := round(count * min(2 * torch.cat(weights).mean().item(), 1))) <= _KNN:
        return None
    chosen = torch.multinomial(torch.cat(weights), count, replacement=True, generator=generator)
    origins, directions = torch.cat(rays)[chosen].split(3, 1)
    jitter = (torch.rand(count, 3, device=data.device, generator=generator) - 0.5) / views[0].camera.K[0, 0]
    radius = np.quantile(np.linalg.norm(points.positions.cpu().numpy(), axis=1), _SCENE_QUANTILE)
    distance = max(2 * float(radius), _MIN_SKY_DISTANCE)
    return InitPoints(origins + distance * (directions + jitter), torch.cat(colors)[chosen])


@torch.no_grad()
def depth_points(data: Dataset, count: int, generator: torch.Generator) -> Tensor:
    """`(count, 6)`, or fewer: the positions and colours of random pixels of the metric depth maps."""
    indices = [index for index, view in enumerate(data.train.stored) if "depth" in view.targets]
    indices = indices[:: len(indices) // _DEPTH_SEED_VIEWS + 1]
    counts, parts = np.diff(np.linspace(0, count, len(indices) + 1).round().astype(int)), []
    for index, view_count in zip(indices, counts.tolist(), strict=True):
        view = data.train[index]
        assert view.camera
        depth, alpha = view.targets["depth"], view.image[..., 3] if view.has_alpha else 1
        known = ((depth > 0) & (depth < _MAX_POINT_DISTANCE)) * alpha * (
            1 if view.mask is None else view.mask
        ) > 0.5
        rows = torch.cat([unproject(depth, view.camera), view.image[..., :3]], 2)[known]
        parts.append(rows[torch.randperm(len(rows), generator=generator, device=rows.device)[:view_count]])
    return torch.cat(parts) if parts else torch.zeros(0, 6, device=data.device)


@torch.no_grad()
def swept_depths(data: Dataset, index: int) -> tuple[Tensor, Tensor]:
    """A training view's most confident pixels by a plane sweep: their coordinates `(N, 2)` and depths."""
    view, *others = (_Thumbnail(data.train.fetch(one)) for one in (index, *_neighbors(data.viewmats, index)))
    distances, weights = view.best_depths(others, _hypotheses(data.device))
    weights = weights * view.texture()
    pixels = (weights > weights.quantile(_CONFIDENT_QUANTILE)).nonzero()[:, 0]
    columns, rows = pixels % view.camera.width, pixels // view.camera.width
    zoom = data.cameras[index].width / view.camera.width
    depths = distances[pixels] * pixel_rays(view.camera)[1][rows, columns, 2]
    return (torch.stack([columns, rows], 1) + 0.5) * zoom, depths


def _hypotheses(device: torch.device) -> Tensor:
    return 1 / torch.linspace(1 / _MIN_DEPTH, 1 / _MAX_DEPTH, _HYPOTHESES, device=device)


@torch.no_grad()
def _plane_sweep(data: Dataset, count: int, generator: torch.Generator, textured: bool) -> Tensor:
    """`(count, 6)`: positions and colours."""
    chosen = data.train.evenly_spaced(min(_SWEEP_VIEWS, count))
    counts, parts = np.diff(np.linspace(0, count, len(chosen) + 1).round().astype(int)), []
    for index, view_count in zip(chosen, counts.tolist(), strict=True):
        others = [_Thumbnail(data.train.fetch(other)) for other in _neighbors(data.viewmats, index)]
        parts.append(
            _Thumbnail(data.train.fetch(index)).sample_points(others, view_count, generator, textured)
        )
    return torch.cat(parts)


@torch.no_grad()
def parallax_depth(views: Sequence[LoadedView], to_capture: Similarity) -> float:
    """The median depth that a few photos show, in coordinates where the cameras are within a unit ball.

    It reads them anew, for the CPU, so that a run has one normalisation on any device.
    """
    viewmats = np.stack([transform_viewmat(view.source.viewmat, to_capture) for view in views])
    cpu, hypotheses = torch.device("cpu"), torch.tensor(PARALLAX_DEPTHS)

    def thumbnail(index: int) -> _Thumbnail:
        return _Thumbnail(
            load_views([views[index].source], _THUMBNAIL_SIDE, cpu)[0].to_train_view(to_capture, cpu)
        )

    parts = []
    for index in range(0, len(views), -(-len(views) // _PARALLAX_VIEWS)):
        others = [*map(thumbnail, _neighbors(viewmats, index, 1))]
        depths, weights = thumbnail(index).best_depths(others, hypotheses)
        parts.append(depths[weights >= weights.quantile(_CONFIDENT_QUANTILE)])
    depths = torch.cat(parts)
    if any(view.source.face for view in views) and (nearer := depths < hypotheses[-1]).any():
        depths = depths[nearer]  # half of a panorama may be sky, which is no subject
    return depths.median().item()


def _neighbors(viewmats: Float64Array, index: int, baseline: float = _BASELINE) -> list[int]:
    """The views that best tell a view's depth. One that is alone is its own neighbour."""
    return stereo_neighbors(viewmats, index, baseline, _NEIGHBORS) or [index]


class _Thumbnail:
    """A downscaled uint8 view, with its rays in world space."""

    def __init__(self, view: TrainView) -> None:
        camera = view.camera
        assert camera
        scale = min(_THUMBNAIL_SIDE / max(camera.width, camera.height), 1)
        width, height = (max(round(side * scale), 1) for side in camera[2:4])
        zoom = camera.K.new_tensor([[width / camera.width], [height / camera.height], [1]])
        self.camera = ops.Camera(camera.viewmat, camera.K * zoom, width, height, camera.model)
        full = torch.full_like(view.image[..., 0], 255)
        planes = [*[*view.image.unbind(2), full][:4], full if view.mask is None else view.mask]
        downscaled = functional.adaptive_avg_pool2d(torch.stack(planes) / 255, (height, width))
        self.colors, self.alpha, self.mask = downscaled[:3], downscaled[3], downscaled[4]
        rotation = camera.viewmat[:3, :3]
        self.center = -dot(rotation.T, camera.viewmat[:3, 3])[:, 0]
        self.rays = dot(pixel_rays(self.camera)[1][..., None, :], rotation.T)[..., 0]

    def texture(self) -> Tensor:
        """`(H W,)`: from 0 for a pixel within a flat colour, to 1."""
        extremes = functional.max_pool2d(torch.cat([self.colors, -self.colors]), 3, 1, 1)
        return ((extremes[:3] + extremes[3:]).amax(0).flatten() / _FULL_TEXTURE).clamp(max=1)

    def best_depths(self, others: list["_Thumbnail"], hypotheses: Tensor) -> tuple[Tensor, Tensor]:
        """Each pixel's best hypothesis, and its weight as a point."""
        errors = torch.stack([other.errors(self, hypotheses) for other in others])
        errors = errors.minimum(errors.roll(1, 0)).mean(0)
        errors = functional.avg_pool2d(errors, _WINDOW, 1, _WINDOW // 2, count_include_pad=False)
        min_errors, best = errors.min(0)
        confidence = (1 - min_errors / errors.mean(0).clamp(min=1e-6)).square() + _MIN_CONFIDENCE
        return hypotheses[best.flatten()], (confidence * self.alpha * self.mask).flatten() + 1e-12

    def sample_points(
        self, others: list["_Thumbnail"], count: int, generator: torch.Generator, textured: bool
    ) -> Tensor:
        """`(count, 6)`: positions and colours, denser where the depth is surer."""
        depths, weights = self.best_depths(others, _hypotheses(self.colors.device))
        weights, device = weights * self.texture() + 1e-12 if textured else weights, weights.device
        pixels = torch.multinomial(weights, count, replacement=True, generator=generator)
        jitter = (torch.rand(count, 3, device=device, generator=generator) - 0.5) / self.camera.K[0, 0]
        positions = self.center + (self.rays.flatten(0, 1)[pixels] + jitter) * depths[pixels, None]
        colors = (self.colors / self.alpha.clamp(min=1e-3)).flatten(1)[:, pixels].T
        return torch.cat([positions, colors.clamp(0, 1)], 1)

    def errors(self, reference: "_Thumbnail", depths: Tensor) -> Tensor:
        """`(D, H, W)`: how this view differs from the reference's colours, at each depth along its rays."""
        viewmat, intrinsics = self.camera[:2]
        origin = dot(viewmat[:3, :3], reference.center)[:, 0] + viewmat[:3, 3]
        directions = dot(reference.rays, viewmat[:3, None, None, :3])[:, None, ..., 0]
        points = torch.addcmul(origin.view(3, 1, 1, 1), directions, depths.view(-1, 1, 1))
        xy, z = points[:2], points[2]
        if self.camera.model == "fisheye":
            radius = xy[0].hypot(xy[1]).clamp_(min=1e-9)
            xy *= radius.atan2(z) / radius
        else:
            xy /= z.clamp_(min=1e-6)
        for axis, side in enumerate(self.camera[2:4]):  # to the -1 to 1 of `grid_sample`
            xy[axis].mul_(intrinsics[axis, axis] * (2 / side)).add_(intrinsics[axis, 2] * (2 / side) - 1)
        warped = functional.grid_sample(
            self.colors.expand(len(depths), -1, -1, -1), xy.movedim(0, -1), align_corners=False
        )
        errors = warped.sub_(reference.colors).abs_().mean(1).clamp_(max=_MAX_ERROR)
        return errors.masked_fill_(xy.abs_().amax(0) > 1, _UNSEEN_ERROR)
