"""Writing MP4, GIF and numbered images."""

import errno
import gc
import resource
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageSequence

from renderkit.errors import MachineError
from renderkit.io import video
from renderkit.io.images.buffer import ImageBuffer
from renderkit.io.images.reader import read_image

COLORS = np.float32([[1, 0, 0], [0, 0.8, 0], [0.2, 0.4, 1], [0.5, 0.5, 0.5], [0.5, 0.5, 0.5], [1, 1, 1]])


def record(path, frames, fps=30):
    with video.open_frame_writer({"color": Path(path)}, fps) as add:
        for pixels in frames:
            add({"color": ImageBuffer(pixels)})


def flat(colors, width=32, height=16):
    return (np.tile(color, (height, width, 1)) for color in colors)


def test_an_mp4_keeps_its_colors_and_says_how_to_read_them(cwd):
    av = pytest.importorskip("av")
    record("a:b/clip.mp4", flat(COLORS), fps=29.97)
    with av.open(cwd / "a:b/clip.mp4") as container:
        stream = container.streams.video[0]
        frames = list(container.decode(stream))
        assert (stream.codec.name, stream.pix_fmt, float(stream.average_rate)) == ("h264", "yuv420p", 29.97)
        assert b"crf=18.0" in (cwd / "a:b/clip.mp4").read_bytes()  # x264 records its settings
        assert (stream.colorspace, stream.color_primaries, stream.color_range) == (1, 1, 1)  # BT.709, limited
    decoded = [frame.to_ndarray(format="rgb24", src_colorspace="ITU709")[8, 16] for frame in frames]
    assert np.array(decoded) / 255 == pytest.approx(COLORS, abs=0.02)


@pytest.mark.parametrize(("size", "stored"), [((33, 17), (34, 18)), ((1, 1), (2, 2))])
def test_an_odd_mp4_is_padded_and_not_stretched(cwd, size, stored):
    av = pytest.importorskip("av")
    stripes = np.zeros((size[1], size[0], 1), np.float32)
    stripes[:, ::2] = 1
    record("a.mp4", [stripes])
    with av.open("a.mp4") as container:
        (frame,) = container.decode(video=0)
    assert (frame.width, frame.height) == stored
    assert np.abs(frame.to_ndarray(format="rgb24")[: size[1], : size[0]] / 255 - stripes).max() < 0.1


def test_a_gif_has_every_frame_keeps_time_and_loops(cwd):
    record("a.gif", flat(COLORS, 33, 17))
    with Image.open("a.gif") as gif:
        assert (gif.size, gif.info["loop"]) == ((33, 17), 0)
        frames = [(np.array(f.convert("RGB"))[0, 0], f.info["duration"]) for f in ImageSequence.Iterator(gif)]
    colors, durations = zip(*frames, strict=True)
    assert np.array(colors) / 255 == pytest.approx(COLORS, abs=0.003)
    assert sum(durations) == 200


def test_numbered_images(cwd):
    record("frames/100%_%03d.png", flat(COLORS))
    files = sorted((cwd / "frames").iterdir())
    assert [file.name for file in files] == [f"100%_00{index}.png" for index in range(6)]
    assert np.array([read_image(file).pixels[0, 0] for file in files]) == pytest.approx(COLORS, abs=0.003)


@pytest.mark.parametrize("name", ["a.mp4", "a.gif"])
@pytest.mark.parametrize("failure", [KeyboardInterrupt, MemoryError])
def test_a_failure_leaves_the_old_file(cwd, name, failure):
    if name == "a.mp4":
        pytest.importorskip("av")

    def frames():
        yield from flat(COLORS)
        raise failure

    (cwd / name).write_text("old")
    with pytest.raises(failure):
        record(name, frames())
    assert [(file.name, file.read_text()) for file in cwd.iterdir()] == [(name, "old")]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("frames", [3, 80])
def test_a_full_disk_ends_an_mp4_with_one_error(cwd, frames):
    pytest.importorskip("av")
    noise = np.random.default_rng(0).random((frames, 128, 128, 3), np.float32)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with pytest.raises(OSError, match=r"File too large: 'a\.mp4'"):
        resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, limits[1]))
        try:
            record("a.mp4", noise)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    gc.collect()  # an error in imageio's finaliser would be a warning
    assert not list(cwd.iterdir())


def test_the_encoder_has_its_own_thread_and_its_failure_soon_stops_the_frames(cwd, monkeypatch):
    threads, rendered = set(), []

    def full_disk(*_):
        threads.add(threading.current_thread())
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(video, "write_image", full_disk)
    with pytest.raises(OSError, match="No space"):
        record("%d.png", (rendered.append(pixels) or pixels for pixels in flat([COLORS[0]] * 100)))
    assert len(rendered) < 10
    assert threads and threading.current_thread() not in threads


def test_a_missing_pyav_names_its_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "av", None)
    with pytest.raises(MachineError, match=r"pip install 'renderkit\[video\]'"):
        video.check_video(Path("a.mp4"), 30)
