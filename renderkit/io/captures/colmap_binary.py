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
from renderkit.io.captures.camera_models import intrinsics_from_colmap, model_name_from_id, param_names
from renderkit.io.captures.intrinsics import Intrinsics
from renderkit.io.clouds import Cloud
from renderkit.limits import check_count, check_views

ImageRecord = tuple[str, int, tuple[float, ...]]
"""An image's name, its camera id, and its world-to-camera pose as qw qx qy qz tx ty tz."""

_CAMERA, _IMAGE, _COUNT = "<IiQQ", "<I7dI", "<Q"
_POINT2D_BYTES, _TRACK_ELEMENT_BYTES, _MAX_NAME_BYTES = 24, 8, 4096
_POINT = np.dtype([("id", "<u8"), ("xyz", "<f8", 3), ("rgb", "u1", 3), ("error", "<f8"), ("track", "<u8")])


class _Cursor:
    """A read position in a memory-mapped file."""

    def __init__(self, data: mmap.mmap, offset: int) -> None:
        self.data, self.offset = data, offset

    def unpack(self, layout: str) -> tuple[Any, ...]:
        values = struct.unpack_from(layout, self.data, self.offset)
        self.offset += struct.calcsize(layout)
        return values

    def read_name(self) -> str:
        """Reads a NUL-terminated file name."""
        end = self.data.find(b"\0", self.offset, self.offset + _MAX_NAME_BYTES)
        if end < 0:
            raise struct.error
        name, self.offset = self.data[self.offset : end], end + 1
        return os.fsdecode(name)


@contextmanager
def _open_records(
    path: Path, min_record_bytes: int, what: str, check: Callable[[int, Path], None]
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
        if count * min_record_bytes > size:
            raise damaged
        check(count, path)
        cursor = _Cursor(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), file.tell())
    try:
        yield cursor, count
    except (struct.error, OverflowError):
        raise damaged from None
    if cursor.offset != size:
        raise damaged


def read_cameras(path: Path) -> dict[int, Intrinsics]:
    cameras = {}
    with _open_records(path, struct.calcsize(_CAMERA), "cameras", check_views) as (cursor, count):
        for _ in range(count):
            camera_id, model_id, width, height = cursor.unpack(_CAMERA)
            model, where = model_name_from_id(model_id), f"{path}: camera {camera_id}"
            params = cursor.unpack(f"<{len(param_names(model, where))}d")
            cameras[camera_id] = intrinsics_from_colmap(model, (width, height), params, where)
    return cameras


def read_images(path: Path) -> list[ImageRecord]:
    images = []
    with _open_records(path, struct.calcsize(_IMAGE), "images", check_views) as (cursor, count):
        for _ in range(count):
            _, *pose, camera_id = cursor.unpack(_IMAGE)
            images.append((cursor.read_name(), camera_id, tuple(pose)))
            (num_points2d,) = cursor.unpack(_COUNT)
            cursor.offset += num_points2d * _POINT2D_BYTES
    return images


def read_points(path: Path) -> Cloud:
    with _open_records(path, _POINT.itemsize, "points", check_count) as (cursor, count):
        starts, data, offset, head = array("q"), cursor.data, cursor.offset, _POINT.itemsize
        track_length = struct.Struct(f"<{head - 8}xQ").unpack_from
        for _ in range(count):
            starts.append(offset)
            offset += head + _TRACK_ELEMENT_BYTES * track_length(data, offset)[0]
        cursor.offset = offset
    # View a record at every byte offset, and gather those at which a point starts.
    records = np.ndarray(max(len(data) - head + 1, 0), f"V{head}", data, strides=(1,))
    points = records[np.frombuffer(starts, np.int64)].view(_POINT)
    return Cloud(points["xyz"].astype(np.float64), np.divide(points["rgb"], 255, dtype=np.float32))
