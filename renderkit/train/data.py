"""What a trainer learns from: views, and datasets of them. An image is a dataset of one view."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from itertools import combinations
from pathlib import Path
from statistics import fmean, median
from typing import TYPE_CHECKING, Any, get_args, overload

import numpy as np
import torch
from numpy.typing import NDArray
from PIL.Image import Image
from torch import Tensor

from renderkit.errors import InputError, suggestion
from renderkit.geometry.camera_math import camera_position, stereo_neighbors
from renderkit.geometry.sim3 import Float64Array
from renderkit.io.images.buffer import ImageBuffer
from renderkit.io.images.reader import read_image, to_image_buffer
from renderkit.ops import Camera
from renderkit.ops.native import choose_device
from renderkit.ranks import Ranks
from renderkit.reconstruct.backdrop import find_backdrop
from renderkit.scene.schema import DepthKind
from renderkit.train.config import validate_options
from renderkit.train.target_image import MaskedImage, TargetImage, apply_mask

if TYPE_CHECKING:
    from renderkit.train.capture import LoadedCapture

PathOrPixels = str | os.PathLike[str] | Tensor | NDArray[Any] | Image

# In the order of `DepthKind` in csrc/surface_loss/task.h.
DEPTH_KINDS = get_args(DepthKind)
# Views are composited over this many random backgrounds in turn, so that alpha is supervised.
_RANDOM_BACKGROUNDS = 61
# A step has this many neighbours, of that many which lie about this far away, in distances to the subject.
_NEIGHBORS, _NEIGHBOR_CANDIDATES, _NEIGHBOR_BASELINE = 2, 6, 0.25
# The photos' statistics come from this many of them.
_SAMPLED_VIEWS = 8
# A pixel is on an edge if it differs this much from its left and upper neighbours together.
_EDGE_CONTRAST = 24 / 255
# Photos show a background colour if this fraction of their pixels is this near to it.
_BACKDROP_FRACTION, _BACKDROP_TOLERANCE = 0.2, 2.5 / 255


@dataclass(frozen=True)
class TrainView:
    """An image to match, with the camera that saw it."""

    image: Tensor
    """`(H, W, C)`: grey or RGB, and then any alpha, by which the colour is premultiplied."""
    mask: Tensor | None = None
    """`(H, W)`: each pixel's weight in the loss."""
    camera: Camera | None = None
    """None stands for the scene's own."""
    targets: Mapping[str, Tensor] = field(default_factory=dict)
    """Further images for a loss to read, such as `depth`."""
    name: str = ""
    neighbors: tuple["TrainView", ...] = ()
    """Nearby views, which a trainer samples for a loss that `needs` them."""
    depth_kind: DepthKind = "metric"
    """What `targets["depth"]` holds: camera z, or else z or 1 / z up to a scale and a shift."""

    @property
    def has_alpha(self) -> bool:
        return self.image.shape[2] in (2, 4)

    def to_float(self) -> "TrainView":
        """The view with values from 0 to 1, if it holds uint8."""
        if self.image.is_floating_point():
            return self
        return replace(self, image=self.image / 255, mask=None if self.mask is None else self.mask / 255)

    def over(self, background: Tensor | None) -> "TrainView":
        """The view as a loss gets it: floats over a background, with any alpha as `targets["alpha"]`."""
        view = self.to_float()
        if not view.has_alpha:
            return view
        color, alpha = view.image[..., :-1], view.image[..., -1]
        color = color if background is None else color + (1 - alpha[..., None]) * background
        return replace(view, image=color, targets={**view.targets, "alpha": alpha})


class _UploadedTargets(dict[str, Tensor]):
    """A stored view's targets, with some copied to the device. An assignment reaches the stored ones too."""

    def __init__(self, stored: Any, uploaded: Mapping[str, Tensor]) -> None:
        super().__init__({**stored, **uploaded})
        self._stored = stored

    def __setitem__(self, key: str, target: Tensor) -> None:
        super().__setitem__(key, target)
        self._stored[key] = target


class Views(Sequence[TrainView]):
    """A sequence of float32 views on a device. It stores them as they came: perhaps uint8, or on the host."""

    def __init__(self, stored: Sequence[TrainView], device: torch.device) -> None:
        self.stored, self.device = stored, device

    def __len__(self) -> int:
        return len(self.stored)

    @overload
    def __getitem__(self, index: int) -> TrainView: ...
    @overload
    def __getitem__(self, index: slice) -> "Views": ...
    def __getitem__(self, index: int | slice) -> "TrainView | Views":
        if isinstance(index, slice):
            return Views(self.stored[index], self.device)
        return self.fetch(index).to_float()

    def __repr__(self) -> str:
        return f"Views({len(self)} on {self.device})"

    def evenly_spaced(self, count: int) -> list[int]:
        """The indices of at most `count` views."""
        indices: list[int] = np.linspace(0, len(self), min(len(self), count), False).astype(int).tolist()
        return indices

    def fetch(self, index: int) -> TrainView:
        """A view as it is stored. One on the host is uploaded while the steps before its own still run."""
        view = self.stored[index]
        if self.device.type == "cpu":
            return view
        on_host = [
            key
            for key, value in view.targets.items()
            if isinstance(value, Tensor) and value.is_cpu and value.is_pinned()
        ]
        if view.image.device == self.device and not on_host:
            return view
        compute_stream = torch.cuda.current_stream(self.device)

        def upload(array: Tensor) -> Tensor:
            copy = array.to(self.device, non_blocking=True)
            copy.record_stream(compute_stream)
            return copy

        with torch.cuda.stream(self._copy_stream):
            mask = None if view.mask is None else upload(view.mask)
            targets = _UploadedTargets(view.targets, {key: upload(view.targets[key]) for key in on_host})
            view = replace(
                view, image=upload(view.image), mask=mask, targets=targets if on_host else view.targets
            )
        compute_stream.wait_stream(self._copy_stream)
        return view

    @cached_property
    def _copy_stream(self) -> torch.cuda.Stream:
        return torch.cuda.Stream(self.device)


class Dataset:
    """Views to train on, and views that are held out."""

    target: TargetImage | None = None
    """The image of `from_image`."""
    capture: "LoadedCapture | None" = None
    """What `from_capture` read."""

    def __init__(
        self,
        train: Sequence[TrainView],
        test: Sequence[TrainView] = (),
        *,
        scene_scale: float | None = None,
        device: str | torch.device = "auto",
    ) -> None:
        """Takes RGB or RGBA views with cameras. Images of uint8 train fastest.

        Args:
            scene_scale: the distance from the cameras to the subject, which scales the learning rates of
                positions. Default: the cameras' mean distance from their centroid.
        """
        if not len(train):
            raise InputError("train: has no views")
        if not (scene_scale is None or 0 < scene_scale < np.inf):
            raise InputError(f"scene_scale: expected a positive number, got {scene_scale}")
        self.device = choose_device(device)
        self.train, self.test = (
            Views(
                [_validate(view, f"{part}[{index}]", self.device) for index, view in enumerate(views)],
                self.device,
            )
            for part, views in (("train", train), ("test", test))
        )
        spread = np.linalg.norm(self.camera_positions - self.camera_positions.mean(0), axis=1).mean()
        self.scene_scale = scene_scale or float(spread) or 1.0

    @classmethod
    def from_capture(
        cls,
        path: str | os.PathLike[str],
        *,
        holdout: int | None = None,
        max_side: int | None = None,
        priors: bool = True,
        depth_kind: str | None = None,
        device: str | torch.device = "auto",
    ) -> "Dataset":
        """Reads a capture as `renderkit fit` does: undistorted, split, and with normalised cameras.

        Without `priors`, its depth and normal maps are left unread.
        """
        from renderkit.train.capture import load_capture  # late, so that an image's fit starts sooner
        from renderkit.train.priors import with_priors

        options = validate_options(holdout=holdout, max_side=max_side, depth_kind=depth_kind)
        capture = load_capture(Path(path), options.holdout, options.max_side, choose_device(device))
        return (with_priors(capture, options) if priors else capture).dataset()

    @classmethod
    def from_image(
        cls, image: PathOrPixels, mask: PathOrPixels | None = None, *, device: str | torch.device = "auto"
    ) -> "Dataset":
        """One view, through the scene's own camera. The image and the mask are paths or arrays."""
        images = _read(image, "image"), None if mask is None else _read(mask, "mask")
        return cls.from_target(apply_mask(*images, "image", "mask")[0], choose_device(device))

    @classmethod
    def from_target(cls, source: MaskedImage, device: torch.device) -> "Dataset":
        target = TargetImage(source, device)
        data = cls.from_stored([TrainView(target.pixels.permute(1, 2, 0), target.mask)], [], device)
        data.target = target
        return data

    @classmethod
    def from_stored(cls, train: list[TrainView], test: list[TrainView], device: torch.device) -> "Dataset":
        """Takes views of our own making as they are, with a `scene_scale` of 1."""
        data = cls.__new__(cls)
        data.device, data.scene_scale = device, 1.0
        data.train, data.test = Views(train, device), Views(test, device)
        return data

    def subset(self, indices: Iterable[int]) -> "Dataset":
        """A capture with only these training views. Its coordinates and held-out views are the same."""
        capture = self.require_capture()
        if not (train := [capture.train[index] for index in indices]):
            raise InputError("indices: names no view")
        return replace(capture, train=train).dataset()

    def __repr__(self) -> str:
        return f"Dataset({len(self.train)} train, {len(self.test)} test, device={str(self.device)!r})"

    @property
    def scene_to_capture(self) -> Float64Array | None:
        """The 4x4 transform from the cameras' coordinates to those of the capture that they came from."""
        return self.capture.to_capture.matrix() if self.capture else None

    def sfm_points(self) -> tuple[Tensor, Tensor]:
        """The capture's points in the cameras' coordinates, and their colours: `(N, 3)` each."""
        rows = torch.tensor(
            self.require_capture().normalized_points(), dtype=torch.float32, device=self.device
        )
        return rows[:, :3].contiguous(), rows[:, 3:].contiguous()

    def require_target(self) -> TargetImage:
        if not self.target:
            raise InputError("this is for a dataset of one image, from Dataset.from_image")
        return self.target

    def require_capture(self) -> "LoadedCapture":
        if not self.capture:
            raise InputError("this is for a dataset from Dataset.from_capture")
        return self.capture

    @property
    def device_memory(self) -> float:
        """The bytes of a GPU's memory."""
        is_cuda = self.device.type == "cuda"
        return torch.cuda.get_device_properties(self.device).total_memory if is_cuda else np.inf

    @cached_property
    def has_alpha(self) -> bool:
        return any(view.has_alpha for view in self.train.stored)

    @cached_property
    def cameras(self) -> list[Camera]:
        return [view.camera for view in self.train.stored if view.camera]

    @cached_property
    def viewmats(self) -> Float64Array:
        """`(V, 4, 4)`, of the training views."""
        return torch.stack([camera.viewmat for camera in self.cameras]).cpu().double().numpy()

    @cached_property
    def camera_positions(self) -> Float64Array:
        return np.stack([*map(camera_position, self.viewmats)])

    @cached_property
    def pixel_size(self) -> float:
        """The length that a pixel spans at the subject."""
        return self.scene_scale / median(self._focal_lengths)

    @property
    def max_focal_length(self) -> float:
        return max(map(abs, self._focal_lengths))

    @cached_property
    def _focal_lengths(self) -> list[float]:
        focals: list[float] = torch.stack([camera.K for camera in self.cameras])[:, 0, 0].tolist()
        return focals

    @cached_property
    def detail(self) -> float:
        """The fraction of the training pixels that lie on an edge, and that no mask hides."""
        fractions = []
        for image, mask in self._pixel_samples:
            steps = (image[1:, 1:] - image[:-1, 1:]).abs() + (image[1:, 1:] - image[1:, :-1]).abs()
            on_edge = steps[..., :3].mean(2) > _EDGE_CONTRAST
            fractions.append(float((on_edge * mask[1:, 1:]).sum()) / mask.numel())
        return fmean(fractions)

    def shows_background(self, color: list[float] | None) -> bool:
        """Whether much of the photos has just this colour, as a studio's or a renderer's backdrop does."""
        fractions = []
        for image, mask in self._pixel_samples:
            errors = (image[..., :3] - image.new_tensor(color or [0.0])).abs().amax(2)
            fractions.append(float(((errors < _BACKDROP_TOLERANCE) * mask).sum() / mask.sum()))
        return fmean(fractions) >= _BACKDROP_FRACTION

    def find_backdrop(self) -> list[float] | None:
        """The one flat colour behind the subject, if opaque photos show much of one."""
        images = [self.train.stored[index].image for index in self.train.evenly_spaced(_SAMPLED_VIEWS)]
        color = None if self.has_alpha else find_backdrop([image.cpu() for image in images])
        levels = None if color is None else [level / 255 for level in color.tolist()]
        return levels if levels and self.shows_background(levels) else None

    @property
    def masked_fraction(self) -> float:
        """The fraction of the training pixels that masks hide."""
        return 1 - fmean(float(mask.sum()) / mask.numel() for _, mask in self._pixel_samples)

    @property
    def _pixel_samples(self) -> Iterator[tuple[Tensor, Tensor]]:
        """The images and the masks of a few training views."""
        for index in self.train.evenly_spaced(_SAMPLED_VIEWS):
            view = self.train[index]
            yield view.image, torch.ones_like(view.image[..., 0]) if view.mask is None else view.mask


class ViewSampler:
    """Chooses each step's view and background. The ranks share one shuffled order in each epoch."""

    def __init__(
        self, data: Dataset, background: Tensor, seed: int, ranks: Ranks, *, random_background: bool = False
    ) -> None:
        self.count, self.seed, self.ranks, self.backgrounds = len(data.train), seed, ranks, [background]
        self.is_random = (data.has_alpha or random_background) and not data.target
        if self.is_random:
            colors = np.random.RandomState(seed).random((_RANDOM_BACKGROUNDS, 3))
            self.backgrounds = list(background.new_tensor(colors))

    def sample(self, step: int) -> tuple[int, Tensor]:
        number = step * self.ranks.world_size + self.ranks.rank
        epoch, offset = divmod(number, self.count)
        index = _shuffled(self.seed, epoch, self.count)[offset] if self.count > 1 else 0
        return index, self.backgrounds[number % len(self.backgrounds)]


class NeighborSampler:
    """Chooses the views that a step's patches are matched in, from among its view's stereo neighbours."""

    def __init__(self, data: Dataset, seed: int) -> None:
        self._data, self._seed = data, seed
        self._pairs: dict[int, list[tuple[int, ...]]] = {}

    def sample(self, index: int, step: int) -> tuple[int, ...]:
        if index not in self._pairs:
            baseline = _NEIGHBOR_BASELINE * self._data.scene_scale
            candidates = stereo_neighbors(self._data.viewmats, index, baseline, _NEIGHBOR_CANDIDATES)
            self._pairs[index] = [*combinations(candidates, min(_NEIGHBORS, len(candidates)))]
        pairs = self._pairs[index]
        return pairs[hash((self._seed, step)) % len(pairs)]


@lru_cache(2)
def _shuffled(seed: int, epoch: int, count: int) -> list[int]:
    order: list[int] = np.random.RandomState([seed, epoch]).permutation(count).tolist()
    return order


def _read(image: PathOrPixels, name: str) -> ImageBuffer:
    return read_image(Path(image)) if isinstance(image, str | os.PathLike) else to_image_buffer(image, name)


def _validate(view: TrainView, name: str, device: torch.device) -> TrainView:
    """A caller's view on the device, with contiguous tensors of the types that the kernels take."""
    if not (isinstance(view, TrainView) and isinstance(view.camera, Camera)):
        raise InputError(f"{name}: expected a TrainView with an ops.Camera; for one image, use from_image")
    image, size = torch.as_tensor(view.image).detach(), (view.camera.height, view.camera.width)
    if image.shape not in ((*size, 3), (*size, 4)) or not (
        image.is_floating_point() or image.dtype == torch.uint8
    ):
        raise InputError(
            f"{name}.image: expected floats or uint8 of shape {(*size, 3)} or {(*size, 4)}, as the camera "
            f"has it, got {image.dtype} {tuple(image.shape)}"
        )
    image = image.to(device, torch.float32 if image.is_floating_point() else torch.uint8).contiguous()
    mask = None if view.mask is None else torch.as_tensor(view.mask, device=device).detach()
    if mask is not None:
        if mask.shape != size or not mask.any():
            raise InputError(
                f"{name}.mask: expected shape {size} and a weight above 0, got {tuple(mask.shape)}"
            )
        mask = (mask / 255 if mask.dtype == torch.uint8 else mask.float()).clamp(0, 1).contiguous()
        mask = mask if image.is_floating_point() else (mask * 255).round().to(torch.uint8)
    viewmat, intrinsics = (
        torch.as_tensor(matrix).detach().to(device, torch.float32).contiguous() for matrix in view.camera[:2]
    )
    if (viewmat.shape, intrinsics.shape) != ((4, 4), (3, 3)):
        raise InputError(f"{name}.camera: expected one (4, 4) viewmat and one (3, 3) K")
    if not all(array.isfinite().all() for array in (image, viewmat, intrinsics)):
        raise InputError(f"{name}: holds a NaN or infinite value")
    if (kind := view.depth_kind) not in DEPTH_KINDS:
        raise InputError(f"{name}.depth_kind: unknown kind {kind!r}{suggestion(str(kind), DEPTH_KINDS)}")
    targets = {key: torch.as_tensor(value, device=device) for key, value in view.targets.items()}
    camera = view.camera._replace(viewmat=viewmat, K=intrinsics)
    return TrainView(image, mask, camera, targets, view.name, depth_kind=kind)
