"""The input of structure from motion: a video, or a folder's photos with their masks."""

import hashlib
import os
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from renderkit.errors import InputError
from renderkit.io.captures.discovery import INPUT_VIDEO_SUFFIXES, find_photos, is_video_file, list_folder
from renderkit.io.captures.file_warnings import warn_about_files
from renderkit.io.captures.finder import FileFinder
from renderkit.io.captures.masks import find_masks
from renderkit.io.files import require_file
from renderkit.io.images.formats import IMAGE_SUFFIXES

MIN_IMAGES, MAX_IMAGES = 3, 5000


@dataclass(frozen=True)
class Footage:
    """A video, if `photos` is empty, or else a folder."""

    path: Path
    frames: int | None = None
    """How many keyframes to take from a video. None suits its motion."""
    photos: dict[str, Path] = field(default_factory=dict)
    """The photos by their names in the capture, in order."""
    masks: dict[str, Path] = field(default_factory=dict)
    dynamic_masks: dict[str, Path] = field(default_factory=dict)

    @property
    def is_video(self) -> bool:
        return not self.photos

    @property
    def files(self) -> list[Path]:
        return [*self.photos.values(), *self.masks.values(), *self.dynamic_masks.values()] or [self.path]

    @cached_property
    def digest(self) -> str:
        """A hash of the content, by which a capture that was made from it is recognised."""
        names = [self.frames, list(self.photos), list(self.masks), list(self.dynamic_masks)]
        digest = hashlib.sha256(ascii(names).encode())
        for path in self.files:
            with path.open("rb") as file:
                digest.update(hashlib.file_digest(file, "sha256").digest())
        return digest.hexdigest()


def find_footage(path: Path, frames: int | None = None) -> Footage:
    """Lists the files of a video or a folder, without decoding any."""
    if frames is not None and not (isinstance(frames, int) and MIN_IMAGES <= frames <= MAX_IMAGES):
        raise InputError(f"frames: must be from {MIN_IMAGES} to {MAX_IMAGES:,}, and whole; got {frames!r}")
    if not path.is_dir():
        require_file(path)
        if not is_video_file(path):
            raise InputError(
                f"{path}: is not a video; poses are made from a folder of photos, or a video "
                f"({', '.join(INPUT_VIDEO_SUFFIXES)})"
            )
        return Footage(path, frames)
    folder, paths = find_photos(path)
    videos = list(filter(is_video_file, list_folder(path).values()))
    if not (paths or videos):
        raise _no_photos_error(path)
    if len(paths) < MIN_IMAGES:
        hint = f"; to fit each image by itself, name them, as in {folder / '*'}" if paths else ""
        hint = f"; for a video, name the file, as in {videos[0]}" if videos else hint
        raise InputError(
            f"{path}: has {len(paths)} photo(s), too few for camera poses; take 30 or more{hint}"
        )
    if len(paths) > MAX_IMAGES:
        raise InputError(f"{path}: has {len(paths):,} photos, and the limit for poses is {MAX_IMAGES:,}")
    if frames is not None:
        raise InputError(f"frames: is for a video, and {path} is a folder of photos")
    stems = {photo.stem for photo in paths}  # a Live Photo's video has its photo's
    if unused := [video.name for video in videos if video.stem not in stems]:
        warn_about_files(path, f"only its photos are used, and not its {len(unused):,} video(s)", unused)
    photos = {_utf8(photo.relative_to(folder).as_posix()): photo for photo in paths}
    return Footage(path, None, photos, *find_masks(path, photos, {}, FileFinder(), [path]))


def _no_photos_error(folder: Path) -> InputError:
    inner = (path for path in sorted([*folder.glob("*/"), *folder.glob("*/*/")]) if find_photos(path)[1])
    if found := next(inner, None):
        return InputError(f"{folder}: has no photos itself; name their folder, as in {found}")
    return InputError(
        f"{folder}: has no photos ({', '.join(IMAGE_SUFFIXES)}); develop RAW files to JPEG or TIFF first"
    )


def _utf8(name: str) -> str:
    """A name that a COLMAP model can hold: other bytes become hexadecimal, and backslashes `_`."""
    return os.fsencode(name).decode(errors="backslashreplace").replace("\\", "_")
