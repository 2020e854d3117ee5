"""COLMAP's cameras.bin, images.bin and points3D.bin: a count, then records of varying length."""

import mmap
import os
import struct
from array import array
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from renderkit.errors import InputError
from renderkit.io.captures.camera_models import colmap_lens, model_numbered, parameters_of
from renderkit.io.captures.lens import Lens
from renderkit.io.clouds import Cloud
from renderkit.limits import check_count, check_views

Image = tuple[str, int, tuple[float, ...]]
"""An image's name, its camera id, and its world-to-camera pose as qw qx qy qz tx ty tz."""

_CAMERA, _IMAGE, _COUNT = "<IiQQ", "<I7dI", "<Q"
_KEYPOINT_BYTES, _OBSERVATION_BYTES, _LONGEST_NAME = 24, 8, 4096
_POINT = np.dtype([("id", "<u8"), ("xyz", "<f8", 3), ("rgb", "u1", 3), ("error", "<f8"), ("track", "<u8")])


class _Cursor:
    """A read position in a memory-mapped file."""

    def __init__(self, data: mmap.mmap, at: int) -> None:
        self.data, self.at = data, at

    def take(self, layout: str) -> tuple[Any, ...]:
        values = struct.unpack_from(layout, self.data, self.at)
        self.at += struct.calcsize(layout)
        return values

    def name(self) -> str:
        """Reads a NUL-terminated file name."""
        end = self.data.find(b"\0", self.at, self.at + _LONGEST_NAME)
        if end < 0:
            raise struct.error
        name, self.at = self.data[self.at : end], end + 1
        return os.fsdecode(name)


@contextmanager
def _records(
    path: Path, least_bytes: int, what: str, check: Callable[[int, Path], None]
) -> Iterator[tuple[_Cursor, int]]:
    """Yields a cursor at the first record, and the record count. The records must fill the file exactly."""
    size = path.stat().st_size
    if size < struct.calcsize(_COUNT):
        raise InputError(f"{path}: is truncated or damaged; it has only {size} bytes")
    with path.open("rb") as file:
        (count,) = struct.unpack(_COUNT, file.read(struct.calcsize(_COUNT)))
        damaged = InputError(
            f"{path}: is truncated or damaged; its {size:,} bytes are not the {count:,} {what} "
            "that it declares"
        )
        if count * least_bytes > size:
            raise damaged
        check(count, path)
        cursor = _Cursor(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), file.tell())
    try:
        yield cursor, count
    except (struct.error, OverflowError):
        raise damaged from None
    if cursor.at != size:
        raise damaged


def read_cameras(path: Path) -> dict[int, Lens]:
    lenses = {}
    with _records(path, struct.calcsize(_CAMERA), "cameras", check_views) as (cursor, count):
        for _ in range(count):
            camera, number, width, height = cursor.take(_CAMERA)
            model, where = model_numbered(number), f"{path}: camera {camera}"
            values = cursor.take(f"<{len(parameters_of(model, where))}d")
            lenses[camera] = colmap_lens(model, (width, height), values, where)
    return lenses


def read_images(path: Path) -> list[Image]:
    images = []
    with _records(path, struct.calcsize(_IMAGE), "images", check_views) as (cursor, count):
        for _ in range(count):
            _, *pose, camera = cursor.take(_IMAGE)
            images.append((cursor.name(), camera, tuple(pose)))
            (keypoints,) = cursor.take(_COUNT)
            cursor.at += keypoints * _KEYPOINT_BYTES
    return images


def read_points(path: Path) -> Cloud:
    with _records(path, _POINT.itemsize, "points", check_count) as (cursor, count):
        starts, data, at, head = array("q"), cursor.data, cursor.at, _POINT.itemsize
        track_length = struct.Struct(f"<{head - 8}xQ").unpack_from
        for _ in range(count):
            starts.append(at)
            at += head + _OBSERVATION_BYTES * track_length(data, at)[0]
        cursor.at = at
    # View a record at every byte offset, and gather those at which a point starts.
    records = np.ndarray(max(len(data) - head + 1, 0), f"V{head}", data, strides=(1,))
    points = records[np.frombuffer(starts, np.int64)].view(_POINT)
    return Cloud(points["xyz"].astype(np.float64), np.divide(points["rgb"], 255, dtype=np.float32))
