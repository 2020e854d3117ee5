"""What makes numbered images a data set: their transforms.json, and depth maps in a unit that it states.

Both are in the coordinates of the scene's capture if it has one, so they can stand in for that capture.
"""

import json
import math
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from renderkit.errors import InputError
from renderkit.geometry.camera_math import camera_coordinates
from renderkit.geometry.sim3 import Similarity
from renderkit.io.captures.frames import RawFrame
from renderkit.io.captures.transforms import list_frames
from renderkit.io.captures.transforms_writer import FrameRecord, write_transforms
from renderkit.io.images.buffer import ImageBuffer
from renderkit.io.images.writer import check_image
from renderkit.io.marks import has_mark
from renderkit.io.video import numbered_path
from renderkit.io.writing import RENDER_KIND
from renderkit.ops import Frame, GeometryFrame
from renderkit.rendering.plan import METRIC_DEPTH, RenderPlan
from renderkit.rendering.views import View, camera_scale, pull_back
from renderkit.scene.module import (
    Scene,
    get_background,
    get_camera,
    get_color_space,
    get_image_keyframes,
    get_keyframe_times,
    get_to_capture,
)
from renderkit.scene.outputs import MIN_SURFACE_ALPHA, DepthRange

# Readers take 0 and 65,535 for unknown.
_MAX_LEVEL = 65_534
# nerfstudio's default unit, which is kept unless depths would overflow it or have under this many levels.
_MILLIMETER, _MIN_LEVELS = 1e-3, 2000
# A depth map holds this many times the sampled frames' far end.
_DEPTH_MARGIN = 2.0


class DataSetWriter:
    """Describes a sequence of views. `depths` is their range of depths, if the plan has 16-bit depth maps."""

    def __init__(
        self, scene: Scene, views: Sequence[View], plan: RenderPlan, depths: DepthRange | None
    ) -> None:
        assert plan.transforms
        self.scene, self.views, self.plan, self.path = scene, views, plan, plan.transforms
        self.to_capture = get_to_capture(scene) or Similarity()
        self.depth_output = next((name for name in ("surface_depth", "depth") if name in plan.files), None)
        self.unit = self._choose_unit(depths[1]) if depths else None
        """The length of one level of a 16-bit depth map, in the poses' unit."""
        self.overflowed = 0
        """The pixels so far that were too distant for their depth map."""
        is_render = _is_render(self.path)
        self.earlier = {one.name: one for one in list_frames(self.path).frames} if is_render else {}
        """The frames of an earlier render's transforms.json, by their colour images' names."""
        self.is_same_sequence = numbered_path(plan.output, 0).name in self.earlier
        """Whether those images have these ones' names."""
        self.background = self._background()
        if self.is_same_sequence and "color" not in plan.files:
            self.background = json.loads(self.path.read_bytes()).get("background_color")

    def _length(self, view: View) -> float:
        """The length of a view's depth of 1, in the poses' unit."""
        assert view.camera
        return self.to_capture.scale / camera_scale(view.camera)

    def _choose_unit(self, sampled_far: float) -> float:
        scene_camera = get_camera(self.scene)
        assert scene_camera
        center = scene_camera.bounds.center
        radius = self.to_capture.scale * scene_camera.bounds.radius(center)
        far = _DEPTH_MARGIN * sampled_far * self._length(self.views[0])
        for view in self.views:
            assert view.camera
            depth = camera_coordinates(view.camera.viewmat, center[None])[2, 0] * self._length(view)
            far = max(far, float(depth) + radius)
        if not far or _MIN_LEVELS <= far / _MILLIMETER <= _MAX_LEVEL:
            return _MILLIMETER
        return 10.0 ** math.ceil(math.log10(far / _MAX_LEVEL))

    def images(self, view: View, frame: Frame | GeometryFrame) -> dict[str, ImageBuffer]:
        """The frame's 16-bit depth map, if the plan has them. It is 0 where the alpha is up to a half."""
        if not (self.unit and self.depth_output):
            return {}
        depth = getattr(frame, self.depth_output) * (frame.alpha > MIN_SURFACE_ALPHA)
        levels = np.rint(depth.cpu().numpy()[..., None] * np.float32(self._length(view) / self.unit))
        self.overflowed += int((too_far := levels > _MAX_LEVEL).sum())
        levels[too_far] = 0
        return {METRIC_DEPTH: ImageBuffer(levels / np.float32(65_535), is_16_bit=True)}

    def check_earlier(self) -> None:
        """Refuses maps that do not match the earlier images, and warns of images that lose their cameras."""
        earlier, records = self.earlier, self._records()
        if earlier and not self.is_same_sequence:
            warnings.warn(
                f"{self.path}: is replaced, so {next(iter(earlier))} and the rest of its sequence lose their "
                "cameras; a folder holds one data set",
                stacklevel=2,
            )
        if "color" in self.plan.files:
            return
        for record in records:
            image = self.path.with_name(record.image)
            if record.image in earlier and image.exists() and not _is_same(earlier[record.image], record):
                raise InputError(
                    f"{image}: shows another view than these maps would; add color to "
                    f"{self.plan.config.prefix}outputs, or give another folder"
                )
        dropped = earlier.keys() - {record.image for record in records} if self.is_same_sequence else ()
        if any(self.path.with_name(name).exists() for name in dropped):
            raise InputError(
                f"{self.path}: lists {len(earlier):,} images, and these maps are of only {len(records):,}; "
                "render all its cameras, or give another folder"
            )
        if not self.is_same_sequence and _is_render(image := self.path.with_name(records[0].image)):
            warnings.warn(
                f"{image}: is left from a render whose cameras are not known, and is listed with these",
                stacklevel=2,
            )

    def remove_earlier(self, first_images: Mapping[str, ImageBuffer]) -> None:
        """Removes an earlier render's transforms.json, which would be wrong if this one were cut short.

        It stays if none of the files that it lists is replaced, or if the first images cannot be written.
        """
        for name, path in self.plan.files.items():
            check_image(numbered_path(path, 0), first_images[name])
        listed = {name for one in self.earlier.values() for name in (one.name, *one.maps.values())}
        numbers = range(len(self.views))
        if any(numbered_path(path, n).name in listed for path in self.plan.files.values() for n in numbers):
            self.path.resolve().unlink()

    def write(self, overflowed: int) -> None:
        """Writes the transforms.json. `overflowed` is the sum of that count over the ranks."""
        if overflowed and self.unit:
            warnings.warn(
                f"{self.plan.files[METRIC_DEPTH]}: {overflowed:,} pixel(s) are further than "
                f"{_MAX_LEVEL * self.unit:g}, and are written as unknown; an EXR holds any depth",
                stacklevel=2,
            )
        write_transforms(self.path, self._records(), self.background, self.plan.policy)

    def _records(self) -> list[FrameRecord]:
        moves = bool(get_keyframe_times(self.scene, camera=False))
        outputs = {
            "depth": METRIC_DEPTH if self.unit else self.depth_output,
            "normal": "normal",
            "alpha": "alpha",
        }
        maps = {
            kind: self.plan.files[name] for kind, name in outputs.items() if name and name in self.plan.files
        }
        records = []
        for number, view in enumerate(self.views):
            assert view.camera
            camera = replace(
                pull_back(view.camera, self.to_capture.inverse()), time=view.time if moves else None
            )
            names = {kind: numbered_path(path, number).name for kind, path in maps.items()}
            image = numbered_path(self.plan.output, number).name
            record = FrameRecord(camera, image, names, self.unit or self._length(view))
            records.append(record if "color" in self.plan.files else self._with_earlier_maps(record))
        return records

    def _with_earlier_maps(self, record: FrameRecord) -> FrameRecord:
        """Adds the other kinds of map that the same view already has."""
        frame = self.earlier.get(record.image)
        if not (frame and _is_same(frame, record)):
            return record
        kept = {kind: name for kind, name in frame.maps.items() if self.path.with_name(name).is_file()}
        unit = record.depth_unit if "depth" in record.maps else frame.depth_unit or record.depth_unit
        return record._replace(maps=kept | dict(record.maps), depth_unit=unit)

    def _background(self) -> list[float] | None:
        """The background as a fit will read it, if that is one sRGB colour in every image."""
        color = get_background(self.scene)
        if (
            not color
            or self.plan.is_raw
            or get_color_space(self.scene).profile
            or get_image_keyframes(self.scene)
        ):
            return None
        return [round(255 * min(max(value, 0), 1)) / 255 for value in color * (3 // len(color))]


def _is_render(path: Path) -> bool:
    return path.is_file() and has_mark(path, RENDER_KIND)


def _is_same(frame: RawFrame, record: FrameRecord) -> bool:
    """Whether a frame that was read has the record's camera and time."""
    lens, camera = frame.intrinsics(None) if callable(frame.intrinsics) else frame.intrinsics, record.camera
    return (
        (lens.model, lens.size, frame.time) == (camera.model, camera.size, camera.time)
        and np.allclose(lens.matrix(), camera.K)
        and np.allclose(frame.viewmat, camera.viewmat, atol=1e-5 * np.abs(camera.viewmat).max())
    )
