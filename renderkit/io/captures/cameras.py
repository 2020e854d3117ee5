"""A capture's cameras alone, with or without their photos, as the renderer can draw them."""

import functools
import warnings
from dataclasses import replace
from pathlib import Path

from renderkit.errors import InputError
from renderkit.io.captures.data import PosedCamera, PosedImage
from renderkit.io.captures.formats import find_reader
from renderkit.io.captures.frames import resolve_cameras
from renderkit.io.captures.intrinsics import Intrinsics
from renderkit.io.captures.panorama import cube_face_intrinsics, split_panorama
from renderkit.io.captures.photos import Size, same_aspect
from renderkit.io.images.reader import read_image_size
from renderkit.io.marks import has_mark
from renderkit.io.writing import RENDER_KIND


def read_capture_cameras(path: Path) -> list[PosedCamera]:
    """The cameras in name order.

    They are the cameras that a fit trains with: each has its photo's size, a lens is undistorted, and a
    panorama gives six cube faces. Those of a render are in the order of their numbers.
    """
    listing = find_reader(path).list_frames(path)
    images, times = resolve_cameras(listing)
    if has_mark(listing.files[0], RENDER_KIND):
        images.sort(key=lambda image: len(image.name))  # 10.png follows 9.png
    undistorted = functools.cache(Intrinsics.undistorted)

    def to_camera(view: PosedImage) -> PosedCamera:
        try:
            lens = cube_face_intrinsics(view.intrinsics) if view.face else undistorted(view.intrinsics)
        except InputError as error:
            raise InputError(f"{listing.source}: {view.name}: {error}") from None
        name = f"{view.name} {view.face}" if view.face else view.name
        return PosedCamera(
            name, lens.model, lens.size, lens.matrix(), view.viewmat, view.split, times[view.name]
        )

    cameras = [to_camera(view) for image in _at_photo_sizes(images) for view in split_panorama(image)]
    if distorted := sum(image.intrinsics.distorted for image in images):
        warnings.warn(
            f"{listing.source}: {distorted:,} camera(s) have lens distortion, and are rendered without it: "
            "as a fit sees their photos once it has undistorted them",
            stacklevel=2,
        )
    return cameras


def _at_photo_sizes(images: list[PosedImage]) -> list[PosedImage]:
    """Resizes each camera to its photo, or if it has none, as the other cameras of its size are."""
    sizes = [_photo_size(image) for image in images]
    resized = {image.intrinsics.size: size for image, size in zip(images, sizes, strict=True) if size}
    return [
        replace(image, intrinsics=image.intrinsics.resize(target))
        if (target := size or resized.get(image.intrinsics.size))
        else image
        for image, size in zip(images, sizes, strict=True)
    ]


def _photo_size(image: PosedImage) -> Size | None:
    """The photo's size in its camera's orientation, or None if there is no photo of that shape."""
    if not image.path.is_file():
        return None
    size = read_image_size(image.path)
    return next((one for one in (size, size[::-1]) if same_aspect(one, image.intrinsics.size)), None)
