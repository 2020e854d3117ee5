"""Judging images against their golden images."""

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Literal

import numpy as np

from renderkit.compare import difference
from renderkit.errors import InputError
from renderkit.golden_files import frame_path, frame_paths
from renderkit.io.image_writer import write_picture
from renderkit.io.images import read_picture
from renderkit.io.marks import has_mark
from renderkit.io.picture import Picture
from renderkit.io.profiles import in_one_color_space
from renderkit.io.writing import OutputPolicy, same_file
from renderkit.scene.camera_schema import CameraSpec
from renderkit.scene.schema import TestSpec

if TYPE_CHECKING:
    from renderkit.scene.module import Scene

FAILURES = "renderkit-failures"

_FAILURE_KIND = "test image"
_FAILURE_IMAGES = ("expected", "actual", "difference")
# The frames of a camera path are at most this many pixels a side. The still has the detail.
_MAX_FRAME_SIDE = 256


@dataclass(frozen=True)
class Verdict:
    status: Literal["passed", "failed", "updated"]
    message: str
    blank: bool = False
    """Whether a golden image was written that is all one colour."""


@dataclass(frozen=True)
class GoldenTest:
    golden: Path
    """The PNG of the still. Those of a camera path's frames lie beside it."""
    failure: Path
    """The failure images are named after this PNG, as `NAME.actual.png` is after `NAME.png`."""
    tolerance: TestSpec
    update: bool
    """Writes the golden images that are missing or differ. The others stay, so that they do not churn."""
    update_option: str
    """How the user asks for an update."""
    inputs: tuple[Path, ...] = ()
    """Files that an update must not replace."""

    def run(self, still: Picture, frames: Iterable[tuple[float, Picture]] = ()) -> Verdict:
        """Judges a still and the frames of its path, by their times. Earlier failure images are removed."""
        if self.golden.suffix.lower() != ".png":
            raise InputError(f"{self.golden}: a golden image is a .png")
        if self.update and any(same_file(self.golden, one) or self.golden == one for one in self.inputs):
            raise InputError(f"{self.golden}: the golden image would replace an input of the scene")
        self._remove_failure_images()
        verdicts = [self._judge(still, self.golden, self.failure)]
        for time, frame in frames:
            verdict = self._judge(frame, frame_path(self.golden, time), frame_path(self.failure, time))
            verdicts.append(Verdict(verdict.status, f"at {time:g} s: {verdict.message}", verdict.blank))
        if failed := [verdict for verdict in verdicts if verdict.status == "failed"]:
            more = f"; {len(failed) - 1} more along its path fail too" if len(failed) > 1 else ""
            advice = f"if the render is right, give {self.update_option}"
            return Verdict("failed", f"{failed[0].message}{more}, and {advice}")
        if updated := [verdict for verdict in verdicts if verdict.status == "updated"]:
            return Verdict("updated", "; ".join(verdict.message for verdict in updated), verdicts[0].blank)
        return verdicts[0]

    def _judge(self, actual: Picture, golden: Path, failure: Path) -> Verdict:
        actual, tolerance = actual.clipped(), self.tolerance
        images = {"actual": actual}
        try:
            images["expected"] = read_picture(golden)
            found = difference(*(one.clipped() for one in in_one_color_space(actual, images["expected"])))
        except InputError as error:
            problem = str(error) if golden.exists() else f"the golden image {golden} is missing"
        else:
            if found.within(tolerance.max_error, tolerance.max_changed):
                return Verdict("passed", found.describe())
            images["difference"] = found.heatmap()
            problem = f"{found.describe()} (allowed: {tolerance.max_changed:.3%}, by {tolerance.max_error:g})"
        blank = not np.ptp(actual.pixels, axis=(0, 1)).any()
        if self.update:
            write_picture(golden, actual, OutputPolicy(overwrite=True, inputs=self.inputs))
            return Verdict("updated", f"wrote {golden}", blank)
        problem += "; the render is all one colour" if blank else ""
        policy = OutputPolicy(_FAILURE_KIND, inputs=(golden, *self.inputs), advice="delete or move it")
        try:
            for kind, picture in images.items():
                write_picture(_failure_image(failure, kind), picture, policy)
        except InputError as error:
            return Verdict("failed", f"{problem}; its failure images are not all written ({error})")
        return Verdict("failed", f"{problem}; see {_failure_image(failure, '*')}")

    def _remove_failure_images(self) -> None:
        for kind in _FAILURE_IMAGES:
            for path in (_failure_image(self.failure, kind), *frame_paths(self.failure, f".{kind}")):
                if path.is_file() and has_mark(path, _FAILURE_KIND):
                    path.unlink(missing_ok=True)


def path_times(camera: CameraSpec | None) -> list[float]:
    """When a camera path is tested: at each keyframe after the first, and halfway from the one before."""
    times = [keyframe.time for keyframe in (camera and camera.keyframes) or ()]
    return [time for start, end in itertools.pairwise(times) for time in ((start + end) / 2, end)]


def path_frames(scene: "Scene") -> Iterator[tuple[float, Picture]]:
    """The frames at `path_times`, each with its time; none for a camera that stands still."""
    from renderkit.scene.module import device_of, draw_picture, picture_size, rig_of
    from renderkit.scene.paths import flight

    if (rig := rig_of(scene)) and (times := path_times(rig.spec)):
        size = picture_size(scene.size, None, min(_MAX_FRAME_SIDE / max(scene.size), 1))
        camera_at = flight(rig, size, device_of(scene))
        for time in times:
            yield time, draw_picture(scene, camera=camera_at(time))


def _failure_image(failure: Path, kind: str) -> Path:
    return failure.with_name(f"{failure.stem}.{kind}.png")
