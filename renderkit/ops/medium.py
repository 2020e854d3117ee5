"""The boxes of several MVP objects as one medium, ray-marched together with any 3D Gaussians inside it."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from renderkit.ops import raymarch
from renderkit.ops.camera import Camera, check_camera, check_matrices
from renderkit.ops.checks import TensorChecker
from renderkit.ops.frame import Frame
from renderkit.ops.gaussians3d import ProjectedGaussians
from renderkit.ops.mvp import check_box_count, render_boxes
from renderkit.ops.registry import DIRECT, dispatch_route

# A CUDA graph keeps reading the tables that it was captured with, so they are kept for long.
_CACHED_TABLES = 4096


class BoxLayout(NamedTuple):
    """The grid shapes and settings that one object's boxes share; `PrimitiveLayout` in csrc/mvp/op.h."""

    template_shape: tuple[int, ...]
    """The template's voxels along (Z, Y, X)."""
    warp_shape: tuple[int, ...]
    """The warp's voxels along (Z, Y, X), or zeros if there is no warp."""
    fade_scale: float
    fade_exponent: float
    stride: int
    """Steps of the medium from one sample to the next: a power of two, up to `raymarch.MAX_STRIDE`."""


@dataclass(frozen=True)
class Medium:
    """MVP boxes and the camera that sees them. The poses are as in `ops.mvp`, without a batch axis."""

    positions: Tensor
    rotations: Tensor
    inverse_scales: Tensor
    templates: Tensor
    """`(V, 4)`: the voxels of one box after another."""
    warps: Tensor | None
    """`(V', 3)`: the warp voxels of one box after another."""
    layouts: Sequence[BoxLayout]
    counts: Sequence[int]
    """The number of consecutive boxes that have each layout."""
    step: float
    camera: Camera
    near: float
    far: float
    grayscale: bool

    def march(self, depth_limit: Tensor | None = None, splats: ProjectedGaussians | None = None) -> Frame:
        """Renders the samples that are nearer than `depth_limit`, `([B,] H, W)`.

        With `splats`, each sample is composited under those in front of it. Alpha stays that of the boxes,
        so this frame over the splats' own is the two interleaved.
        """
        if splats is None and len(set(self.layouts)) == 1:
            frame = self._march_uniform(depth_limit)
        else:
            frame = self._march_mixed(depth_limit, splats)
        grayscale = self.grayscale and (splats is None or splats.grayscale)
        return frame._replace(color=frame.color[..., :1]) if grayscale else frame

    @torch.no_grad()
    def depth_range(self) -> tuple[Tensor, Tensor]:
        """The minimum and maximum camera z that a sample's step may cover. There must be at least one box."""
        axis, translation = self.camera.viewmat[..., None, 2, :3], self.camera.viewmat[..., None, 2, 3]
        centers = (self.positions * axis).sum(-1) + translation
        extents = ((self.rotations * axis[..., None]).sum(-2) / self.inverse_scales).abs().sum(-1)
        extents = extents + self.step * axis.norm(dim=-1)
        return (centers - extents).min(), (centers + extents).max()

    def _march_uniform(self, depth_limit: Tensor | None) -> Frame:
        layout, count = self.layouts[0], len(self.positions)
        templates = self.templates.view(count, *layout.template_shape, 4)
        warps = None if self.warps is None else self.warps.view(count, *layout.warp_shape, 3)
        return render_boxes(
            (self.positions, self.rotations, self.inverse_scales, templates, warps), self.camera,
            self.step * layout.stride, layout.fade_scale, layout.fade_exponent,
            near=self.near, far=self.far, depth_limit=depth_limit,
        )  # fmt: skip

    def _march_mixed(self, depth_limit: Tensor | None, splats: ProjectedGaussians | None) -> Frame:
        checker, (width, height, camera_model) = TensorChecker(), check_camera(self.camera)
        boxes = (
            checker.check("positions", self.positions, ("N", 3)),
            checker.check("rotations", self.rotations, ("N", 3, 3)),
            checker.check("inverse_scales", self.inverse_scales, ("N", 3)),
            checker.check("template", self.templates, ("V", 4)),
            None if self.warps is None else checker.check("warp", self.warps, ("V'", 3)),
        )
        check_box_count("positions", checker.sizes["N"])
        ray_source = (
            *check_matrices(checker, self.camera),
            None
            if depth_limit is None
            else checker.check("depth_limit", depth_limit.detach(), (height, width)),
        )
        rows, counts = _layout_table(tuple(self.layouts), tuple(self.counts), self.positions.device)
        layouts = rows.repeat_interleave(counts, 0, output_size=len(self.positions))
        viewmats, intrinsics, depth_limits = (checker.expand_batch(tensor, 2) for tensor in ray_source)
        inputs = raymarch.MarchInputs(*boxes, None, None, None, viewmats, intrinsics, depth_limits, layouts)
        if splats:
            inputs = inputs._replace(
                splats=splats.geometry, splat_colors=splats.colors, tile_lists=splats.tile_lists
            )
        options = raymarch.MarchOptions(
            width,
            height,
            camera_model,
            self.step,
            0.0,
            1.0,
            math.inf,
            self.near,
            self.far,
            dispatch_route(inputs) != DIRECT,
        )
        return Frame(*raymarch.march(inputs, options))


@functools.lru_cache(_CACHED_TABLES)
@torch.inference_mode(False)
def _layout_table(
    layouts: tuple[BoxLayout, ...], counts: tuple[int, ...], device: torch.device
) -> tuple[Tensor, Tensor]:
    """The kernels' row for each layout, and the counts, cached on the device to save each render's upload."""
    rows, box, voxel, warp_voxel = [], 0, 0, 0
    for layout, count in zip(layouts, counts, strict=True):
        fade = np.array([layout.fade_scale, layout.fade_exponent], np.float32).view(np.int32).tolist()
        rows.append(
            [voxel, *layout.template_shape, warp_voxel, *layout.warp_shape, *fade, layout.stride, box]
        )
        box += count
        voxel += count * math.prod(layout.template_shape)
        warp_voxel += count * math.prod(layout.warp_shape)
    return torch.tensor(rows).to(device, torch.int32), torch.tensor(counts, device=device)
