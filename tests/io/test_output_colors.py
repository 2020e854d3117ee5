"""Formats that hold no colour profile get sRGB values."""

from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import renderkit
from renderkit.io.images import icc
from renderkit.io.images.buffer import ImageBuffer
from renderkit.io.images.profiles import SRGB_PRIMARIES
from renderkit.io.images.reader import read_image
from renderkit.io.images.writer import write_image
from renderkit.io.video import open_frame_writer

pytestmark = pytest.mark.usefixtures("cwd")


def linear_profile(primaries):
    return icc.write_matrix_profile("linear", icc.rgb_to_xyz(primaries, icc.D65), icc.ParametricCurve(1.0))


LINEAR = np.float32([51, 102, 204]) / 255
SRGB = 1.055 * LINEAR ** (1 / 2.4) - 0.055
IMAGE = ImageBuffer(np.tile(LINEAR, (16, 16, 1)), profile=linear_profile(SRGB_PRIMARIES))


def last_frame(path):
    if path.suffix == ".mp4":
        with pytest.importorskip("av").open(str(path)) as video:
            return list(video.decode())[-1].to_ndarray(format="rgb24") / 255
    with Image.open(path) as gif:
        gif.seek(gif.n_frames - 1)
        return np.asarray(gif.convert("RGB")) / 255


@pytest.mark.parametrize("path", [Path("a.gif"), Path("a.mp4")])
def test_a_video_is_converted_to_srgb(path):
    if path.suffix == ".mp4":
        pytest.importorskip("av")
    with open_frame_writer({"color": path}, 10) as add:
        add({"color": IMAGE})
    assert np.abs(last_frame(path) - SRGB).max() < 3 / 255


def test_an_exr_is_converted_to_srgb():
    write_image(Path("a.exr"), IMAGE)
    assert np.abs(read_image(Path("a.exr")).pixels - SRGB).max() < 1e-3


def test_a_timelapse_is_converted_while_the_render_keeps_the_profile():
    write_image(Path("linear.png"), IMAGE)
    renderkit.fit("linear.png", "run", timelapse="fit.gif", steps=60)
    assert np.abs(last_frame(Path("fit.gif")) - SRGB).mean() < 2 / 255
    assert read_image(Path("run/render.png")).profile == IMAGE.profile


def test_a_video_counts_the_colors_that_it_clips():
    rec2020 = linear_profile(((0.708, 0.292), (0.170, 0.797), (0.131, 0.046)))
    green = ImageBuffer(np.tile(np.float32([0, 1, 0]), (4, 5, 1)), profile=rec2020)
    with (
        pytest.warns(UserWarning, match="clipped 20 pixel"),
        open_frame_writer({"color": Path("a.gif")}, 10) as add,
    ):
        add({"color": green})
