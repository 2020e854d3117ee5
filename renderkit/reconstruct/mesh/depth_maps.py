"""Renders a scene's surface from each camera, keeping only the pixels that fusion can trust."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from renderkit.geometry.camera_rays import pixel_rays, unproject
from renderkit.geometry.tensor_math import dot
from renderkit.ops import Camera
from renderkit.ops.camera import CAMERA_MODELS
from renderkit.ops.native import kernels, launch_context, to_dlpack
from renderkit.reconstruct.backdrop import backdrop_mask, find_backdrop
from renderkit.reconstruct.mesh.options import Progress
from renderkit.reconstruct.run_cameras import RunCamera
from renderkit.scene.module import Scene, get_background, get_device

NORMAL_SCALE: float = kernels.tsdf.normal_scale

_MIN_ALPHA = 0.5
# A pixel is left out if the depth map or its normal slants by more than this, as one between two surfaces
# does.
_MAX_SLANT = math.radians(84)
_BACKDROP_VIEWS = 8
# Maps are kept between passes up to this many bytes, and past that rendered again.
_CACHE_BYTES = {"cpu": 2**30, "cuda": 2**31}


class DepthMap(NamedTuple):
    """One view's surface."""

    camera: Camera
    depth: Tensor
    """`(H, W)`: camera z, and 0 where the view tells nothing."""
    normal: Tensor
    """`(H, W, 3)` in int8: in camera space, times `NORMAL_SCALE`."""
    color: Tensor
    """`(H, W, 3)` in uint8."""

    def points(self, stride: int, max_footprint: float = math.inf) -> Tensor:
        """`(N, 3)`: the world positions of every `stride`th row and column, but for pixels that span more."""
        depth, intrinsics = self.depth[::stride, ::stride], self.camera.K.clone()
        intrinsics[:2, 2] += (stride - 1) / 2
        intrinsics[:2] /= stride
        camera = self.camera._replace(K=intrinsics, width=depth.shape[1], height=depth.shape[0])
        return unproject(depth, camera)[(depth > 0) & (self.footprints(depth) <= max_footprint)]

    def footprints(self, depths: Tensor) -> Tensor:
        """The lengths that a pixel spans at these depths."""
        return (torch.ones_like(depths) if self.camera.model == "ortho" else depths) / self.camera.K[
            0, 0
        ].abs()

    def native(self, truncation: float) -> kernels.tsdf.DepthMap:
        arrays = map(to_dlpack, (self.depth, self.normal, *self.camera[:2]))
        depth, normal, viewmat, intrinsics = arrays
        model = CAMERA_MODELS.index(self.camera.model)
        return kernels.tsdf.DepthMap(
            launch_context(self.depth.device), depth, normal, viewmat, intrinsics, model, truncation
        )


class DepthMaps:
    """The depth maps of a scene's views, for several passes."""

    def __init__(
        self,
        scene: Scene,
        cameras: Sequence[RunCamera],
        masks: Mapping[str, Tensor],
        progress: Progress,
        *,
        drop_backdrop: bool,
    ) -> None:
        """`masks` are uint8 of any size, by the cameras' names."""
        self.cameras, self.device = cameras, get_device(scene)
        self._scene, self._masks, self._progress = scene, masks, progress
        self._cache: dict[int, DepthMap] = {}
        self._free_bytes = _CACHE_BYTES[self.device.type]
        self.backdrop = None
        """The colour of the backdrop that is left out, if any."""
        if drop_backdrop:
            sampled = cameras[:: math.ceil(len(cameras) / _BACKDROP_VIEWS)]
            self.backdrop = find_backdrop([self._render(photo).color for photo in sampled])

    def each(self, stage: str) -> Iterator[DepthMap]:
        """One pass, whose progress is reported under this name."""
        for index, photo in enumerate(self.cameras):
            self._progress(index / len(self.cameras), stage)
            if not (depth_map := self._cache.get(index)):
                depth_map = self._render(photo)
                if (size := sum(array.nbytes for array in depth_map[1:])) <= self._free_bytes:
                    self._cache[index], self._free_bytes = depth_map, self._free_bytes - size
            yield depth_map

    @torch.no_grad()
    def _render(self, photo: RunCamera) -> DepthMap:
        viewmat, intrinsics = (
            torch.tensor(matrix, device=self.device) for matrix in (photo.viewmat, photo.K)
        )
        camera = Camera(viewmat, intrinsics.float(), *photo.size, photo.model)
        color, alpha, _, normal, depth = self._scene.render(camera=camera, geometry=True)
        camera = camera._replace(viewmat=viewmat.float())
        cosines = -dot(normal, pixel_rays(camera)[1])[..., 0]
        is_trusted = (
            (alpha > _MIN_ALPHA)
            & (cosines > math.cos(_MAX_SLANT))
            & (_slopes(depth, camera) < math.tan(_MAX_SLANT))
        )
        if (mask := self._masks.get(photo.name)) is not None:
            is_trusted &= (
                functional.interpolate(mask.to(self.device)[None, None], depth.shape, mode="nearest-exact")[
                    0, 0
                ]
                > 127
            )
        if get_background(self._scene) is None:
            color = color / alpha.clamp(min=_MIN_ALPHA)[..., None]
        color = (255 * color).round_().clamp_(0, 255).to(torch.uint8).expand(-1, -1, 3).contiguous()
        if self.backdrop is not None:
            is_trusted &= ~backdrop_mask(color, self.backdrop)
        return DepthMap(
            camera, depth.where(is_trusted, 0), (NORMAL_SCALE * normal).round_().to(torch.int8), color
        )


def _slopes(depth: Tensor, camera: Camera) -> Tensor:
    """The tangent of the depth map's slant. Each axis goes by the nearer neighbour, so an edge stays."""
    padded = functional.pad(depth, (1, 1, 1, 1))
    steps_x, steps_y = padded[1:-1].diff(dim=1).abs_(), padded[:, 1:-1].diff(dim=0).abs_()
    slopes = (steps_x[:, 1:].minimum(steps_x[:, :-1]) * camera.K[0, 0]).hypot(
        steps_y[1:].minimum(steps_y[:-1]) * camera.K[1, 1]
    )
    return slopes if camera.model == "ortho" else slopes / depth
