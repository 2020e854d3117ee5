"""The fused forward pass, loss and backward pass of 3D Gaussians (csrc/gaussians3d/training_bind.cpp)."""

from typing import Self

import torch

from renderkit.io.splats.data import sh_degree_of
from renderkit.ops.camera import CAMERA_MODELS
from renderkit.ops.capacity import IntersectionCapacity
from renderkit.ops.gaussians3d import DEFAULT_FAR
from renderkit.ops.native import kernels, launch_context, maybe_to_dlpack, to_dlpack, workspace
from renderkit.primitives.base import RenderSettings
from renderkit.primitives.gaussians3d.model import Gaussians3D
from renderkit.train.backend import Problem
from renderkit.train.data import TrainView
from renderkit.train.optim import Adam


class FusedGaussians3D:
    """Writes one view's gradient in one native call, which does not wait for the device."""

    def __init__(
        self,
        problem: Problem,
        name: str,
        model: Gaussians3D,
        settings: RenderSettings,
        capacity: IntersectionCapacity,
    ) -> None:
        self._name, self._model, self._capacity = name, model, capacity
        self._planes, self._device = (settings.near, min(settings.far, DEFAULT_FAR)), problem.data.device
        viewmats = problem.data.viewmats @ model.to_world.matrix()
        self._viewmats = torch.tensor(viewmats, dtype=torch.float32, device=self._device).unbind()

    @classmethod
    def create(
        cls, problem: Problem, settings: RenderSettings, capacity: IntersectionCapacity
    ) -> Self | None:
        """The pass, if only one object's RGB Gaussians and exposure train, on uint8 and built-in terms."""
        (name, model), *others = problem.scene.objects.items()
        if others or not isinstance(model, Gaussians3D) or model.colors.shape[1] != 3 or problem.loss.custom:
            return None
        if problem.data.target or any(view.image.is_floating_point() for view in problem.data.train.stored):
            return None
        arrays = {name for name, _ in problem.scene.named_parameters()}
        return (
            cls(problem, name, model, settings, capacity)
            if model.count and problem.groups.keys() <= {*arrays, "exposure"}
            else None
        )

    def attach(self, optimizer: Adam) -> None:
        """Binds the kernels to the object's arrays. A frozen one's gradient goes to scratch memory."""
        model = self._model
        arrays = {"harmonics": model.means.new_zeros(model.count, 0, 3), **model.arrays()}
        params, grads = [], []
        for key in model.spec.ARRAYS:
            grad = optimizer.grads.get(f"objects.{self._name}.{key}")
            params.append(to_dlpack(arrays[key].detach()))
            grads.append(to_dlpack(torch.empty_like(arrays[key]) if grad is None else grad))
        self._max_sh_degree = sh_degree_of(arrays["harmonics"].shape[1])
        self._workspace = workspace(0, self._device)
        exposure = optimizer.states["exposure"][0] if "exposure" in optimizer.states else None
        self._native = kernels.gaussians3d.TrainStep(
            launch_context(self._device), params, grads, maybe_to_dlpack(exposure),
            maybe_to_dlpack(optimizer.grads.get("exposure")), to_dlpack(self._capacity.max_intersections),
            to_dlpack(optimizer.skip), model.spec.antialiased, *self._planes, model.spec.blur,
        )  # fmt: skip

    def forward_backward(
        self,
        index: int,
        view: TrainView,
        loss: kernels.ssim.PhotometricLoss,
        surface: kernels.surface_loss.SurfaceLoss | None,
        flatness: float,
        sh_degree: int,
        adam_step: kernels.adam.Step | None,
    ) -> None:
        """Writes the gradient for one view, or sets Adam's `skip` if the tile lists overflow.

        Given Adam's step, it takes the SH's part of that here, and does not write their gradient.
        """
        camera, capacity = view.camera, self._capacity.capacity
        assert camera
        needed = self._native.workspace_bytes(
            launch_context(self._device), camera.width, camera.height, capacity, surface is not None
        )
        if len(self._workspace) < needed:
            self._workspace = workspace(needed, self._device)
        self._native.forward_backward(
            loss, surface, flatness * self._model.to_world.scale, index,
            to_dlpack(self._viewmats[index]), to_dlpack(camera.K),
            CAMERA_MODELS.index(camera.model), min(sh_degree, self._max_sh_degree),
            to_dlpack(self._workspace), capacity, adam_step,
        )  # fmt: skip
