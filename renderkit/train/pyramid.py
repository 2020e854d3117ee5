"""The training views at a lower resolution, for a coarse-to-fine schedule."""

from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional

from renderkit.train.data import TrainView, Views


class Pyramid:
    """Downscales each view when it is first asked for, and keeps the views of the present level."""

    def __init__(self, views: Views) -> None:
        self._views, self._factor = views, 1.0
        self._level: dict[int, TrainView] = {}

    def fetch(self, index: int, factor: float) -> TrainView:
        """A view as it is stored, with its sides divided by `factor`."""
        if factor != self._factor:
            self._factor, self._level = factor, {}
        if view := self._level.get(index):
            return view
        view = downscale(self._views.fetch(index), factor)
        if self._views.stored[index].image.device == self._views.device:  # or it has no room on the device
            self._level[index] = view
        return view


def downscale(view: TrainView, factor: float) -> TrainView:
    """The view through a triangle filter, in its own dtype. What its mask hides has no part in the result."""
    if factor == 1 or not (camera := view.camera):
        return view
    width, height = (max(round(side / factor), 1) for side in (camera.width, camera.height))
    intrinsics = camera.K.clone()
    intrinsics[0] *= width / camera.width
    intrinsics[1] *= height / camera.height

    def resize(image: Tensor) -> Tensor:
        planes = image.permute(2, 0, 1)[None].float()
        resized = functional.interpolate(planes, (height, width), mode="bilinear", antialias=True)
        return resized[0].permute(1, 2, 0)

    def stored(values: Tensor) -> Tensor:
        values = values if view.image.is_floating_point() else values.round().clamp_(max=255)
        return values.to(view.image.dtype, memory_format=torch.contiguous_format).contiguous()

    if view.mask is None:
        image, mask = resize(view.image), None
    else:
        weights = view.mask[..., None].float()
        resized = resize(weights)
        image, mask = resize(view.image * weights) / resized.clamp(min=1e-6), stored(resized[..., 0])
    camera = camera._replace(K=intrinsics, width=width, height=height)
    return replace(view, image=stored(image), mask=mask, camera=camera)
