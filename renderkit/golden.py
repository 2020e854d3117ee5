"""Golden-image tests: comparing renders with stored images, and updating those."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Literal

import numpy as np

from renderkit.compare import difference
from renderkit.errors import InputError
from renderkit.golden_files import frame_path, frame_paths
from renderkit.io.images.buffer import ImageBuffer
from renderkit.io.images.profiles import to_common_color_space
from renderkit.io.images.reader import read_image
from renderkit.io.images.writer import write_image
from renderkit.io.marks import has_mark
from renderkit.io.writing import OutputPolicy, same_file
from renderkit.scene.schema import TestSpec

if TYPE_CHECKING:
    from renderkit.scene.module import Scene

DEFAULT_FAILURE_FOLDER = "renderkit-failures"

_FAILURE_KIND = "test image"
_FAILURE_IMAGES = ("expected", "actual", "difference")
# The frames of a scene that moves are at most this many pixels a side. The still has the detail.
_MAX_FRAME_SIDE = 256


@dataclass(frozen=True)
class GoldenResult:
    """The outcome of a golden test."""

    status: Literal["passed", "failed", "updated"]
    message: str
    is_uniform: bool = False
    """Whether a golden image was written that is all one colour."""


@dataclass(frozen=True)
class GoldenTest:
    """One scene's golden images, its tolerance, and where its failure images go."""

    golden: Path
    """The PNG of the still. Those of its frames along the keyframes lie beside it."""
    failure: Path
    """The failure images are named after this PNG, as `NAME.actual.png` is after `NAME.png`."""
    tolerance: TestSpec
    update: bool
    """Whether to write the golden images that are missing or differ. Others stay, so as not to churn."""
    update_option: str
    """How the user asks for an update."""
    inputs: tuple[Path, ...] = ()
    """Files that an update must not replace."""

    def run(self, still: ImageBuffer, frames: Iterable[tuple[float, ImageBuffer]] = ()) -> GoldenResult:
        """Compares a still and any later `(time, frame)`s. Earlier failure images are removed."""
        if self.golden.suffix.lower() != ".png":
            raise InputError(f"{self.golden}: a golden image is a .png")
        if self.update and any(same_file(self.golden, file) or self.golden == file for file in self.inputs):
            raise InputError(f"{self.golden}: the golden image would replace an input of the scene")
        self._remove_failure_images()
        results = [self._compare(still, self.golden, self.failure)]
        for time, frame in frames:
            result = self._compare(frame, frame_path(self.golden, time), frame_path(self.failure, time))
            results.append(GoldenResult(result.status, f"at {time:g} s: {result.message}", result.is_uniform))
        if failed := [result for result in results if result.status == "failed"]:
            more = f"; {len(failed) - 1} more along its path fail too" if len(failed) > 1 else ""
            advice = f"if the render is right, give {self.update_option}"
            return GoldenResult("failed", f"{failed[0].message}{more}, and {advice}")
        if updated := [result for result in results if result.status == "updated"]:
            return GoldenResult(
                "updated", "; ".join(result.message for result in updated), results[0].is_uniform
            )
        return results[0]

    def _compare(self, actual: ImageBuffer, golden: Path, failure: Path) -> GoldenResult:
        actual, tolerance = actual.clip(), self.tolerance
        images = {"actual": actual}
        try:
            images["expected"] = read_image(golden)
            diff = difference(*(image.clip() for image in to_common_color_space(actual, images["expected"])))
        except InputError as error:
            problem = str(error) if golden.exists() else f"the golden image {golden} is missing"
        else:
            if diff.within(tolerance.max_error, tolerance.max_changed):
                return GoldenResult("passed", diff.describe())
            images["difference"] = diff.heatmap()
            problem = f"{diff.describe()} (allowed: {tolerance.max_changed:.3%}, by {tolerance.max_error:g})"
        is_uniform = not np.ptp(actual.pixels, axis=(0, 1)).any()
        if self.update:
            write_image(golden, actual, OutputPolicy(overwrite=True, inputs=self.inputs))
            return GoldenResult("updated", f"wrote {golden}", is_uniform)
        problem += "; the render is all one colour" if is_uniform else ""
        policy = OutputPolicy(_FAILURE_KIND, inputs=(golden, *self.inputs), hint="delete or move it")
        try:
            for kind, image in images.items():
                write_image(_failure_image_path(failure, kind), image, policy)
        except InputError as error:
            return GoldenResult("failed", f"{problem}; its failure images are not all written ({error})")
        return GoldenResult("failed", f"{problem}; see {_failure_image_path(failure, '*')}")

    def _remove_failure_images(self) -> None:
        for kind in _FAILURE_IMAGES:
            for path in (_failure_image_path(self.failure, kind), *frame_paths(self.failure, f".{kind}")):
                if path.is_file() and has_mark(path, _FAILURE_KIND):
                    path.unlink(missing_ok=True)


def path_times(keyframe_times: Sequence[float]) -> list[float]:
    """The times at which a scene that moves is tested: each keyframe after the first, and halfway to it."""
    return [time for start, end in itertools.pairwise(keyframe_times) for time in ((start + end) / 2, end)]


def render_path_frames(scene: "Scene") -> Iterator[tuple[float, ImageBuffer]]:
    """Renders the frames at `path_times`, each with its time; none if nothing moves."""
    from renderkit.scene.module import get_keyframe_times, render_image

    for time in path_times(get_keyframe_times(scene)):
        yield time, render_image(scene, scale=min(_MAX_FRAME_SIDE / max(scene.size), 1), at=time)


def _failure_image_path(failure: Path, kind: str) -> Path:
    return failure.with_name(f"{failure.stem}.{kind}.png")
