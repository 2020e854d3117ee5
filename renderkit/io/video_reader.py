"""Reading a video's frames, upright and in sRGB.

This uses PyAV directly, as imageio's plugin gives neither a frame's display matrix nor its colour tags.
"""

import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from renderkit.errors import InputError
from renderkit.extras import import_optional
from renderkit.io.files import require_file
from renderkit.io.images import icc
from renderkit.io.images.color_tags import HDR_TRANSFERS, PRIMARIES, cicp_profile
from renderkit.io.images.hdr import tone_map
from renderkit.io.images.profiles import uint8_to_srgb
from renderkit.limits import check_image_size

if TYPE_CHECKING:
    from av import VideoFrame
    from av.container import InputContainer
    from av.video.reformatter import VideoReformatter

MAX_INPUT_FRAMES = 200_000

# FFmpeg would also take a playlist under a video's name, and open the files and URLs that it lists.
_DEMUXERS = {"format_whitelist": "mov,matroska,avi,mpegts"}
# A whole video's last frame ends within this fraction of the file's duration, which its audio may set.
_MIN_DURATION_FRACTION, _MAX_FRAME_SECONDS = 0.9, 1.0
# The code points of ITU-T H.273.
_UNSPECIFIED, _BT2020 = 2, 9
# Players take an untagged video for BT.709 if it is larger than PAL's 720x576, and else for BT.601.
_MAX_SD_PIXELS = 720 * 576


@dataclass(frozen=True)
class Frame:
    """A decoded frame, whose pixels are converted only on request."""

    path: Path
    raw: "VideoFrame"
    pixel_aspect: float
    reformatter: "VideoReformatter"
    seconds: float
    """The time since the first frame."""
    fraction: float
    """How much of the file has been read."""

    def gray(self, max_side: int) -> NDArray[np.uint8]:
        """The luma as stored, downscaled to fit `max_side`."""
        scale = min(max_side / max(self.raw.width, self.raw.height), 1)
        width, height = (max(round(side * scale), 1) for side in (self.raw.width, self.raw.height))
        small = self.reformatter.reformat(self.raw, width, height, "gray", interpolation="AREA", threads=1)
        return np.asarray(small.to_ndarray(), np.uint8)

    def image(self) -> Image.Image:
        """The frame as a player shows it: with square pixels, upright, and in sRGB."""
        from av.video.reformatter import Interpolation

        raw, transfer = self.raw, HDR_TRANSFERS.get(self.raw.color_trc)
        is_untagged_hd = raw.colorspace == _UNSPECIFIED and raw.width * raw.height > _MAX_SD_PIXELS
        pixels = raw.to_ndarray(
            width=round(raw.width * self.pixel_aspect),
            format="rgb48le" if transfer else "rgb24",
            src_colorspace="ITU709" if is_untagged_hd else None,
            src_color_range=raw.color_range,
            interpolation=Interpolation.BICUBIC | Interpolation.ACCURATE_RND | Interpolation.FULL_CHR_H_INT,
        )
        if transfer:
            is_tagged = raw.color_primaries in PRIMARIES.keys() - {_UNSPECIFIED}
            to_xyz = icc.rgb_to_xyz(*PRIMARIES[raw.color_primaries if is_tagged else _BT2020])
            srgb = tone_map(pixels.view(np.uint16), transfer, to_xyz)
        else:  # 0 is reserved, and some encoders write it for "unspecified"
            tags = raw.color_primaries or _UNSPECIFIED, raw.color_trc or _UNSPECIFIED
            srgb = np.asarray(uint8_to_srgb(pixels.view(np.uint8), cicp_profile(*tags, self.path)), np.uint8)
        return Image.fromarray(_apply_display_matrix(srgb, raw))


def read_frames(path: Path) -> Iterator[Frame]:
    """Yields the frames of a file's video stream. Damaged packets are skipped, and counted in a warning."""
    av = import_optional("av", f"{path}: reading a video")
    require_file(path)
    with path.open("rb") as file:  # FFmpeg would take `a:b.mp4` for a protocol
        try:
            with av.open(file, "r", container_options=_DEMUXERS, metadata_errors="replace") as container:
                yield from _decode(container, path)
        except (av.FFmpegError, OSError) as error:
            raise InputError(
                f"{path}: is not a video that can be read, or is damaged or cut short ({error.strerror})"
            ) from error


def _decode(container: "InputContainer", path: Path) -> Iterator[Frame]:
    from av import InvalidDataError
    from av.video.reformatter import VideoReformatter

    stream = container.streams.best("video")
    if stream is None or stream.codec_context is None:
        raise InputError(f"{path}: holds no video that can be decoded")
    stream = next(video for video in container.streams.video if video.index == stream.index)
    _check_frame_count(stream.frames, path)
    check_image_size(max(stream.width, 1), max(stream.height, 1), path)
    stream.thread_type = "AUTO"
    aspect, reformatter = float(stream.sample_aspect_ratio or 1), VideoReformatter()
    size, position, packets, count, start = path.stat().st_size, 0, 0, 0, None
    for packet in container.demux(stream):
        position, packets = (
            max(position, packet.pos or 0),
            packets + bool(packet.size and not packet.is_discard),
        )
        try:
            frames = stream.decode(packet)
        except InvalidDataError:
            continue
        for frame in frames:
            if frame.is_corrupt:
                continue
            count += 1
            _check_frame_count(count, path)
            check_image_size(round(frame.width * aspect), frame.height, path)
            time = count / float(stream.guessed_rate or 30) if frame.pts is None else frame.time
            start = time if start is None else start
            yield Frame(path, frame, aspect, reformatter, time - start, position / size)
    if start is None:
        raise InputError(f"{path}: holds no frame that can be decoded")
    is_cut = any(entry.pos + entry.size > size for entry in stream.index_entries[-1:])
    if stream.duration is None and container.duration:  # Matroska, whose index is at the end
        is_cut |= time - start + _MAX_FRAME_SECONDS < _MIN_DURATION_FRACTION * container.duration / 1e6
    if is_cut or count < packets:
        warnings.warn(f"{path}: is damaged or cut short; {count:,} frames could be decoded", stacklevel=2)


def _check_frame_count(count: int, path: Path) -> None:
    if count > MAX_INPUT_FRAMES:
        raise InputError(f"{path}: has over {MAX_INPUT_FRAMES:,} frames, which is the limit; trim it")


def _apply_display_matrix(pixels: NDArray[np.uint8], frame: "VideoFrame") -> NDArray[np.uint8]:
    """Rotates by quarter turns and mirrors, as the matrix of ISO/IEC 14496-12 says: (x y) M is displayed."""
    from av.sidedata.sidedata import Type

    if (side_data := frame.side_data.get(Type.DISPLAYMATRIX)) is None:
        return pixels
    matrix = np.frombuffer(bytes(side_data), np.int32).reshape(3, 3)[:2, :2].astype(np.int64)
    if abs(matrix[0, 1]) > abs(matrix[0, 0]):
        pixels, matrix = pixels.swapaxes(0, 1), matrix[::-1]
    return np.ascontiguousarray(pixels[:: -1 if matrix[1, 1] < 0 else 1, :: -1 if matrix[0, 0] < 0 else 1])
