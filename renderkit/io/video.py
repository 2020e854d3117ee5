"""Writing a run of pictures: as MP4, as GIF or as numbered files."""

import errno
import itertools
import re
import warnings
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from fractions import Fraction
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import GifImagePlugin, Image

from renderkit.errors import InputError
from renderkit.extras import optional_module
from renderkit.io.files import utf8_name
from renderkit.io.image_writer import write_picture
from renderkit.io.picture import Picture
from renderkit.io.profiles import levels_to_srgb, to_srgb
from renderkit.io.threads import in_background
from renderkit.io.writing import OVERWRITE, OutputPolicy, replacing, sync_folder

VIDEO_SUFFIXES = (".mp4", ".gif")
MAX_FRAMES = 100_000
MIN_FPS, MAX_FPS = 0.01, 240

# A GIF counts in hundredths of a second, and browsers slow down a frame that is shorter than two.
_GIF_TICKS, _GIF_MAX_FPS = 100, 50
_H264_LONGEST_SIDE = 16_384
_H264_OPTIONS = {
    "crf": "18",
    "preset": "fast",
    "color_range": "tv",
    "colorspace": "bt709",
    "color_primaries": "bt709",
    "color_trc": "iec61966-2-1",  # sRGB
}
_NTSC_DENOMINATOR = 1001
_NUMBER = re.compile(r"%0?(\d?)d(?![a-z])")  # not the % of 100%done.png
# Frames that may wait for the encoder.
_QUEUED = 3
_PICTURES_AT_ONCE = 4

# Takes the next frame, and gives the job that writes it.
_Writer = Callable[[Picture], Callable[[], None]]


def is_video(path: Path) -> bool:
    return path.suffix.lower() in VIDEO_SUFFIXES


def is_numbered(path: Path) -> bool:
    """Whether the name has a place for a frame's number, such as `%04d`."""
    return _NUMBER.search(path.name) is not None


def check_video(path: Path, fps: float) -> None:
    """What can be refused before any frame is drawn."""
    suffix = path.suffix.lower()
    if suffix == ".gif" and fps > _GIF_MAX_FPS:
        raise InputError(f"{path}: a GIF plays at most {_GIF_MAX_FPS} frames a second; lower --fps")
    if suffix == ".mp4":
        optional_module("av", f"{path}: MP4", otherwise="write a .gif")


@contextmanager
def recording(
    paths: Mapping[str, Path], fps: float, numbers: range = range(0), policy: OutputPolicy = OVERWRITE
) -> Iterator[Callable[[Mapping[str, Picture]], None]]:
    """Gives a function that takes a frame's picture for each path, and has other threads encode them.

    A video appears under its name only if the block ends without an error. Numbered pictures take `numbers`.
    """
    with ExitStack() as stack:
        writers = {
            name: stack.enter_context(_writer(path, fps, numbers, policy)) for name, path in paths.items()
        }
        # A video takes its frames in order. Pictures also wait for the disk, so cores are no limit.
        threads = 1 if any(map(is_video, paths.values())) else _PICTURES_AT_ONCE
        later = stack.enter_context(in_background(threads, threads - 1 + _QUEUED * len(writers)))

        def add(pictures: Mapping[str, Picture]) -> None:
            for name, job_for in writers.items():
                later(job_for(pictures[name]))

        yield add


@contextmanager
def _writer(path: Path, fps: float, wanted: range, policy: OutputPolicy) -> Iterator[_Writer]:
    if not is_video(path):
        numbers = itertools.count(wanted.start, wanted.step)
        policy = replace(policy, syncs_folder=False)
        yield lambda picture: partial(write_picture, with_number(path, next(numbers)), picture, policy)
        sync_folder(path.parent)
        if (stale := with_number(path, next(numbers))).exists():
            warnings.warn(
                f"{stale} and any after it are left from an earlier, longer run of pictures", stacklevel=2
            )
        return
    encoder = _mp4 if path.suffix.lower() == ".mp4" else _gif
    last: deque[Picture] = deque(maxlen=1)

    def job_for(picture: Picture) -> Callable[[], None]:
        last.append(picture)
        return lambda: encode(_rgb_levels(path, picture))

    with replacing(path, policy) as temporary, encoder(temporary, fps, policy.mark) as encode:
        yield job_for
    if last and last[0].profile:  # for the warning, which one frame gives well enough
        to_srgb(last[0].clipped(), f"{path}, in its last frame")


def with_number(path: Path, number: int) -> Path:
    """The path of one of a run of numbered pictures."""
    return path.with_name(_NUMBER.sub(lambda place: str(number).zfill(int(place[1] or 0)), path.name))


def _rgb_levels(path: Path, picture: Picture) -> NDArray[Any]:
    if picture.has_alpha:
        raise InputError(
            f"{path}: a video has no alpha; write numbered PNGs, or add --set image.background=white"
        )
    if path.suffix.lower() == ".mp4" and max(picture.size) > _H264_LONGEST_SIDE:
        raise InputError(f"{path}: this format holds at most {_H264_LONGEST_SIDE:,} pixels a side")
    levels = levels_to_srgb(picture.levels(), picture.profile)
    return levels if levels.shape[2] == 3 else levels.repeat(3, 2)


@contextmanager
def _mp4(path: Path, fps: float, mark: str | None) -> Iterator[Callable[[NDArray[Any]], None]]:
    import av

    def encode(levels: NDArray[Any]) -> None:
        height, width = levels.shape[:2]
        if height % 2 or width % 2:  # 4:2:0 has only even sides
            levels = np.pad(levels, ((0, height % 2), (0, width % 2), (0, 0)), mode="edge")
        if not stream.codec_context.is_open:
            stream.height, stream.width = levels.shape[:2]
        frame = av.VideoFrame.from_ndarray(levels, format="rgb24")
        frame = frame.reformat(format="yuv420p", dst_colorspace="ITU709", dst_color_range="MPEG")
        container.mux(stream.encode(frame))

    rate = Fraction(fps).limit_denominator(_NTSC_DENOMINATOR)
    try:
        # The path is absolute because FFmpeg would take `a:b/c.mp4` for a protocol.
        with (
            utf8_name(path.absolute(), "r+b") as name,
            av.open(name, "w", "mp4", {"movflags": "+faststart"}) as container,
        ):
            if mark:
                container.metadata["comment"] = mark
            stream = container.add_stream("libx264", rate, dict(_H264_OPTIONS))
            stream.pix_fmt = "yuv420p"
            yield encode
            container.mux(stream.encode())
    except av.FFmpegError as error:
        raise OSError(error.errno or errno.EIO, error.strerror) from error


@contextmanager
def _gif(path: Path, fps: float, mark: str | None) -> Iterator[Callable[[NDArray[Any]], None]]:
    """Frame by frame, each with its own palette: Pillow's `save` would keep them all in memory."""
    numbers = itertools.count()

    def encode(levels: NDArray[Any]) -> None:
        number, image = next(numbers), Image.fromarray(levels).quantize()
        if number == 0:
            file.writelines(GifImagePlugin.getheader(image, info={"loop": 0, "comment": mark})[0])
        begin, end = (round(frames * _GIF_TICKS / fps) for frames in (number, number + 1))
        milliseconds = (end - begin) * 1000 // _GIF_TICKS
        file.writelines(GifImagePlugin.getdata(image, duration=milliseconds, include_color_table=True))

    with path.open("wb") as file:
        yield encode
        file.write(b";")  # the trailer
