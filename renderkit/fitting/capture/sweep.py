"""Points on a capture's surfaces, found from its photos alone.

For a few photos, each pixel's ray is tried at many distances against the neighbouring photos. It is taken to
end where a small window around it agrees best with them.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from renderkit.fitting.capture.album import Album, Page
from renderkit.fitting.capture.plates import Plate, read_plates
from renderkit.fitting.capture.site import Site, centres_and_forwards
from renderkit.geometry.camera_rays import pixel_rays
from renderkit.geometry.sim3 import Float64Array
from renderkit.geometry.tensor_math import dot
from renderkit.ops import Camera
from renderkit.primitives.training import Seeds

_PHOTOS, _SIDE, _WINDOW = 16, 128, 5
# Evenly spaced in their reciprocals, which is in pixels.
_DISTANCES, _NEAREST, _FURTHEST = 64, 0.25, 6.0
# A surface may be hidden from some neighbours, so of each two only the one that agrees better counts.
_NEIGHBOURS = 4
# The distance between two cameras that tells depth best.
_BASELINE = 0.12
# The most that a pixel's mean error counts, and what it counts outside the neighbour's picture.
_WORST, _UNSEEN = 0.25, 0.12
# Even a pixel whose distance is a guess gets this share of a sure one's points: a hole is slow to fill.
_LEAST_TRUST = 0.3
# For the depth of a whole capture: its range, the photos, and the share of their pixels that are less sure.
_ANY_DEPTH, _DEPTH_PHOTOS, _SUREST = (0.25, 200), 4, 0.7


@torch.no_grad()
def sweep(album: Album, count: int, generator: torch.Generator) -> Seeds:
    viewmats = torch.stack([page.camera.viewmat for page in album.pages]).cpu().double().numpy()
    chosen = np.linspace(0, len(album), min(_PHOTOS, len(album), count), endpoint=False).astype(int)
    shares, parts = np.diff(np.linspace(0, count, len(chosen) + 1).round().astype(int)), []
    for index, share in zip(chosen.tolist(), shares.tolist(), strict=True):
        others = [_Thumbnail(album.fetch(other)) for other in _neighbours(viewmats, index)]
        parts.append(_Thumbnail(album.fetch(index)).ends(others, share, generator))
    return Seeds(*map(torch.cat, zip(*parts, strict=True)))


@torch.no_grad()
def parallax_depth(plates: Sequence[Plate], site: Site) -> float:
    """The median distance to what a few photos show, in a site whose cameras are a unit from their middle.

    It reads them anew, for the CPU, so that a run has one site on any device.
    """
    viewmats = np.stack([site.viewmat(plate.shot.viewmat) for plate in plates])
    cpu, ladder = (
        torch.device("cpu"),
        torch.tensor(np.geomspace(*_ANY_DEPTH, _DISTANCES), dtype=torch.float32),
    )

    def thumbnail(index: int) -> _Thumbnail:
        return _Thumbnail(Page.of(read_plates([plates[index].shot], _SIDE, cpu)[0], site, cpu))

    depths = []
    for index in range(0, len(plates), -(-len(plates) // _DEPTH_PHOTOS)):
        distances, chances = thumbnail(index).distances(
            [*map(thumbnail, _neighbours(viewmats, index, 1))], ladder
        )
        depths.append(distances[chances >= chances.quantile(_SUREST)])
    found = torch.cat(depths)
    if any(plate.shot.face for plate in plates) and (nearer := found < ladder[-1]).any():
        found = found[nearer]  # half of a panorama may be sky, which is no subject
    return found.median().item()


def _neighbours(viewmats: Float64Array, index: int, baseline: float = _BASELINE) -> list[int]:
    """A photo that is alone is its own neighbour."""
    centres, forwards = centres_and_forwards(viewmats)
    baselines = np.linalg.norm(centres - centres[index], axis=1).clip(min=1e-6)
    angles = np.arccos((forwards @ forwards[index]).clip(-1, 1))
    order = np.argsort(np.abs(np.log(baselines / baseline)) + 3 * angles, kind="stable").tolist()
    return [other for other in order if other != index][:_NEIGHBOURS] or [index]


class _Thumbnail:
    def __init__(self, page: Page) -> None:
        camera = page.camera
        shrinking = min(_SIDE / max(camera.width, camera.height), 1)
        width, height = (max(round(side * shrinking), 1) for side in camera[2:4])
        zoom = camera.K.new_tensor([[width / camera.width], [height / camera.height], [1]])
        self.camera = Camera(camera.viewmat, camera.K * zoom, width, height, camera.model)
        full = torch.full_like(page.levels[..., 0], 255)
        planes = [*page.levels.unbind(2), full][:4]
        planes.append(full if page.mask is None else page.mask)
        shrunk = functional.adaptive_avg_pool2d(torch.stack(planes) / 255, (height, width))
        self.colors, self.alpha, self.weights = shrunk[:3], shrunk[3], shrunk[4]
        rotation = camera.viewmat[:3, :3]
        self.centre = -dot(rotation.T, camera.viewmat[:3, 3])[:, 0]
        self.rays = dot(pixel_rays(self.camera)[1][..., None, :], rotation.T)[..., 0]

    def distances(self, others: list["_Thumbnail"], ladder: Tensor) -> tuple[Tensor, Tensor]:
        """For each pixel, the best of those distances, and its worth as a point."""
        errors = torch.stack([other.errors(self.colors, self.centre, self.rays, ladder) for other in others])
        errors = errors.minimum(errors.roll(1, 0)).mean(0)
        errors = functional.avg_pool2d(errors, _WINDOW, 1, _WINDOW // 2, count_include_pad=False)
        least, best = errors.min(0)
        trust = (1 - least / errors.mean(0).clamp(min=1e-6)).square() + _LEAST_TRUST
        return ladder[best.flatten()], (trust * self.alpha * self.weights).flatten() + 1e-12

    def ends(
        self, others: list["_Thumbnail"], count: int, generator: torch.Generator
    ) -> tuple[Tensor, Tensor]:
        """Positions and colours, denser where the distance is surer."""
        device = self.colors.device
        ladder = 1 / torch.linspace(1 / _NEAREST, 1 / _FURTHEST, _DISTANCES, device=device)
        distances, chances = self.distances(others, ladder)
        picks = torch.multinomial(chances, count, replacement=True, generator=generator)
        # Picks of one pixel are parted within it.
        offsets = (torch.rand(count, 3, device=device, generator=generator) - 0.5) / self.camera.K[0, 0]
        positions = self.centre + (self.rays.flatten(0, 1)[picks] + offsets) * distances[picks, None]
        colors = (self.colors / self.alpha.clamp(min=1e-3)).flatten(1)[:, picks].T
        return positions, colors.clamp(0, 1)

    def errors(self, colors: Tensor, centre: Tensor, rays: Tensor, distances: Tensor) -> Tensor:
        """`(D, H, W)`: how this photo differs from another's colours at each distance along its rays."""
        viewmat, intrinsics = self.camera[:2]
        start = dot(viewmat[:3, :3], centre)[:, 0] + viewmat[:3, 3]
        along = dot(rays, viewmat[:3, None, None, :3])[:, None, ..., 0]
        points = torch.addcmul(start.view(3, 1, 1, 1), along, distances.view(-1, 1, 1))
        aside, ahead = points[:2], points[2]
        if self.camera.model == "fisheye":
            radius = aside[0].hypot(aside[1]).clamp_(min=1e-9)
            aside *= radius.atan2(ahead) / radius
        else:
            aside /= ahead.clamp_(min=1e-6)
        for axis, side in enumerate(self.camera[2:4]):  # to the -1 to 1 of `grid_sample`
            aside[axis].mul_(intrinsics[axis, axis] * (2 / side)).add_(intrinsics[axis, 2] * (2 / side) - 1)
        found = functional.grid_sample(
            self.colors.expand(len(distances), -1, -1, -1), aside.movedim(0, -1), align_corners=False
        )
        errors = found.sub_(colors).abs_().mean(1).clamp_(max=_WORST)
        return errors.masked_fill_(aside.abs_().amax(0) > 1, _UNSEEN)
