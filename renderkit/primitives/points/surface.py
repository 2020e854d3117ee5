"""Rendered points as depth layers, for compositing with other objects."""

import torch
from torch import Tensor

from renderkit.ops import Fragments, Frame
from renderkit.ops.capacity import may_synchronize
from renderkit.primitives.base3d import PixelIndex, Surface


class DiscSurface(Surface):
    """A surface with several fragments in each pixel, because a disc's rim shows what lies behind it."""

    def __init__(
        self, frame: Frame, fragments: Fragments, radii: Tensor, opacities: Tensor, colors: Tensor
    ) -> None:
        """Takes the inputs and outputs of `ops.points`. `radii` are in pixels."""
        super().__init__(frame)
        self._fragments = fragments
        self._columns = radii[..., None], opacities[..., None], colors

    def depth_range(self) -> tuple[Tensor, Tensor]:
        depths = self._fragments.depth.detach()
        return depths[..., 0].clamp(min=0), depths.amax(-1).clamp(min=0)

    def layers(self, pixels: PixelIndex) -> list[Frame]:
        batch = self.frame.alpha.shape[:-2]
        table = torch.cat([column.expand(*batch, -1, -1) for column in self._columns], -1).flatten(0, -2)
        indices, depths, distances = (array[pixels].unbind(-1) for array in self._fragments)
        # Empty slots gather rows all over the table, or their zero gradients would all scatter to one.
        dummy_rows = torch.arange(indices[0].numel(), device=table.device).view(indices[0].shape) % len(table)
        layers: list[Frame] = []
        for index, depth, dist2 in zip(indices, depths, distances, strict=True):
            valid = index >= 0
            if layers and may_synchronize() and not valid.any():
                break
            rows = table.index_select(0, index.where(valid, dummy_rows).flatten()).unflatten(0, index.shape)
            rows = rows.where(valid[..., None], 1)
            alpha = (rows[..., 1] * (1 - dist2 / rows[..., 0] ** 2).clamp(min=0)).where(valid, 0)
            layers.append(Frame(alpha[..., None] * rows[..., 2:], alpha, depth.where(valid, 0)))
        return layers
