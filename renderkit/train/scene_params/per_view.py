"""Corrections to each view's pose and exposure, which are trained with the scene."""

import math
from bisect import bisect
from collections.abc import Collection, Mapping
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from renderkit.geometry.camera_math import centers_and_forwards
from renderkit.geometry.rotations import quat_to_rotmat, rotvec_to_quat
from renderkit.geometry.tensor_math import matmul_exact
from renderkit.ops import Camera, Frame
from renderkit.train.data import Dataset
from renderkit.train.optim import ParamGroup

DELTA_SHAPE = 2, 3


def per_view_groups(kinds: Collection[str], data: Dataset, views: int) -> dict[str, ParamGroup]:
    """The groups of the `poses` and the `exposure` of this many views. The first's rate is in pixels.

    Each view's row gets a gradient once an epoch, which inflates Adam's step by sqrt(views); the rate is
    divided by that.
    """
    groups, scale = {}, 1 / math.sqrt(views)
    if "poses" in kinds:
        angle = data.pixel_size / data.scene_scale
        units = torch.tensor([[angle], [data.pixel_size]], device=data.device)
        groups["poses"] = ParamGroup(0.15, 0.05, lr_scale=units * scale)
    if "exposure" in kinds:
        groups["exposure"] = ParamGroup(5e-3, 0.05, lr_scale=scale)
    return groups


def borrow_exposures(data: Dataset, exposures: Tensor) -> list[Tensor]:
    """An exposure for each held-out view, from the training views' rows. It reads no held-out pixel.

    Half is that of its neighbours by name, as a camera's automatic exposure drifts with time. Half is that
    of the views with the most similar poses, as it also follows what is in view.
    """
    names = [view.name for view in data.train.stored]
    in_order, borrowed = sorted(set(names)), []
    centers, forwards = centers_and_forwards(data.viewmats)
    for view in data.test.stored:
        assert view.camera
        center, forward = centers_and_forwards(view.camera.viewmat[None].cpu().double().numpy())
        squares = (((centers - center) / data.scene_scale) ** 2 + (forwards - forward) ** 2).sum(1)
        by_pose, after = (squares + 1e-9) ** -2, bisect(in_order, view.name)
        by_name = np.isin(names, in_order[max(after - 1, 0) : after + 1]) if view.name else by_pose
        weights = exposures.new_tensor((by_pose / by_pose.sum() + by_name / by_name.sum()) / 2)
        borrowed.append((exposures * weights[:, None, None]).sum(0))
    return borrowed


class PoseExposureDelta(NamedTuple):
    """One view's corrections."""

    poses: Tensor | None = None
    """The camera's rotation vector about its centre, and its translation, in the scene's axes."""
    exposure: Tensor | None = None
    """Each channel's log gain, and its offset, from the render to the photo."""

    @classmethod
    def for_view(cls, deltas: Mapping[str, Tensor], index: int | Tensor) -> "PoseExposureDelta":
        """A view's rows less their mean over the views, so that the scene keeps its place and brightness."""
        rows = {}
        for kind in cls._fields:
            if (values := deltas.get(kind)) is not None:
                one_hot = torch.arange(len(values), device=values.device) == index
                rows[kind] = (values * one_hot[:, None, None]).sum(0) - values.mean(0)
        return cls(**rows)

    def apply_pose(self, camera: Camera) -> Camera:
        if self.poses is None:
            return camera
        viewmat = camera.viewmat
        rotvec, translation = self.poses.to(viewmat)
        axes = matmul_exact(viewmat[:, :3], quat_to_rotmat(rotvec_to_quat(rotvec)[None])[0])
        center = translation - matmul_exact(viewmat[:3, 3], viewmat[:3, :3])
        last_column = functional.pad(-matmul_exact(center, axes[:3].T), (0, 1), value=1)
        return camera._replace(viewmat=torch.cat([axes, last_column[:, None]], 1))

    def apply_exposure(self, frame: Frame, background: Tensor | None) -> Tensor:
        """The RGB image that the photo should be, from a frame with no background. None stands for black."""
        color, alpha = frame.color.expand(-1, -1, 3), frame.alpha[..., None]
        if self.exposure is not None:
            color = color * self.exposure[0].exp() + alpha * self.exposure[1]
        return color if background is None else color + (1 - alpha) * background
