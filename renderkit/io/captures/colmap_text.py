"""COLMAP's cameras.txt, images.txt and points3D.txt."""

import itertools
import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from renderkit.errors import InputError, quote_excerpt
from renderkit.io.captures.camera_models import intrinsics_from_colmap
from renderkit.io.captures.colmap_binary import ImageRecord
from renderkit.io.captures.intrinsics import Intrinsics
from renderkit.io.clouds import Cloud
from renderkit.io.files import numbered_lines
from renderkit.limits import MAX_COUNT, check_count, check_views

_IMAGE_FIELDS = 10
# How Microsoft's C library prints a number that is not finite: -nan(ind), or before 2015 -1.#IND and 1.#INF.
_WINDOWS_NAN = re.compile(r"(?<!\S)[-+]?(nan\(\w*\)|1\.#(ind|inf|qnan|snan)0*)(?!\S)", re.IGNORECASE)


class _Lines:
    """An iterator over a file's data lines, which remembers the current one for error messages."""

    def __init__(self, path: Path, layout: str) -> None:
        self.path, self.layout = path, layout
        self.number, self.line = 0, ""

    def __iter__(self) -> Iterator[str]:
        try:
            with self.path.open(encoding="utf-8-sig") as file:
                for number, line in numbered_lines(file, self.path):
                    if (line := line.strip()) and line[0] != "#":
                        self.number, self.line = number, line
                        yield _WINDOWS_NAN.sub("nan", line) if "(" in line or "#" in line else line
        except UnicodeError:
            raise InputError(f"{self.path}: is not UTF-8 text; save it as that") from None

    @property
    def where(self) -> str:
        return f"{self.path}:{self.number}"

    def error(self) -> InputError:
        return InputError(
            f"{self.where}: expected {self.layout}, separated by spaces; found {quote_excerpt(self.line)}"
        )


def read_cameras(path: Path) -> dict[int, Intrinsics]:
    lines, cameras = _Lines(path, "CAMERA_ID MODEL WIDTH HEIGHT PARAMS..."), dict[int, Intrinsics]()
    for line in lines:
        try:
            number, model, width, height, *words = line.split()
            camera_id, size, params = int(number), (int(width), int(height)), [float(word) for word in words]
        except ValueError:
            raise lines.error() from None
        intrinsics = intrinsics_from_colmap(model.upper(), size, params, lines.where)
        if camera_id in cameras and cameras[camera_id] != intrinsics:
            raise InputError(f"{lines.where}: camera {camera_id} is described twice")
        cameras[camera_id] = intrinsics
        check_views(len(cameras), path)
    return cameras


def read_images(path: Path) -> list[ImageRecord]:
    """Reads images.txt.

    An image's POINTS2D line may be empty, and editors drop or add empty lines, so that line is recognised by
    its content.
    """
    lines, images = _Lines(path, "IMAGE_ID QW QX QY QZ TX TY TZ CAMERA_ID NAME"), []
    after_pose = False
    for line in lines:
        if after_pose and _is_points2d_line(line):
            after_pose = False
            continue
        try:
            image_id, qw, qx, qy, qz, tx, ty, tz, camera_id, name = line.split(None, _IMAGE_FIELDS - 1)
            int(image_id)
            images.append((name, int(camera_id), tuple(map(float, (qw, qx, qy, qz, tx, ty, tz)))))
        except ValueError:
            raise lines.error() from None
        check_views(len(images), path)
        after_pose = True
    return images


def _is_points2d_line(line: str) -> bool:
    """Whether a line starts with X Y POINT3D_ID triples, checked over more fields than a pose line has."""
    enough = _IMAGE_FIELDS + 2
    try:
        values = [float(word) for word in line.split(None, enough)[:enough]]
    except ValueError:
        return False
    return len(values) % 3 == 0 and all(point.is_integer() for point in values[2::3])


def read_points(path: Path) -> Cloud:
    lines = _Lines(path, "POINT3D_ID X Y Z R G B ERROR TRACK...")
    rows = iter(lines)
    if (first := next(rows, None)) is None:
        return Cloud(np.empty((0, 3)))
    try:
        limited = itertools.chain([first], itertools.islice(rows, MAX_COUNT))
        values = np.loadtxt(limited, usecols=range(7), ndmin=2, comments=None)
    except InputError:
        raise
    except ValueError:
        raise lines.error() from None
    check_count(len(values), path)
    colors = values[:, 4:]
    if not ((colors >= 0) & (colors <= 255)).all():
        raise InputError(f"{path}: has colours outside 0 to 255; expected {lines.layout}")
    return Cloud(values[:, 1:4].copy(), (colors / 255).astype(np.float32))
