"""The terms of the loss, and their weighted sum."""

import math
import warnings
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial, update_wrapper
from typing import Any, Protocol, TypeGuard

import torch
from torch import Tensor

from renderkit import ops
from renderkit.errors import suggestion
from renderkit.ops.native import kernels, launch_context, maybe_to_dlpack, to_dlpack
from renderkit.scene.module import Scene, get_background
from renderkit.train.config import OptionError, validate_options
from renderkit.train.data import Dataset, TrainView
from renderkit.train.surface_losses import SurfaceLoss, SurfaceTerm

# Each view's last loss and MSE are kept as integers in this unit, as the kernel's sums are.
LOSS_UNIT: float = kernels.ssim.loss_unit


@dataclass(frozen=True)
class RenderOutput:
    """What a step has rendered of a view, with gradients."""

    color: Tensor
    """`(H, W, C)`, over the same background as the view's image."""
    alpha: Tensor
    """`(H, W)`."""
    depth: Tensor
    """`(H, W)`: the expected camera z, and 0 where nothing is rendered."""
    scene: Scene
    """The scene with its present parameters, for a regulariser."""
    normal: Tensor | None = None
    """`(H, W, 3)`, as in a `GeometryFrame`, if a term of the loss `needs` this or the next."""
    surface_depth: Tensor | None = None
    """`(H, W)`."""
    step: int = 0
    """The steps that came before this one."""


class Loss(Protocol):
    """A term of the loss: any function from a render and its view to a scalar tensor.

    It may have an attribute `needs`: a set of any of `normal`, `surface_depth` and `neighbors`.
    """

    def __call__(self, out: RenderOutput, view: TrainView, /) -> Tensor: ...


@dataclass(frozen=True)
class L2:
    """The mean squared error of the colour, under the view's mask."""

    def __call__(self, out: RenderOutput, view: TrainView) -> Tensor:
        return masked_mean((out.color - view.image).square(), view.mask)


@dataclass(frozen=True)
class L1:
    """The mean absolute error of the colour, under the view's mask."""

    def __call__(self, out: RenderOutput, view: TrainView) -> Tensor:
        return masked_mean((out.color - view.image).abs(), view.mask)


@dataclass(frozen=True)
class SSIM:
    """1 - SSIM of the colour. Where the mask hides the image, the render is taken to equal it."""

    data_range: float = 1.0

    def __call__(self, out: RenderOutput, view: TrainView) -> Tensor:
        color = (
            out.color if view.mask is None else view.image + (out.color - view.image) * view.mask[..., None]
        )
        return 1 - ops.ssim(*torch.broadcast_tensors(color, view.image), data_range=self.data_range)


# Added to a subpixel step's weights, whose sum is 0 if a mask leaves no two pixels side by side.
_MIN_WEIGHT = 1e-20

LossTerms = str | Loss | Mapping[Any, float]
_BUILT_IN: dict[str, Loss] = {"l2": L2(), "l1": L1(), "ssim": SSIM()}


def masked_mean(values: Tensor, mask: Tensor | None) -> Tensor:
    """The mean of `(H, W, C)` values, weighted by an `(H, W)` mask."""
    return (
        values.mean() if mask is None else (values * mask[..., None]).sum() / (mask.sum() * values.shape[2])
    )


def split_terms(terms: LossTerms, option: str = "losses") -> tuple[dict[str, float], dict[Loss, float]]:
    """The weights of the built-in terms by name, and those of the caller's own functions."""
    if isinstance(terms, str):
        return validate_options(loss=terms).loss.model_dump(), {}
    if not (isinstance(terms, Mapping) or callable(terms)):
        raise OptionError((option,), f"expected a name, a function or their weights, got {terms!r}")
    if not isinstance(terms, Mapping | Hashable):  # such as a plain dataclass
        terms, needs = (
            update_wrapper(partial(terms), type(terms), ("__name__",), ()),
            getattr(terms, "needs", ()),
        )
        vars(terms).update(needs=needs)
    built_in, custom = dict.fromkeys(_BUILT_IN, 0.0), {}
    for term, weight in (terms if isinstance(terms, Mapping) else {terms: 1.0}).items():
        name = term if isinstance(term, str) else next((k for k, v in _BUILT_IN.items() if v == term), None)
        if not (isinstance(weight, int | float) and 0 <= weight < math.inf):
            raise OptionError((option,), f"the weight of {term_name(term)} must be 0 or more, got {weight!r}")
        if name in built_in:
            built_in[name] += weight
        elif isinstance(term, type):
            raise OptionError((option,), f"{term.__name__} is a class; write {term.__name__}()")
        elif not callable(term):
            raise OptionError((option,), f"unknown term {term!r}{suggestion(str(term), _BUILT_IN)}")
        elif weight or _is_native(term):  # whose zero replaces a default
            custom[term] = weight
    if not (any(custom.values()) or any(built_in.values())):
        raise OptionError((option,), "at least one term needs a weight above 0")
    return built_in, custom


def term_name(term: object) -> str:
    return term if isinstance(term, str) else getattr(term, "__name__", type(term).__name__)


class WeightedLoss:
    """The sum of the built-in photometric terms, the surface terms and the caller's own."""

    def __init__(self, terms: LossTerms, data: Dataset, defaults: Mapping[SurfaceTerm, float]) -> None:
        """Each of the `defaults` counts unless the terms have one of its class."""
        (self.weights, others), target = split_terms(terms), data.target
        surface = {term: weight for term, weight in others.items() if _is_native(term)}
        if surface and target:
            raise OptionError(
                ("loss",), f"{term_name(next(iter(surface)))} is for views with cameras, not one image"
            )
        self.custom = {term: weight for term, weight in others.items() if term not in surface}
        given = {*map(type, surface)}
        surface |= {term: weight for term, weight in defaults.items() if type(term) not in given}
        self.surface = SurfaceLoss(
            {term: weight for term, weight in surface.items() if weight}, data.scene_scale
        )
        self.needs = frozenset[str]().union(*map(_needs_of, self.custom))
        """What the caller's own terms need."""
        self.target, self._has_warned = target, False
        built_in = {**_BUILT_IN, "ssim": SSIM(target.data_range if target else 1.0)}
        self._photometric = {built_in[name]: weight for name, weight in self.weights.items() if weight}
        self.scale = target.area / target.peak if target else 1.0
        """A factor that keeps the gradients' squares within float32, for a huge, dark or bright image."""

    def native(self, view: TrainView, background: Tensor, losses: Tensor) -> kernels.ssim.PhotometricLoss:
        """The photometric terms' kernel for a uint8 view. It leaves the loss and the MSE in `losses`."""
        arrays = to_dlpack(view.image), maybe_to_dlpack(view.mask), to_dlpack(background), to_dlpack(losses)
        return kernels.ssim.PhotometricLoss(launch_context(losses.device), *arrays, *self.weights.values())

    def outputs_and_grads(
        self, out: RenderOutput, view: TrainView, background: Tensor, losses: Tensor
    ) -> list[tuple[Tensor, Tensor | None]]:
        """The tensors that the backward pass starts from, each with its gradient unless it is a scalar.

        `losses` gets a camera view's loss and MSE. An image's come from `measure`, when they are wanted.
        """
        if self.target:
            total = self._of_image(out, view, balanced=True) + _weighted_sum(
                self.custom, out, view.over(None)
            )
            return [(total * self.scale, None)]
        if view.image.is_floating_point():
            view = view.over(background)
            total = out.alpha.new_zeros(()) + _weighted_sum({**self._photometric, **self.custom}, out, view)
            losses.copy_(torch.stack([total, L2()(out, view)]).detach() / LOSS_UNIT)
            return [(total, None)]
        grad = torch.empty_like(out.color, memory_format=torch.contiguous_format)
        color = to_dlpack(out.color.detach().contiguous())
        self.native(view, background, losses).loss_and_grad(color, to_dlpack(grad))
        if not self.custom:
            return [(out.color, grad)]
        total = _weighted_sum(self.custom, out, view.over(background))
        losses[0] += (total.detach() / LOSS_UNIT).long()
        return [(out.color, grad)] * bool(self._photometric) + [(total, None)]

    def of_subpixel_view(self, out: RenderOutput, view: TrainView) -> Tensor:
        """The photometric terms on an interpolation of the image, whose mask's weights may pass 1."""
        assert self.target and view.mask is not None
        mask = view.mask + _MIN_WEIGHT
        view, weight = replace(view, mask=mask / mask.max()), mask.sum() / self.target.area
        total: Tensor = self._of_image(out, view, balanced=True) * weight * self.scale
        return total

    def check_finite(self, grad: Tensor) -> None:
        """Warns once of a NaN or an infinity in the gradient, for which Adam takes no step. Synchronises."""
        if not (self._has_warned or grad.sum().isfinite()):
            self._has_warned, names = True, ", ".join(map(term_name, self.custom))
            warnings.warn(
                f"the loss with {names} has a NaN or infinite gradient, so the values that this reaches are "
                "not trained in such steps",
                stacklevel=2,
            )

    def measure(self, out: RenderOutput, view: TrainView) -> Tensor:
        """The loss and the MSE of an image."""
        total = self._of_image(out, view, balanced=False) + _weighted_sum(self.custom, out, view.over(None))
        return torch.stack([total, L2()(with_alpha(out, view), view)])

    def _of_image(self, out: RenderOutput, view: TrainView, *, balanced: bool) -> Any:
        """The photometric terms over colour and alpha.

        `balanced` scales alpha to the colours' range, so that neither drowns the other in a dark or bright
        image.
        """
        assert self.target
        out = with_alpha(out, view)
        if balanced and view.has_alpha:
            out = replace(out, color=out.color * self._balance)
            view = replace(view, image=view.image * self._balance)
        return _weighted_sum(self._photometric, out, view)

    @cached_property
    def _balance(self) -> Tensor:
        assert self.target
        return self.target.peak / self.target.channel_scale.flatten()


def _is_native(term: object) -> TypeGuard[SurfaceTerm]:
    """Whether it is a built-in surface term, and not a caller's subclass of one."""
    return isinstance(term, SurfaceTerm) and type(term).__module__ == SurfaceTerm.__module__


def _needs_of(term: Loss) -> set[str]:
    needs = getattr(term, "needs", ())
    names, known = {needs} if isinstance(needs, str) else {*needs}, [*ops.GeometryFrame._fields, "neighbors"]
    for name in sorted(map(str, names.difference(known))):
        raise OptionError(("loss",), f"{term_name(term)} needs the unknown {name!r}{suggestion(name, known)}")
    return names


def background_rgb(scene: Scene, device: torch.device) -> Tensor:
    """`(3,)`: the colour that photos with alpha are composited over. Black stands for a transparent one."""
    return torch.tensor(get_background(scene) or [0.0], device=device).expand(3).clone()


def with_alpha(out: RenderOutput, view: TrainView) -> RenderOutput:
    """The render with alpha as its colour's last channel, if the view's image has that."""
    return replace(out, color=torch.cat([out.color, out.alpha[..., None]], 2)) if view.has_alpha else out


def _weighted_sum(terms: Mapping[Any, float], out: RenderOutput, view: TrainView) -> Any:
    """The terms' sum as a scalar tensor, or 0 if there are none."""
    total: Any = 0
    for term, weight in terms.items():
        value = term(out, view)
        if not isinstance(value, Tensor) or value.numel() != 1:
            found = f"shape {tuple(value.shape)}" if isinstance(value, Tensor) else type(value).__name__
            raise TypeError(f"the loss {term_name(term)} must return a scalar tensor, not {found}")
        total = total + weight * value.reshape(())
    return total
