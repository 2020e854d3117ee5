"""Scoring a scene on photos, and the pictures that show it beside them."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from renderkit import ops
from renderkit.compare import decibels
from renderkit.fitting.capture.album import Page
from renderkit.io.images import write_picture
from renderkit.io.picture import Picture
from renderkit.scene.module import Scene, background_of


class Comparison(NamedTuple):
    """A photo and its render over the scene's background, both rounded to 8 bits."""

    photo: Tensor
    drawn: Tensor
    weights: Tensor | None

    @classmethod
    @torch.no_grad()
    def of(cls, scene: Scene, page: Page) -> "Comparison":
        pictures = page.over(background_of(scene) or [0.0]), scene.render(camera=page.camera).color
        photo, drawn = ((picture.clamp(0, 1) * 255).round() / 255 for picture in pictures)
        return cls(photo, drawn, None if page.mask is None else page.mask[..., None] / 255)

    def psnr(self) -> float:
        squares = (self.drawn - self.photo).square()
        if self.weights is None:
            return decibels(squares.mean().item())
        return decibels(((squares * self.weights).mean() / self.weights.mean()).item())

    def ssim(self) -> float:
        """Where a mask hides the photo, the render is taken to equal it."""
        seen = self.drawn if self.weights is None else self.photo.lerp(self.drawn, self.weights)
        return ops.ssim(seen, self.photo).item()

    def pictures(self) -> Sequence[Picture]:
        return [Picture(values.cpu().numpy()) for values in self[:2] if values is not None]

    def side_by_side(self) -> Picture:
        return Picture(torch.cat([self.photo, self.drawn], 1).cpu().numpy())


@contextmanager
def writing() -> Iterator[Callable[[Path, Picture], None]]:
    """Gives a function that has other threads write a picture, and keeps only a few waiting."""
    threads = torch.get_num_threads()
    waiting: list[Future[None]] = []
    with ThreadPoolExecutor(threads, "renderkit-writer") as writers:

        def write(path: Path, picture: Picture) -> None:
            waiting.append(writers.submit(write_picture, path, picture))
            if len(waiting) > threads:
                waiting.pop(0).result()

        yield write
        for job in waiting:
            job.result()
