"""What a capture's fit learns from, and the gradient of one photo through autograd."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from renderkit.fitting.capture.album import Album, Page
from renderkit.ops.native import kernels, maybe_to_dlpack, to_dlpack
from renderkit.ranks import Ranks
from renderkit.scene.schema import LossSpec

# Photos with alpha are seen over one of this many colours, so that paint cannot stand in for coverage.
_BACKGROUNDS = 61


@dataclass(frozen=True)
class Lesson:
    album: Album
    loss: LossSpec
    background: list[float]
    refine: Collection[str] = ()
    seed: int = 0
    ranks: Ranks = Ranks()  # noqa: RUF009

    def pick(self, step: int) -> tuple[int, Tensor]:
        """This rank's photo and background. The ranks go through one order of the photos in each pass."""
        turn = step * self.ranks.world_size + self.ranks.rank
        passes, within = divmod(turn, len(self.album))
        return _order(self.seed, passes, len(self.album))[within], self._colors[turn % len(self._colors)]

    def photo(self, place: Any, page: Page, background: Tensor, errors: Tensor) -> Any:
        """As the kernels take it. They leave its loss and its mean squared error in `errors`."""
        arrays = to_dlpack(page.levels), maybe_to_dlpack(page.mask), to_dlpack(background), to_dlpack(errors)
        return kernels.ssim.PhotometricLoss(place, *arrays, self.loss.l2, self.loss.l1, self.loss.ssim)

    @cached_property
    def backdrop(self) -> Tensor:
        """The scene's own background."""
        return torch.tensor(self.background, dtype=torch.float32, device=self.album.device).expand(3).clone()

    @cached_property
    def _colors(self) -> Sequence[Tensor]:
        if not self.album.has_alpha:
            return [self.backdrop]
        return self.backdrop.new_tensor(np.random.RandomState(self.seed).random((_BACKGROUNDS, 3))).unbind()


@lru_cache(2)
def _order(seed: int, passes: int, photos: int) -> list[int]:
    order: list[int] = np.random.RandomState([seed, passes]).permutation(photos).tolist()
    return order


def backpropagate(
    photo: kernels.ssim.PhotometricLoss, drawn: Tensor, leaves: Sequence[Tensor], into: Iterable[Tensor]
) -> None:
    """Writes the gradients of a native photo's loss."""
    upstream = torch.empty_like(drawn, memory_format=torch.contiguous_format)
    photo.loss_and_grad(to_dlpack(drawn.detach().contiguous()), to_dlpack(upstream))
    gradients = torch.autograd.grad(drawn, leaves, upstream, materialize_grads=True)
    for stored, gradient in zip(into, gradients, strict=True):
        stored.copy_(gradient)
