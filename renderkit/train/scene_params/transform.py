"""A 3D object's transform, as a scene parameter."""

from collections.abc import Collection
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from renderkit.geometry.camera_math import camera_axes
from renderkit.geometry.rotations import quat_multiply, rotvec_to_quat
from renderkit.geometry.sim3 import Similarity
from renderkit.geometry.tensor_math import matmul_exact
from renderkit.geometry.transforms import DifferentiableSim3, transform_points
from renderkit.primitives.base3d import Primitive3D
from renderkit.scene.camera_matrices import spec_viewmat
from renderkit.scene.camera_schema import CameraSpec
from renderkit.scene.framing import SceneBounds
from renderkit.scene.module import RenderRequest
from renderkit.train.scene_params.base import Deltas, SceneParam

_SIZES = {"scale": 1, "rotate": 3, "translate": 3}
# A step in depth changes the image least, so it is this many times as long.
_DEPTH_UNIT = 3.0


class TransformParam(SceneParam):
    """A Sim(3) delta along the camera's axes. With `translate`, it pivots about the object's own centre."""

    @staticmethod
    def names(object_name: str) -> list[str]:
        return [f"objects.{object_name}.transform.{key}" for key in _SIZES]

    def __init__(
        self,
        object_name: str,
        model: Primitive3D,
        camera: CameraSpec,
        names: Collection[str],
        device: torch.device,
    ) -> None:
        self.model, self.start, self.to_world = model, model.spec.transform, model.to_world
        self.keys = {
            key: name for key, name in zip(_SIZES, self.names(object_name), strict=True) if name in names
        }
        self.sizes = {name: _SIZES[key] for key, name in self.keys.items()}
        bounds, axes = SceneBounds.from_models([model]), camera_axes(spec_viewmat(camera))
        pivot = bounds.center if "translate" in self.keys else self.start.translate
        units = np.array([[1], [1], [0 if camera.model == "ortho" else _DEPTH_UNIT]])
        self.axes, self.units, self.pivot, self.quat, self.translation = (
            torch.tensor(values, dtype=torch.float64, device=device)
            for values in (
                axes,
                bounds.radius(bounds.center) * axes * units,
                pivot,
                self.to_world.quat,
                self.to_world.translation,
            )
        )

    def _change(self, deltas: Deltas) -> DifferentiableSim3:
        """The transform from where the object stood at the start."""
        scale, rotate, translate = (
            deltas[self.keys[key]] if key in self.keys else self.pivot.new_zeros(size)
            for key, size in _SIZES.items()
        )
        rotation = DifferentiableSim3(
            scale[0].exp(), rotvec_to_quat(matmul_exact(rotate, self.axes)), self.pivot
        )
        return replace(
            rotation,
            translation=transform_points(-self.pivot, rotation) + matmul_exact(translate, self.units),
        )

    def apply(self, request: RenderRequest, deltas: Deltas) -> RenderRequest:
        change = self._change(deltas)
        factor, quat = change.scale * self.to_world.scale, quat_multiply(change.quat, self.quat)
        transform = DifferentiableSim3(factor, quat, transform_points(self.translation, change))
        return replace(
            request,
            settings=replace(
                request.settings,
                transform_overrides={**request.settings.transform_overrides, self.model: transform},
            ),
        )

    def values(self, deltas: Deltas) -> dict[str, Any]:
        change = self._change(deltas)
        total = Similarity(
            change.scale.item(), tuple(change.quat.tolist()), tuple(change.translation.tolist())
        )
        total = total.compose(Similarity.from_trs(self.start.translate, self.start.rotate, self.start.scale))
        values = {
            "scale": total.scale,
            "rotate": total.euler_degrees(self.start.rotate).tolist(),
            "translate": list(total.translation),
        }
        return {name: values[key] for key, name in self.keys.items()}
