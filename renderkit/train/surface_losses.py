"""The terms of the loss that shape surfaces. csrc/surface_loss has the maths of all but `Flatness`."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from renderkit.errors import InputError
from renderkit.ops.camera import CAMERA_MODELS
from renderkit.ops.native import kernels, launch_context, maybe_to_dlpack, to_dlpack, workspace
from renderkit.primitives.gaussians3d.model import Gaussians3D
from renderkit.train.data import DEPTH_KINDS, TrainView

if TYPE_CHECKING:
    from renderkit.train.losses import RenderOutput

GEOMETRY_OUTPUTS = frozenset({"normal", "surface_depth"})
# A step matches one patch for each square of this many pixels a side.
_PATCH_STRIDE = {"cuda": 2, "cpu": 4}
# A prime by which the steps walk over that square's pixels.
_OFFSET_STEP = 7


@dataclass(frozen=True, kw_only=True)
class SurfaceTerm:
    """A `Loss` that the trainer computes natively, together with the others of its kind."""

    needs: ClassVar[frozenset[str]] = GEOMETRY_OUTPUTS

    start: float = 0.0
    """The progress from which a trainer adds it."""

    def __call__(self, out: "RenderOutput", view: TrainView) -> Tensor:
        return SurfaceLoss({self: 1.0})(out, view)


@dataclass(frozen=True, kw_only=True)
class Flatness(SurfaceTerm):
    """The mean of the 3D Gaussians' smallest scales, in the scene's units."""

    needs: ClassVar[frozenset[str]] = frozenset()

    def __call__(self, out: "RenderOutput", view: TrainView) -> Tensor:
        scales = [
            model.scales.min(1).values * model.to_world.scale
            for _, model in out.scene.objects.items()
            if isinstance(model, Gaussians3D) and model.count
        ]
        return torch.cat(scales).mean() if scales else out.alpha.new_zeros(())


@dataclass(frozen=True, kw_only=True)
class NormalConsistency(SurfaceTerm):
    """The distance between the rendered normals and those of the rendered depth, less at a photo's edges."""


@dataclass(frozen=True, kw_only=True)
class PatchConsistency(SurfaceTerm):
    """1 - NCC between 7x7 patches of the photo and their warps, by the surface, into its `neighbors`."""

    needs: ClassVar[frozenset[str]] = GEOMETRY_OUTPUTS | {"neighbors"}


@dataclass(frozen=True, kw_only=True)
class DepthLoss(SurfaceTerm):
    """The relative L1 error of the surface depth against `targets["depth"]`, by the view's `depth_kind`."""


@dataclass(frozen=True, kw_only=True)
class NormalLoss(SurfaceTerm):
    """1 - cos between the rendered normals and `targets["normal"]`: in camera space, and 0 where unknown."""


class SurfaceLoss:
    """The weighted sum of some surface terms."""

    def __init__(self, terms: Mapping[SurfaceTerm, float], scene_scale: float = 1.0) -> None:
        self.terms, self._scene_scale = terms, scene_scale
        self.needs = frozenset[str]().union(*(term.needs for term in terms))
        self.flatness, *self._weights = (
            sum(weight for term, weight in terms.items() if isinstance(term, kind))
            for kind in (Flatness, NormalConsistency, PatchConsistency, DepthLoss, NormalLoss)
        )
        self._grays = WeakTensorKeyDictionary()
        self._started: dict[int, SurfaceLoss] = {}

    def at(self, progress: float) -> "SurfaceLoss":
        """The terms that have started."""
        terms = {term: weight for term, weight in self.terms.items() if term.start <= progress}
        if len(terms) not in self._started:
            self._started = {len(terms): SurfaceLoss(terms, self._scene_scale)}
        return self._started[len(terms)]

    def native(self, view: TrainView, loss: Tensor, step: int) -> kernels.surface_loss.SurfaceLoss:
        """The kernel of all terms but flatness. It adds to `loss`, an int64 in units of `LOSS_UNIT`."""
        if not view.camera:
            raise InputError("a surface term needs views with cameras, and not one image")
        views = [view, *view.neighbors]
        if any(other.camera and other.camera.model == "ortho" for other in views):
            views = [view]  # a homography needs a centre of projection
        stride, size = _PATCH_STRIDE[loss.device.type], view.image.shape[:2]
        depth, normal = (
            _checked_target(view, key, shape) if weight else None
            for key, shape, weight in zip(
                ("depth", "normal"), (size, (*size, 3)), self._weights[2:], strict=True
            )
        )
        return kernels.surface_loss.SurfaceLoss(
            launch_context(loss.device), [*map(self._gray_view, views)], stride,
            step * _OFFSET_STEP % stride**2, maybe_to_dlpack(depth), DEPTH_KINDS.index(view.depth_kind),
            self._scene_scale, maybe_to_dlpack(normal), to_dlpack(loss), *self._weights,
        )  # fmt: skip

    def __call__(self, out: "RenderOutput", view: TrainView) -> Tensor:
        total = self.flatness * Flatness()(out, view) if self.flatness else out.alpha.new_zeros(())
        if not self.needs:
            return total
        if out.normal is None or out.surface_depth is None:
            raise InputError('a loss that calls a surface term must have its `needs`, such as {"normal"}')
        loss = torch.zeros(1, dtype=torch.int64, device=out.alpha.device)
        surface = torch.cat([out.normal, out.surface_depth[..., None]], 2)
        grad, native = torch.empty_like(surface), self.native(view, loss, out.step)
        scratch = workspace(native.scratch_bytes(), loss.device)
        native.loss_and_grad(
            *map(to_dlpack, (surface.detach(), out.alpha.detach().contiguous(), grad, scratch))
        )
        # The kernel's value, with the kernel's gradient.
        return total + loss[0] * kernels.ssim.loss_unit + ((surface - surface.detach()) * grad).sum()

    def _gray_view(self, view: TrainView) -> tuple[Any, Any, Any, int]:
        """A `GrayView` of csrc/surface_loss/task.h. Its grey levels are kept for as long as the image."""
        assert view.camera
        if (gray := self._grays.get(view.image)) is None:
            gray = self._grays[view.image] = _gray_levels(view)
        viewmat, intrinsics = (
            matrix.detach().to(gray.device, torch.float32).contiguous() for matrix in view.camera[:2]
        )
        return (
            to_dlpack(gray),
            to_dlpack(viewmat),
            to_dlpack(intrinsics),
            CAMERA_MODELS.index(view.camera.model),
        )


def _gray_levels(view: TrainView) -> Tensor:
    """`(H, W)` in int16: the sum of the three colours' bytes, and -1 where the mask is under a half."""
    colors, is_float = view.image[..., :3], view.image.is_floating_point()
    red, green, blue = ((colors.clamp(0, 1) * 255).round() if is_float else colors).to(torch.int16).unbind(2)
    gray = (red + green + blue).contiguous()
    return gray if view.mask is None else gray.masked_fill_(view.mask < (0.5 if is_float else 128), -1)


def _checked_target(view: TrainView, key: str, shape: tuple[int, ...]) -> Tensor | None:
    if (target := view.targets.get(key)) is None:
        return None
    if target.shape != shape:
        raise InputError(f"targets[{key!r}]: expected shape {tuple(shape)}, got {tuple(target.shape)}")
    return target.detach().to(view.image.device, torch.float32).contiguous()
