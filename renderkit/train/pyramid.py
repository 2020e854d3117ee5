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
        view = downscale(whole := self._views.fetch(index), factor)
        if whole is self._views.stored[index]:  # or it has no room on the device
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

    def subsample(target: Tensor) -> Tensor:
        """A depth or normal map by its nearest pixels, as a filter would blend two surfaces."""
        rows, columns = (
            ((torch.arange(new, device=target.device) + 0.5) * (old / new)).long()
            for old, new in zip(target.shape, (height, width), strict=False)
        )
        return target[rows[:, None], columns]

    targets = {
        key: subsample(target)
        for key in ("depth", "normal")
        if getattr(target := view.targets.get(key), "shape", ())[:2] == view.image.shape[:2]
        and target is not None
    }
    camera = camera._replace(K=intrinsics, width=width, height=height)
    return replace(view, image=stored(image), mask=mask, camera=camera, targets={**view.targets, **targets})
