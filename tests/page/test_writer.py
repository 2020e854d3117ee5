"""Writing a page, and the view that it gets from a scene. Nothing here needs a browser."""

import json
import os
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from renderkit.errors import InputError
from renderkit.geometry.camera_math import camera_coordinates, look_along
from renderkit.geometry.sim3 import Similarity
from renderkit.io.page import PageView, write_page
from renderkit.io.page.writer import MAX_PAGE_SPLATS
from renderkit.io.writing import OutputPolicy
from renderkit.scene.export import gaussian_models, merge_splats
from renderkit.scene.module import get_color_space
from renderkit.scene.page_view import page_view, transform_view
from tests.icc_profiles import DISPLAY_P3
from tests.page.pages import embedded_blocks, make_scene

VIEW = PageView((1, 2, 3), (0, 0.5, 0), (0, 1, 0), 40, 1.5, (0, 0, 0), near=0.1, far=9)


@pytest.fixture
def splats():
    return merge_splats(gaussian_models(make_scene()))


def test_the_suffix_needs_no_numpy():
    code = (
        "import sys; from renderkit.io.page import PAGE_SUFFIX, PageView; assert 'numpy' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


def test_splats_that_no_page_can_show_are_refused(splats, cwd):
    arrays = splats.select(slice(1)).arrays()
    many = {
        key: np.broadcast_to(array, (MAX_PAGE_SPLATS + 1, *array.shape[1:])) for key, array in arrays.items()
    }
    splats.colors[3] = np.nan
    for refused, message in [
        (replace(splats, **many), "at most 16,777,216 splats.*--count"),
        (splats.select(slice(0)), "no splats"),
        (splats, "1 of the splats to write have a NaN"),
    ]:
        with pytest.raises(InputError, match=message):
            write_page(cwd / "a.html", refused, VIEW, OutputPolicy(), title="a")
    assert not any(cwd.iterdir())


def test_only_an_unchanged_earlier_save_is_replaced(cwd):
    path = cwd / "renderkit save 00000000.HTML"  # a title that looks like the mark
    make_scene().save(path)
    make_scene(background="red").save(path)
    assert json.loads(embedded_blocks(path)["settings"])["background"] == [1, 0, 0]
    path.write_bytes(edited := path.read_bytes() + b"\n")
    with pytest.raises(ValueError, match="is not an earlier save"):
        make_scene().save(path)
    assert path.read_bytes() == edited


def test_a_file_name_need_not_be_unicode(cwd):
    path = cwd / os.fsdecode(b"caf\xe9.html")
    make_scene().save(path)
    assert "<title>caf?</title>" in path.read_text("utf-8")


@pytest.mark.parametrize(
    ("background", "expected"), [("transparent", (0, 0, 0)), ([0.5], (0.5, 0.5, 0.5)), ("blue", (0, 0, 1))]
)
def test_the_background_is_rgb(background, expected):
    assert page_view(make_scene(background=background)).background == expected


def test_the_background_is_converted_to_srgb():
    scene = make_scene(background=[0.6, 0.4, 0.3])
    get_color_space(scene).profile = DISPLAY_P3
    assert page_view(scene).background[0] > 0.62


@pytest.mark.parametrize(
    ("camera", "named", "height"),
    [
        ({"model": "ortho", "height": 3}, "model: ortho", 3),
        ({"model": "fisheye", "fov": 90}, "model: fisheye", 8),
        ({"K": [[120, 0, 20], [0, 120, 60], [0, 0, 1]]}, "`K`", 4),
    ],
)
def test_another_camera_becomes_a_pinhole_that_sees_as_much(camera, named, height):
    with pytest.warns(UserWarning, match=named):
        view = page_view(make_scene(camera={"position": [0, 0, 4], "look_at": [0, 0, 0], **camera}))
    assert view.look_at == pytest.approx((0, 0, 0))
    assert 2 * np.linalg.norm(view.position) * np.tan(np.radians(view.fov_y / 2)) == pytest.approx(height)


def in_camera_space(view, points):
    viewmat = look_along(view.position, np.subtract(view.look_at, view.position), view.up)
    return camera_coordinates(viewmat, points) / view.near


TRIPLES = st.tuples(*[st.floats(-360, 360)] * 3)


@given(TRIPLES, TRIPLES, st.floats(0.01, 100))
def test_a_transformed_view_sees_transformed_points_alike(translate, rotate, scale):
    transform = Similarity.from_trs(translate, rotate, scale)
    view, points = transform_view(VIEW, transform), np.eye(3)
    assert in_camera_space(view, transform.apply(points)) == pytest.approx(
        in_camera_space(VIEW, points), abs=1e-6
    )
    assert view.far / view.near == pytest.approx(90)
