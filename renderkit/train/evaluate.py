"""Scores a scene on a dataset, and makes the images that compare the two."""

import math
import warnings
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor

from renderkit import ops
from renderkit.compare import difference, match_channels, mse_to_psnr, psnr
from renderkit.io.images.buffer import CHECKER_SIZE, ImageBuffer
from renderkit.io.images.writer import write_uint8_png
from renderkit.io.threads import map_row_chunks
from renderkit.ops.native import launch_context
from renderkit.scene.module import Scene, render_image, render_request
from renderkit.train.config import DEFAULT_CAPTURE_LOSS, DEFAULT_HOLDOUT
from renderkit.train.data import Dataset, TrainView, Views
from renderkit.train.losses import RenderOutput, WeightedLoss, background_rgb, masked_mean
from renderkit.train.optim import Adam
from renderkit.train.scene_params.per_view import (
    DELTA_SHAPE,
    PoseExposureDelta,
    borrow_exposures,
    per_view_groups,
)
from renderkit.train.target_image import TargetImage

# `fit_psnr` is over at most this many training views, as early stopping asks for it every few steps.
_FIT_PSNR_VIEWS = 16
_PLACEMENT_VIEWS = 4
# Test-time alignment takes this many steps, with this factor on the learning rates.
_ALIGN_STEPS, _ALIGN_LR_SCALE = 40, 3.0
# A panel of compare.png is at most this many pixels a side.
_PANEL_SIDE = 2048


class Comparison(NamedTuple):
    """A view's photo and its render, over the scene's background and rounded to 8 bits."""

    photo: Tensor
    render: Tensor
    mask: Tensor | None
    delta: PoseExposureDelta

    def psnr(self) -> float:
        return mse_to_psnr(masked_mean((self.render - self.photo).square(), self.mask).item())

    def ssim(self) -> float:
        """The SSIM, with the render taken to equal the photo where a mask hides that."""
        render = self.render if self.mask is None else self.photo.lerp(self.render, self.mask[..., None])
        return ops.ssim(render, self.photo).item()

    def side_by_side(self) -> ImageBuffer:
        return ImageBuffer(torch.cat([self.photo, self.render], 1).cpu().numpy())


@dataclass(frozen=True)
class Evaluator:
    """Scores a scene as it stands."""

    scene: Scene
    data: Dataset
    deltas: Mapping[str, Tensor] = field(default_factory=dict)
    """The `poses` and the `exposure` of the training views, if they are refined."""
    refine: Collection[str] = ()
    loss_weights: Mapping[str, float] = field(default_factory=dict)
    """Those of the photometric terms, for test-time alignment."""
    exposures: Tensor | None = None
    """The training views' exposures less their mean, if the strategy trained those, for `psnr_corrected`."""

    def scored_views(self) -> Views:
        """The held-out views, or else every 8th training view."""
        return self.data.test or self.data.train[::DEFAULT_HOLDOUT]

    def evaluate(
        self,
        on_view: Callable[[int, Comparison], object] = lambda *_: None,
        deltas: Sequence[PoseExposureDelta] | None = None,
        exposures: Sequence[Tensor] | None = None,
    ) -> dict[str, Any]:
        """The mean `psnr` and `ssim`, and for views with cameras the figures of each.

        `deltas` replace the corrections of the scored views: those trained, or else found by alignment.
        `exposures` replace `scored_exposures`.
        """
        if self.data.target:
            return image_scores(self.data.target, render_image(self.scene))
        views, records = self.scored_views(), list[dict[str, Any]]()
        exposures = exposures or self.scored_exposures()
        for index in range(len(views)):
            view = views.fetch(index)
            if deltas is not None:
                delta = deltas[index]
            elif self.data.test or not self.deltas:
                delta = self.test_time_align(view)
            else:
                delta = PoseExposureDelta.for_view(self.deltas, index * DEFAULT_HOLDOUT)
            on_view(index, comparison := self.compare(view, delta))
            records.append({"name": view.name, "psnr": comparison.psnr(), "ssim": comparison.ssim()})
            if exposures:
                records[-1]["psnr_corrected"] = self.compare(
                    view, delta._replace(exposure=exposures[index])
                ).psnr()
        means = {key: _mean_score(record[key] for record in records) for key in records[0] if key != "name"}
        return means | {"views": records}

    def scored_exposures(self) -> list[Tensor] | None:
        """The exposure of each scored view: borrowed by a held-out one, and else its own."""
        if self.exposures is None:
            return None
        if self.data.test:
            return borrow_exposures(self.data, self.exposures)
        return list(self.exposures[::DEFAULT_HOLDOUT])

    def fit_psnr(self) -> float:
        """The PSNR of what the fit was asked to match."""
        if self.data.target:
            return image_fit_psnr(self.data.target, render_image(self.scene))
        train = self.data.train
        return _mean_score(
            self.compare(train.fetch(index), PoseExposureDelta.for_view(self.deltas, index)).psnr()
            for index in train.evenly_spaced(_FIT_PSNR_VIEWS)
        )

    def held_out_psnr(self, max_views: int) -> float:
        """The PSNR of some held-out views, without test-time alignment."""
        test = self.data.test
        return _mean_score(self.compare(test.fetch(index)).psnr() for index in test.evenly_spaced(max_views))

    def warn_if_misplaced(self, model: Path) -> None:
        """Warns if a flat colour would match the photos better than the scene does."""
        train = self.data.train
        comparisons = [self.compare(train.fetch(index)) for index in train.evenly_spaced(_PLACEMENT_VIEWS)]
        flat = (one._replace(render=one.photo.mean((0, 1)).expand_as(one.photo)) for one in comparisons)
        if (score := _mean_score(one.psnr() for one in comparisons)) < _mean_score(
            one.psnr() for one in flat
        ):
            warnings.warn(
                f"{model}: scores {score:.1f} dB, less than a flat colour would. Is it of this capture, and "
                "in its coordinates? A run and its splats.ply are; the upright splats that `convert` and "
                "`Scene.save` write without `--frame capture` are not",
                stacklevel=2,
            )

    def preview(self) -> NDArray[np.uint8]:
        """The image, or the first scored view, beside its render."""
        if not self.data.target:
            return self.compare(self.scored_views().fetch(0)).side_by_side().to_uint8()
        images = match_channels(self.data.target.source.image, render_image(self.scene))
        return np.hstack([image.clip().over_checkerboard().to_uint8() for image in images])

    @torch.no_grad()
    def compare(self, view: TrainView, delta: PoseExposureDelta = PoseExposureDelta()) -> Comparison:  # noqa: B008
        photo = view.over(background_rgb(self.scene, self.data.device))
        render = self._render(view, delta).color
        wanted, found = ((image.clamp(0, 1) * 255).round() / 255 for image in (photo.image, render))
        return Comparison(wanted, found, photo.mask, delta)

    @torch.enable_grad()
    def test_time_align(self, view: TrainView) -> PoseExposureDelta:
        """Optimises a held-out view's corrections, of the kinds that are refined, with the scene frozen."""
        if not (groups := per_view_groups(self.refine, self.data, 1)):
            return PoseExposureDelta()
        device, background = self.data.device, background_rgb(self.scene, self.data.device)
        optimizer = Adam(groups, dict.fromkeys(groups, DELTA_SHAPE), device)
        leaves = {kind: torch.nn.Parameter(state[0]) for kind, state in optimizer.states.items()}
        loss = WeightedLoss(
            self.loss_weights if any(self.loss_weights.values()) else DEFAULT_CAPTURE_LOSS, self.data, {}
        )
        losses = torch.zeros(2, dtype=torch.int64, device=device)
        with _frozen(self.scene):
            for number, progress in enumerate(np.linspace(0, 1, _ALIGN_STEPS).tolist(), 1):
                out = self._render(view, PoseExposureDelta(**leaves))
                optimizer.backward(loss.outputs_and_grads(out, view, background, losses), [*leaves.values()])
                optimizer.prepare_step(number, _ALIGN_LR_SCALE, progress).apply(launch_context(device))
        return PoseExposureDelta(**{kind: leaf.detach() for kind, leaf in leaves.items()})

    def _render(self, view: TrainView, delta: PoseExposureDelta) -> RenderOutput:
        """`Scene.render`, with the exposure applied before the background."""
        assert view.camera
        request = render_request(self.scene, delta.apply_pose(view.camera))
        frame = replace(request, background=None).render()
        return RenderOutput(
            delta.apply_exposure(frame, request.background), frame.alpha, frame.depth, self.scene
        )


def image_scores(target: TargetImage, rendered: ImageBuffer) -> dict[str, float]:
    """`psnr` and `ssim` are what any library finds between render.png and the target, as they are stored."""
    image = target.source.image
    saved, wanted = match_channels(rendered.round_to_8_bit(), image.clip() if image.is_float else image)
    ssim = ops.ssim(*(torch.from_numpy(one.pixels).to(target.pixels.device) for one in (saved, wanted)))
    stored = psnr(saved.pixels, wanted.pixels)
    is_plain = not (wanted.has_alpha or image.is_float or target.mask is not None)
    return {
        "psnr": stored,
        "ssim": ssim.item(),
        "fit_psnr": stored if is_plain else image_fit_psnr(target, rendered),
    }


def _mean_score(scores: Iterable[float]) -> float:
    """The mean over views. One that matches exactly, such as a black one, has no PSNR that could count."""
    return fmean([score for score in scores if score != math.inf] or [math.inf])


def image_fit_psnr(target: TargetImage, rendered: ImageBuffer) -> float:
    """The PSNR of the saved image, premultiplied and weighted by the mask."""
    image = target.source.image
    saved, wanted = match_channels(rendered if image.is_float else rendered.round_to_8_bit(), image)
    return psnr(saved.premultiply(), wanted.premultiply(), target.source.weights, target.data_range)


def write_comparison(path: Path, target: ImageBuffer, rendered: ImageBuffer) -> None:
    """Writes target, result and error side by side; one above another if the image is a wide strip."""
    factor = math.ceil(max(target.size) / _PANEL_SIDE)
    target, rendered = target.fold_emission_into_alpha(), rendered.fold_emission_into_alpha()

    def panels(rows: slice) -> list[NDArray[np.uint8]]:
        wanted, found = (ImageBuffer(one.pixels[rows]).clip() for one in (target, rendered))
        images = wanted, found, difference(found, wanted).heatmap()
        # Pillow's box filter: imageio does not resize.
        return [
            np.asarray(Image.fromarray(one.over_checkerboard().to_uint8()).reduce(factor)) for one in images
        ]

    chunks = map_row_chunks(panels, target.pixels.shape, math.lcm(factor, 2 * CHECKER_SIZE))
    axis = 0 if target.size[0] > 2 * target.size[1] else 1
    pixels = np.concatenate([np.concatenate(panel) for panel in zip(*chunks, strict=True)], axis)
    write_uint8_png(path, pixels, rendered.profile)


@contextmanager
def _frozen(scene: Scene) -> Iterator[None]:
    trained = [array.requires_grad_(False) for array in scene.parameters() if array.requires_grad]
    try:
        yield
    finally:
        for array in trained:
            array.requires_grad_()
