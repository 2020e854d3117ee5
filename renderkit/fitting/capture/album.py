"""Photos with their cameras in the site's coordinates, ready for a step."""

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from renderkit.fitting.capture.plates import Plate
from renderkit.fitting.capture.site import Site
from renderkit.ops import Camera


class Page(NamedTuple):
    levels: Tensor
    mask: Tensor | None
    camera: Camera

    @classmethod
    def of(cls, plate: Plate, site: Site, device: torch.device) -> "Page":
        matrices = site.viewmat(plate.shot.viewmat), plate.lens.matrix()
        viewmat, intrinsics = (
            torch.tensor(matrix, dtype=torch.float32, device=device) for matrix in matrices
        )
        return cls(plate.levels, plate.mask, Camera(viewmat, intrinsics, *plate.lens.size, plate.lens.model))

    def over(self, background: Tensor) -> Tensor:
        """`(H, W, 3)`, from 0 to 1."""
        values = self.levels / 255
        if values.shape[2] == 3:
            return values
        return values[..., :3] + (1 - values[..., 3:]) * background


class Album:
    def __init__(self, pages: Sequence[Page], device: torch.device) -> None:
        self.pages, self.device = pages, device
        self.has_alpha = any(page.levels.shape[2] == 4 for page in pages)

    def __len__(self) -> int:
        return len(self.pages)

    def fetch(self, index: int) -> Page:
        """On the device. One from the host is sent while the steps before its own are still running."""
        page = self.pages[index]
        if page.levels.device == self.device:
            return page
        working = torch.cuda.current_stream(self.device)

        def sent(array: Tensor) -> Tensor:
            copy = array.to(self.device, non_blocking=True)
            copy.record_stream(working)
            return copy

        with torch.cuda.stream(self._courier):
            page = page._replace(
                levels=sent(page.levels), mask=None if page.mask is None else sent(page.mask)
            )
        working.wait_stream(self._courier)
        return page

    @cached_property
    def _courier(self) -> torch.cuda.Stream:
        return torch.cuda.Stream(self.device)
