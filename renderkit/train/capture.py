"""Loads a capture for training: splits its views, counts all that is left out, and normalises the cameras."""

import warnings
import zlib
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from renderkit.errors import InputError
from renderkit.geometry.sim3 import Float64Array, Similarity
from renderkit.io.captures import PosedImage, read_capture
from renderkit.io.captures.colors import assign_tone_curve
from renderkit.io.captures.file_warnings import warn_about_files
from renderkit.io.clouds import Cloud
from renderkit.scene.schema import DepthKind
from renderkit.train.capture_views import LoadedView, checksum_numbers, load_views
from renderkit.train.config import DEFAULT_HOLDOUT, DEFAULT_MAX_SIDE
from renderkit.train.data import Dataset
from renderkit.train.default_camera import default_camera
from renderkit.train.init_points import parallax_depth
from renderkit.train.normalize import find_normalization

# With fewer photos, all are needed for depth.
_MIN_PHOTOS_TO_HOLD_OUT = 3

Split = tuple[list[LoadedView], list[LoadedView]]
"""The views that train, and those held out."""
RecoverSplit = Callable[[Split, Float64Array | None], tuple[Split, Similarity] | None]


@dataclass(frozen=True)
class LoadedCapture:
    """A capture's views and SfM points, in its own coordinates."""

    path: Path
    train: list[LoadedView]
    test: list[LoadedView]
    points: Cloud | None
    to_capture: Similarity
    """The transform from normalised coordinates."""
    holdout: int | None
    """None if the capture has its own split."""
    max_side: int
    files: tuple[Path, ...]
    device: torch.device
    is_recovered: bool
    """Whether the views and the normalisation are those that an old run began with."""
    depth_kind: DepthKind | None = None
    """What the views' `depth` targets hold, if they have any. A metric one is in normalised units."""
    background: list[float] | None = None
    """The colour that its images were rendered over, if it says."""
    is_rendered: bool = False
    """Whether `renderkit render` wrote it, so that its maps' meaning is known."""

    def dataset(self) -> Dataset:
        kind = self.depth_kind or "metric"
        train, test = (
            [replace(view.to_train_view(self.to_capture, self.device), depth_kind=kind) for view in part]
            for part in (self.train, self.test)
        )
        data = Dataset.from_stored(train, test, self.device)
        data.capture = self
        return data

    def normalized_points(self) -> Float64Array:
        """The SfM points `(N, 6)`: positions in normalised coordinates, and colours, grey if it has none."""
        if self.points is None:
            raise InputError(f"{self.path}: has no SfM points")
        positions = self.to_capture.inverse().apply(self.points.positions)
        colors = np.full_like(positions, 0.5) if self.points.colors is None else self.points.colors
        return np.hstack([positions, colors])

    def default_camera(self) -> tuple[dict[str, Any], tuple[int, int]]:
        return default_camera(self.train, self.to_capture)

    @property
    def default_background(self) -> list[float]:
        return self.background or default_background((self.train, self.test))

    def fingerprint(self, background: list[float] | None) -> int:
        """The checksum by which a resumed run knows its capture."""
        ids = [
            [(view.checksums, view.source.crop_radius) for view in part] for part in (self.train, self.test)
        ]
        points = None if self.points is None else self.points.positions
        return capture_fingerprint(ids, points, self.to_capture, background)


def load_capture(
    path: Path,
    holdout: int | None,
    max_side: int | None,
    device: torch.device,
    recover: RecoverSplit | None = None,
) -> LoadedCapture:
    """Loads a capture. `recover` may return the views and the normalisation that an old run began with."""
    capture, side = read_capture(path), max_side or DEFAULT_MAX_SIDE[device.type]
    if holdout is None and not _own_split(capture.images):
        holdout = DEFAULT_HOLDOUT
    split = _load_split(path, capture.images, holdout, side, device)
    points = None if capture.points is None else capture.points.positions
    recovered = recover(split, points) if recover else None
    train, test = _drop_hidden(path, recovered[0] if recovered else split)
    to_capture = recovered[1] if recovered else find_normalization(train, points, parallax_depth)
    if not max_side:
        _warn_of_downscaling(path, [*train, *test], side)
    files = (
        *capture.files,
        *(file for image in capture.images for file in (*image.files, *image.priors.values())),
    )
    return LoadedCapture(
        path, train, test, capture.points, to_capture, holdout, side, files, device, bool(recovered),
        background=capture.background, is_rendered=capture.is_rendered,
    )  # fmt: skip


def default_background(split: Split) -> list[float]:
    """White if any photo has alpha, and else black."""
    return [float(any(view.image.shape[2] == 4 for part in split for view in part))]


def capture_fingerprint(
    view_ids: Sequence[Sequence[object]],
    points: Float64Array | None,
    to_capture: Similarity,
    background: object,
) -> int:
    cloud = None if points is None else checksum_numbers(points)
    return zlib.crc32(repr((view_ids, cloud, checksum_numbers(to_capture.matrix()), background)).encode())


def _own_split(images: Sequence[PosedImage]) -> tuple[list[PosedImage], list[PosedImage]] | None:
    train, val, test = (
        [image for image in images if image.split == name] for name in ("train", "val", "test")
    )
    return (train, test or val) if train and (test or val) else None


def _load_split(
    path: Path, images: Sequence[PosedImage], holdout: int | None, max_side: int, device: torch.device
) -> Split:
    """Splits the photos and loads them. A `holdout` of None stands for the capture's own split.

    Photos are split before panoramas are cut, so no face is scored beside a face that was trained on.
    """
    if holdout is None and (own := _own_split(images)):
        train, test = own
    elif not holdout or len(images) < _MIN_PHOTOS_TO_HOLD_OUT:
        train, test = list(images), []
    else:
        train, test = (
            [image for index, image in enumerate(images) if index % holdout],
            list(images[::holdout]),
        )
    if unused := {image.name for image in images} - {image.name for image in (*train, *test)}:
        problem = f"left out the {len(unused):,} photo(s) of its `val` split, as its `test` split is scored"
        warn_about_files(path, f"{problem} (--holdout N uses them all)", unused)
    views = load_views(assign_tone_curve([*train, *test], torch.get_num_threads()), max_side, device)
    views.sort(key=lambda view: view.source.face or "")  # so that every Nth view is not always one face
    test_names = {image.name for image in test}
    return (
        [view for view in views if view.source.name not in test_names],
        [view for view in views if view.source.name in test_names],
    )


def _drop_hidden(path: Path, split: Split) -> Split:
    """Drops the views whose masks hide everything. A panorama's face may go, and no photo is lost by that."""
    train, test = ([view for view in part if not view.is_hidden] for part in split)
    kept = [*train, *test]
    if hidden := {view.source.name for part in split for view in part} - {view.source.name for view in kept}:
        problem = "whose mask hides everything, as when it is all black"
        warnings.warn(f"skipped {len(hidden):,} photo(s) {problem}, such as {min(hidden)}", stacklevel=2)
    _warn_of_dropped_pixels(path, kept)
    if not train:
        raise InputError(
            f"{path}: its masks leave no photo to train on; a mask is white where it counts, and a "
            "dynamic_mask black"
        )
    return train, test


def _warn_of_downscaling(path: Path, views: Sequence[LoadedView], max_side: int) -> None:
    if sizes := {view.source.name: view.shrunk_from for view in views if view.shrunk_from}:
        width, height = max(sizes.values(), key=max)
        warnings.warn(
            f"{path}: downscaled {len(sizes):,} photo(s) of up to {width}x{height} for views of {max_side:,} "
            "pixels a side; --max-side keeps more",
            stacklevel=2,
        )


def _warn_of_dropped_pixels(path: Path, views: Sequence[LoadedView]) -> None:
    fractions: dict[str, dict[str, float]] = defaultdict(dict)
    for view in views:
        for reason, fraction in view.dropped.items():
            if fraction:
                fractions[reason][view.source.name] = fraction
    for reason, by_name in fractions.items():
        percent = float(f"{100 * sum(by_name.values()) / len(by_name):.2g}")
        warn_about_files(path, f"{percent:g}% of the pixels of {len(by_name):,} photo(s) {reason}", by_name)
