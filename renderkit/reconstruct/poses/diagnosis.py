"""Recognising footage that cannot make a good splat, and saying why and how to shoot it again."""

import itertools
import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from renderkit.errors import InputError, join_truncated
from renderkit.reconstruct.poses.features import Features
from renderkit.reconstruct.poses.footage import MIN_IMAGES, Footage
from renderkit.reconstruct.poses.pairs import Pair
from renderkit.reconstruct.poses.parallax import parallax, rotation_residual
from renderkit.reconstruct.poses.sfm import Models

# The median image's blur, as `Features` has it. Sharp phone footage has 0.002.
_NOTICEABLE_BLUR, _MAX_BLUR = 0.004, 0.0055
# A median image with less contrast, or with fewer features, is bare.
_MIN_CONTRAST, _FEW_FEATURES, _MIN_FEATURES = 0.08, 150, 20
# In degrees. Depth is uncertain below the first, and unknown below the second.
_LOW_PARALLAX, _MIN_PARALLAX = 5.0, 3.0
# In longer sides of the image: under this, a turn on the spot explains the matches.
_MIN_ROTATION_RESIDUAL = 0.01
# The fractions of the images that must be placed, and that make a second scene.
_MIN_PLACED, _SECOND_SCENE = 0.5, 0.2
_MIN_TRIANGULATED = 0.4
_LISTED_RANGES = 4

_MOVE = (
    "Depth comes only from moving: walk around the subject, or sideways past it, and do not turn on the "
    "spot. A turntable needs a plain backdrop or masks"
)
_STEADY = "Move more slowly, add light or shorten the exposure, wipe the lens, and tap the subject to focus"
_TEXTURE = "Step back until things with detail are in every view, or lay out some, such as newspaper"
_STILL = "Keep the subject, its background and the zoom fixed, and move only the camera"
_OVERLAP = (
    "Shoot a still scene in one slow walk around it, without zooming, so that each view shares two thirds "
    "with the one before"
)


@dataclass(frozen=True)
class Diagnosis:
    """The checks of one piece of footage, in the order of the stages. Each raises `InputError`."""

    footage: Footage
    labels: Sequence[str]
    """Each image's time in the video, or its name."""
    features: Sequence[Features]

    def check_images(self) -> None:
        if (count := len(self.features)) < MIN_IMAGES:
            raise self._error(f"it has only {count} frame(s)", _OVERLAP)
        is_hopeless = self._blur > _MAX_BLUR or self._median_features < _MIN_FEATURES
        if is_hopeless and (error := self._image_error()):
            raise error

    def check_matches(self, inliers: Mapping[Pair, NDArray[np.uint32]]) -> None:
        if not inliers:
            raise self._image_error() or self._error(f"no two {self._noun} show the same things", _OVERLAP)
        if rotation_residual(self.features, inliers) < _MIN_ROTATION_RESIDUAL:
            raise self._image_error() or self._error("the camera stayed in one spot", _MOVE)

    def check_models(self, result: Models) -> None:
        """Also warns of the images that are left out, and of what will make the splat worse."""
        count, models = len(self.features), result.models
        placed, second, *_ = [{image_id - 1 for image_id in model.reg_image_ids()} for model in models] + [
            set()
        ] * 2
        angle = parallax(models[0]) if models else None
        if angle is not None and angle < _MIN_PARALLAX:
            raise self._error(f"the camera stayed in one spot, with {angle:.1f} degrees of parallax", _MOVE)
        if len(second - placed) >= max(_SECOND_SCENE * count, MIN_IMAGES):
            ranges = " and ".join(
                f"({self._ranges(one)})" for one in sorted([placed, second - placed], key=min)
            )
            split = "Trim it to one of them" if self.footage.is_video else "Give each a folder of its own"
            raise self._image_error() or self._error(
                f"it shows two separate scenes, or two sides that no view links: {ranges}",
                f"{split}, or shoot again without a cut, with views all the way from one to the other",
            )
        if len(placed) < max(_MIN_PLACED * count, MIN_IMAGES):
            problem = f"only {len(placed):,} of {count:,} {self._noun} fit together"
            raise self._image_error() or self._error(problem, _OVERLAP)
        if result.triangulated < _MIN_TRIANGULATED:
            raise self._image_error() or self._error("most of its matches fit no rigid scene", _STILL)
        if unplaced := set(range(count)) - placed:
            which = self._ranges(unplaced)
            self._warn(f"{len(unplaced):,} {self._noun} could not be placed, and are left out: {which}")
        if angle is not None and angle < _LOW_PARALLAX:
            self._warn(f"has only {angle:.1f} degrees of parallax, so its depth will be poor. {_MOVE}")
        if self._blur > _NOTICEABLE_BLUR:
            self._warn(f"is blurred, and its splat will be too. {_STEADY}")

    @property
    def _noun(self) -> str:
        return "frames" if self.footage.is_video else "photos"

    @property
    def _blur(self) -> float:
        return float(np.median([found.blur for found in self.features]))

    @property
    def _median_features(self) -> float:
        return float(np.median([len(found.keypoints) for found in self.features]))

    def _image_error(self) -> InputError | None:
        """The error for a fault of the images themselves, which explains any later failure."""
        is_flat = np.median([found.contrast for found in self.features]) < _MIN_CONTRAST
        if self._blur > _NOTICEABLE_BLUR and not is_flat:
            return self._error(f"its {self._noun} are too blurred, by motion or bad focus", _STEADY)
        if is_flat or self._median_features < _FEW_FEATURES:
            return self._error(
                "it has too little texture to follow, as on a bare wall or in the dark", _TEXTURE
            )
        return None

    def _ranges(self, indices: Iterable[int]) -> str:
        """Runs of consecutive images, as in `1.0 s to 4.5 s, 9.2 s`."""
        groups = itertools.groupby(enumerate(sorted(indices)), lambda item: item[1] - item[0])
        runs = ([self.labels[index] for _, index in group] for _, group in groups)
        return join_truncated((" to ".join(dict.fromkeys([run[0], run[-1]])) for run in runs), _LISTED_RANGES)

    def _error(self, problem: str, advice: str) -> InputError:
        return InputError(f"{self.footage.path}: cannot be posed: {problem}. {advice}.")

    def _warn(self, problem: str) -> None:
        warnings.warn(f"{self.footage.path}: {problem}", stacklevel=3)
