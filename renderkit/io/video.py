"""Writing a sequence of frames: as a video in one of `FORMATS`, or as numbered image files."""

import errno
import itertools
import re
import warnings
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from PIL import GifImagePlugin, Image

from renderkit.errors import InputError
from renderkit.extras import import_optional
from renderkit.io.files import utf8_name
from renderkit.io.images.buffer import ImageBuffer, UInts
from renderkit.io.images.profiles import to_srgb, uint8_to_srgb
from renderkit.io.images.writer import write_image
from renderkit.io.threads import background_pool
from renderkit.io.writing import OVERWRITE, OutputPolicy, atomic_write, sync_folder
from renderkit.limits import MAX_SIDE

MAX_FRAMES = 100_000
MIN_FPS, MAX_FPS = 0.01, 240

_GIF_TICKS_PER_SECOND = 100
_H264_OPTIONS = {
    "crf": "18",
    "preset": "fast",
    "color_range": "tv",
    "colorspace": "bt709",
    "color_primaries": "bt709",
    "color_trc": "iec61966-2-1",  # sRGB
}
# FFmpeg's filters from RGB to the YUV that those options declare. Its default matrix is BT.601's.
_RGB_TO_BT709 = (("scale", "out_color_matrix=bt709:out_range=tv:flags=bilinear"), ("format", "yuv420p"))
_NTSC_DENOMINATOR = 1001
_FRAME_NUMBER = re.compile(r"%0?(\d?)d(?![a-z])")  # not the % of 100%done.png
_MAX_QUEUED_FRAMES = 3
_IMAGE_WRITER_THREADS = 4

# Appends a frame of `(H, W, 3)` uint8 sRGB to a video.
_Encode = Callable[[UInts], None]
# Takes the next frame, and returns the job that writes it.
_MakeJob = Callable[[ImageBuffer], Callable[[], None]]


@dataclass(frozen=True)
class Format:
    """A video format: how it is written, and what it can hold."""

    name: str
    suffix: str
    open_encoder: Callable[[Path, float, str | None], AbstractContextManager[_Encode]]
    """Takes the path, the frames a second and the output's mark."""
    max_fps: float = MAX_FPS
    max_side: int = MAX_SIDE
    optional_dependency: str | None = None


@contextmanager
def _open_mp4(path: Path, fps: float, mark: str | None) -> Iterator[_Encode]:
    """Encodes H.264 through imageio's PyAV plugin."""

    def encode(pixels: UInts) -> None:
        height, width = pixels.shape[:2]
        if height % 2 or width % 2:  # 4:2:0 has only even sides
            pixels = np.pad(pixels, ((0, height % 2), (0, width % 2), (0, 0)), mode="edge")
        if not video.frames_written:
            stream.height, stream.width = pixels.shape[:2]
            video.set_video_filter(_RGB_TO_BT709)  # whose input has the stream's size and pixel format
            stream.pix_fmt = "yuv420p"
        video.write_frame(pixels)

    rate = Fraction(fps).limit_denominator(_NTSC_DENOMINATOR)
    with _open_mp4_container(path) as video:
        if mark:
            video.container_metadata["comment"] = mark
        video.init_video_stream("libx264", fps=float(rate), pixel_format="rgb24")
        # PyAV's own stream: imageio cannot set the quality or the colour tags, and rounds the time base.
        stream = video._video_stream
        stream.options, stream.time_base = dict(_H264_OPTIONS), 1 / rate
        yield encode


@contextmanager
def _open_mp4_container(path: Path) -> Iterator[Any]:
    """Opens imageio's writer of an MP4. FFmpeg's errors in the block become `OSError`."""
    import av
    import imageio.v3 as iio

    options: dict[str, Any] = {"container": "mp4", "container_options": {"movflags": "+faststart"}}
    # imageio gets an open file, as it takes a name for a URI. For faststart FFmpeg opens the file again by
    # its name, which is absolute because it would take `a:b/c.mp4` for a protocol.
    with utf8_name(path.absolute(), "r+b") as name, Path(name).open("wb") as file:
        video = iio.imopen(file, "w", plugin="pyav", extension=".mp4", **options)
        try:
            yield video
            video.close()
        except BaseException as error:
            video._video_stream = None  # or imageio flushes it again when collected, and prints a traceback
            with suppress(av.FFmpegError, OSError):
                video.close()
            if isinstance(error, av.FFmpegError):
                raise OSError(error.errno or errno.EIO, error.strerror) from error
            raise


@contextmanager
def _open_gif(path: Path, fps: float, mark: str | None) -> Iterator[_Encode]:
    """Encodes a GIF through Pillow frame by frame, each with its own palette.

    imageio holds every frame until the file is closed: 60 frames of 1920x1080 peak at 682 MiB through it, and
    at 71 MiB here.
    """
    numbers = itertools.count()

    def encode(pixels: UInts) -> None:
        number, frame = next(numbers), Image.fromarray(pixels).quantize()
        if number == 0:
            file.writelines(GifImagePlugin.getheader(frame, info={"loop": 0, "comment": mark})[0])
        begin, end = (round(frames * _GIF_TICKS_PER_SECOND / fps) for frames in (number, number + 1))
        milliseconds = (end - begin) * 1000 // _GIF_TICKS_PER_SECOND
        file.writelines(GifImagePlugin.getdata(frame, duration=milliseconds, include_color_table=True))

    with path.open("wb") as file:
        yield encode
        file.write(b";")  # the trailer


FORMATS = (
    Format("MP4", ".mp4", _open_mp4, max_side=16_384, optional_dependency="av"),
    Format("GIF", ".gif", _open_gif, max_fps=50),  # browsers slow down a frame of under two ticks
)
VIDEO_SUFFIXES = tuple(format.suffix for format in FORMATS)


def _find_format(path: Path) -> Format | None:
    return next((format for format in FORMATS if format.suffix == path.suffix.lower()), None)


def is_video(path: Path) -> bool:
    return _find_format(path) is not None


def is_numbered(path: Path) -> bool:
    """Whether the name has a placeholder for a frame's number, such as `%04d`."""
    return _FRAME_NUMBER.search(path.name) is not None


def numbered_path(path: Path, number: int) -> Path:
    """The path of one frame in a sequence of numbered images."""
    return path.with_name(_FRAME_NUMBER.sub(lambda match: str(number).zfill(int(match[1] or 0)), path.name))


def check_video(path: Path, fps: float) -> None:
    """Refuses, before any frame is rendered, a frame rate past the format's limit or a missing encoder."""
    if (format := _find_format(path)) is None:
        return
    if fps > format.max_fps:
        raise InputError(
            f"{path}: a {format.name} plays at most {format.max_fps} frames a second; lower --fps"
        )
    if format.optional_dependency:
        others = " or a ".join(other.suffix for other in FORMATS if not other.optional_dependency)
        import_optional(format.optional_dependency, f"{path}: {format.name}", alternative=f"write a {others}")


@contextmanager
def open_frame_writer(
    paths: Mapping[str, Path], fps: float, numbers: range = range(0), policy: OutputPolicy = OVERWRITE
) -> Iterator[Callable[[Mapping[str, ImageBuffer]], None]]:
    """Gives a function that takes the next frame's image for each path, and encodes them on other threads.

    A video appears under its name only if the block ends without an error. Numbered images take `numbers`.
    """

    def open_output(path: Path) -> AbstractContextManager[_MakeJob]:
        format = _find_format(path)
        return _open_video(path, format, fps, policy) if format else _open_numbered(path, numbers, policy)

    with ExitStack() as stack:
        outputs = {name: stack.enter_context(open_output(path)) for name, path in paths.items()}
        # A video takes its frames in order. Images also wait for the disk, so cores are no limit.
        threads = 1 if any(map(is_video, paths.values())) else _IMAGE_WRITER_THREADS
        submit = stack.enter_context(
            background_pool(threads, threads - 1 + _MAX_QUEUED_FRAMES * len(outputs))
        )

        def add_frame(images: Mapping[str, ImageBuffer]) -> None:
            for name, make_job in outputs.items():
                submit(make_job(images[name]))

        yield add_frame


@contextmanager
def _open_numbered(path: Path, frame_numbers: range, policy: OutputPolicy) -> Iterator[_MakeJob]:
    numbers = itertools.count(frame_numbers.start, frame_numbers.step)
    policy = replace(policy, syncs_folder=False)
    yield lambda image: partial(write_image, numbered_path(path, next(numbers)), image, policy)
    sync_folder(path.parent)
    if (stale := numbered_path(path, next(numbers))).exists():
        warnings.warn(
            f"{stale} and any after it are left from an earlier, longer run of images", stacklevel=2
        )


@contextmanager
def _open_video(path: Path, format: Format, fps: float, policy: OutputPolicy) -> Iterator[_MakeJob]:
    last: deque[ImageBuffer] = deque(maxlen=1)

    def make_job(image: ImageBuffer) -> Callable[[], None]:
        last.append(image)
        return lambda: encode(_to_video_frame(image, path, format))

    with atomic_write(path, policy) as temporary, format.open_encoder(temporary, fps, policy.mark) as encode:
        yield make_job
    if last and last[0].profile:  # for the warning about the gamut, which one frame gives well enough
        to_srgb(last[0].clip(), f"{path}, in its last frame")


def _to_video_frame(image: ImageBuffer, path: Path, format: Format) -> UInts:
    """Converts an image to `(H, W, 3)` uint8 sRGB, or refuses one that the format cannot hold."""
    if image.has_alpha:
        raise InputError(
            f"{path}: a video has no alpha; write numbered PNGs, or add --set image.background=white"
        )
    if max(image.size) > format.max_side:
        raise InputError(f"{path}: this format holds at most {format.max_side:,} pixels a side")
    pixels = uint8_to_srgb(image.to_uint8(), image.profile)
    return pixels if pixels.shape[2] == 3 else pixels.repeat(3, 2)
