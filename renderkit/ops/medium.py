"""The boxes of several MVP objects as one medium, which is marched with any 3D Gaussians that lie in it."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from renderkit.ops import marching
from renderkit.ops.camera import Camera, check_camera, take_matrices
from renderkit.ops.checks import Arguments
from renderkit.ops.frame import Frame
from renderkit.ops.gaussians3d import ProjectedGaussians
from renderkit.ops.mvp import check_box_count, draw
from renderkit.ops.registry import DIRECT, route_of

# A CUDA graph keeps reading the tables that it was captured with, so they are kept for long.
_CACHED_TABLES = 4096


class Layout(NamedTuple):
    """What the boxes of one object share. `BoxLayout` in csrc/mvp/op.h is made from it."""

    template_shape: tuple[int, ...]
    """(Z, Y, X)."""
    warp_shape: tuple[int, ...]
    """Likewise, or zeros if there is no warp."""
    fade_scale: float
    fade_exponent: float
    stride: int
    """The medium's steps from one sample to the next: a power of two, up to `marching.MAX_STRIDE`."""


@dataclass(frozen=True)
class Medium:
    """Boxes before a camera. The poses are as in `ops.mvp`, without a batch axis."""

    positions: Tensor
    rotations: Tensor
    inverse_scales: Tensor
    templates: Tensor
    """`(V, 4)`: the voxels of one box after another."""
    warps: Tensor | None
    """`(V', 3)`, likewise."""
    layouts: Sequence[Layout]
    counts: Sequence[int]
    """The boxes with each layout, in their order."""
    step: float
    camera: Camera
    near: float
    far: float
    grey: bool

    def march(self, limit: Tensor | None = None, splats: ProjectedGaussians | None = None) -> Frame:
        """Renders the samples that are nearer than `limit`, `([B,] H, W)`.

        With `splats`, each sample is composited under those in front of it. Alpha stays that of the boxes,
        so this frame over the splats' own is the two interleaved.
        """
        if splats is None and len(set(self.layouts)) == 1:
            frame = self._march_uniform(limit)
        else:
            frame = self._march_mixed(limit, splats)
        grey = self.grey and (splats is None or splats.grey)
        return frame._replace(color=frame.color[..., :1]) if grey else frame

    @torch.no_grad()
    def depth_range(self) -> tuple[Tensor, Tensor]:
        """The least and the greatest camera z that a sample's step may cover. There must be a box."""
        axis, shift = self.camera.viewmat[..., None, 2, :3], self.camera.viewmat[..., None, 2, 3]
        centres = (self.positions * axis).sum(-1) + shift
        extents = ((self.rotations * axis[..., None]).sum(-2) / self.inverse_scales).abs().sum(-1)
        extents = extents + self.step * axis.norm(dim=-1)
        return (centres - extents).min(), (centres + extents).max()

    def _march_uniform(self, limit: Tensor | None) -> Frame:
        layout, count = self.layouts[0], len(self.positions)
        templates = self.templates.view(count, *layout.template_shape, 4)
        warps = None if self.warps is None else self.warps.view(count, *layout.warp_shape, 3)
        return draw(
            (self.positions, self.rotations, self.inverse_scales, templates, warps), self.camera,
            self.step * layout.stride, layout.fade_scale, layout.fade_exponent,
            near=self.near, far=self.far, limit=limit,
        )  # fmt: skip

    def _march_mixed(self, limit: Tensor | None, splats: ProjectedGaussians | None) -> Frame:
        arguments, (width, height, lens) = Arguments(), check_camera(self.camera)
        boxes = (
            arguments.take("positions", self.positions, ("N", 3)),
            arguments.take("rotations", self.rotations, ("N", 3, 3)),
            arguments.take("inverse_scales", self.inverse_scales, ("N", 3)),
            arguments.take("template", self.templates, ("V", 4)),
            None if self.warps is None else arguments.take("warp", self.warps, ("V'", 3)),
        )
        check_box_count("positions", arguments.sizes["N"])
        sight = (
            *take_matrices(arguments, self.camera),
            None if limit is None else arguments.take("limit", limit.detach(), (height, width)),
        )
        rows, counts = _layout_table(tuple(self.layouts), tuple(self.counts), self.positions.device)
        layouts = rows.repeat_interleave(counts, 0, output_size=len(self.positions))
        viewmats, intrinsics, limits = (arguments.batched(tensor, 2) for tensor in sight)
        inputs = marching.Inputs(*boxes, None, None, None, viewmats, intrinsics, limits, layouts)
        if splats:
            inputs = inputs._replace(
                splats=splats.geometry, splat_colors=splats.colors, tile_lists=splats.tile_lists
            )
        options = marching.Options(
            width,
            height,
            lens,
            self.step,
            0.0,
            1.0,
            math.inf,
            self.near,
            self.far,
            route_of(inputs) != DIRECT,
        )
        return Frame(*marching.march(inputs, options))


@functools.lru_cache(_CACHED_TABLES)
@torch.inference_mode(False)
def _layout_table(
    layouts: tuple[Layout, ...], counts: tuple[int, ...], device: torch.device
) -> tuple[Tensor, Tensor]:
    """The kernels' row for each layout, and the counts, kept on the device so that no frame uploads them."""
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
