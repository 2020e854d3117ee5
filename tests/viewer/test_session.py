"""The images that a client session sends, with a mock browser."""

import threading
import time
from multiprocessing.pool import ThreadPool
from types import SimpleNamespace
from unittest.mock import MagicMock

import numpy as np
import pytest
import torch
from PIL import ImageCms

import renderkit
from renderkit.scene.module import get_color_space
from renderkit.viewer.watcher import SceneWatcher

session_module = pytest.importorskip("renderkit.viewer.session")
server = pytest.importorskip("renderkit.viewer.server")

SPHERE = "objects: {ball: {type: spheres, positions: [0, 0, 0]}}"


@pytest.fixture
def pool():
    with ThreadPool(1) as pool:
        yield pool


def mock_client(width, height):
    handle = MagicMock()
    handle.camera.configure_mock(
        position=np.ones(3), look_at=np.zeros(3), wxyz=None, image_width=width, image_height=height
    )
    handle.gui.add_dropdown.return_value.value = "color"
    return handle


def make_viewer(path):
    watcher = SceneWatcher(path, {})
    return server.Viewer(watcher, watcher.poll(), torch.device("cpu"))


def refresh_until(session, state, condition):
    end = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < end
        session.refresh(state)


def widths_sent(browser):
    return [call.args[0].shape[1] for call in browser.scene.set_background_image.call_args_list]


@pytest.mark.parametrize(("full_seconds", "widths"), [(0.01, [20, 160]), (60, [20, 40, 80, 160])])
def test_a_preview_comes_first_and_a_slow_scene_is_refined_in_steps(
    scene_file, monkeypatch, pool, full_seconds, widths
):
    state, browser = make_viewer(scene_file(SPHERE)).state, mock_client(160, 80)
    render = session_module._render

    def timed(*arguments):
        pixels, _ = render(*arguments)
        return pixels, full_seconds * (pixels.shape[1] / 160) ** 2

    monkeypatch.setattr(session_module, "_render", timed)
    session = session_module.ClientSession(browser, torch.device("cpu"), pool, lambda: None)
    refresh_until(session, state, lambda: 160 in widths_sent(browser))
    session.refresh(state)
    assert widths_sent(browser) == widths


def test_normals_are_shown_as_a_normal_map(scene_file, pool):
    state, browser = make_viewer(scene_file(SPHERE)).state, mock_client(160, 80)
    browser.gui.add_dropdown.return_value.value = "normal"
    session = session_module.ClientSession(browser, torch.device("cpu"), pool, lambda: None)
    refresh_until(session, state, lambda: 160 in widths_sent(browser))
    pixels = browser.scene.set_background_image.call_args.args[0]
    assert pixels[40, 80].tolist() == pytest.approx((128, 128, 255), abs=8) and not pixels[0, 0].any()


def test_a_refinement_is_dropped_if_the_camera_moves_meanwhile(scene_file, monkeypatch, pool):
    state, browser = make_viewer(scene_file(SPHERE)).state, mock_client(160, 80)
    render = session_module._render
    started, finish = threading.Event(), threading.Event()

    def blocking(scene, spec, size, *rest):
        if size[0] == 160 and not started.is_set():
            started.set()
            finish.wait(60)
            return np.zeros((1, 1, 3), np.uint8), 0.001
        return render(scene, spec, size, *rest)[0], 0.001

    monkeypatch.setattr(session_module, "_render", blocking)
    session = session_module.ClientSession(browser, torch.device("cpu"), pool, lambda: None)
    refresh_until(session, state, started.is_set)
    browser.camera.position = np.ones(3)
    session.refresh(state)
    assert widths_sent(browser) == [20, 80]
    finish.set()
    refresh_until(session, state, lambda: 160 in widths_sent(browser))
    assert 1 not in widths_sent(browser)


def test_a_stop_does_not_wait_for_the_render(scene_file):
    viewer, stop, finish = make_viewer(scene_file(SPHERE)), threading.Event(), threading.Event()
    threads = []

    def endless(**_):
        threads.append(threading.current_thread())
        stop.set()
        finish.wait(60)
        raise RuntimeError

    viewer.state.scene.render = endless
    start = time.monotonic()
    viewer.run(SimpleNamespace(get_clients=lambda: {0: mock_client(16, 16)}), stop)
    finish.set()
    assert stop.is_set() and time.monotonic() - start < 20
    assert threads[0].daemon  # or the process would wait for it at exit


def test_an_unexpected_error_in_the_loop_ends_the_viewer(scene_file):
    viewer = make_viewer(scene_file(SPHERE))
    viewer.state.scene.render = MagicMock(side_effect=ZeroDivisionError)
    with pytest.raises(ZeroDivisionError):
        viewer.run(SimpleNamespace(get_clients=lambda: {0: mock_client(16, 16)}), threading.Event())


def test_colors_in_another_profile_are_sent_as_srgb(scene_file, pool):
    path = scene_file(
        "objects: {a: {type: gaussians2d, means: [0, 0], scales: 1e6, colors: [0.3, 0.6, 0.4]}}"
    )
    scene, browser = renderkit.load(path, device="cpu"), mock_client(64, 64)
    # With red and green swapped, the same values mean (0.6, 0.3, 0.4).
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped = srgb.replace(b"rXYZ", b"?XYZ").replace(b"gXYZ", b"rXYZ").replace(b"?XYZ", b"gXYZ")
    get_color_space(scene).profile = swapped
    session_module.ClientSession(browser, torch.device("cpu"), pool, lambda: None).refresh(
        session_module.ViewerState(scene)
    )
    pixels = browser.scene.add_image.call_args.args[1]
    np.testing.assert_allclose(pixels[0, 0], np.multiply([0.6, 0.3, 0.4], 255), atol=2)


def test_the_time_slider_moves_the_objects(scene_file, pool):
    keyframes = "colors: red, keyframes: [{time: 0}, {time: 3, colors: blue}]"
    state = make_viewer(scene_file(SPHERE.replace("}}", f", {keyframes}}}}}"))).state
    browser = mock_client(160, 80)
    browser.gui.add_slider.side_effect = lambda *_, **__: MagicMock(value=0)
    session = session_module.ClientSession(browser, torch.device("cpu"), pool, lambda: None)
    for seconds, channel in ((0, 0), (3, 2)):
        session.panel._time.value = seconds
        browser.scene.set_background_image.reset_mock()
        refresh_until(session, state, lambda: 160 in widths_sent(browser))
        assert browser.scene.set_background_image.call_args.args[0][40, 80].nonzero()[0].tolist() == [channel]
    assert (session.panel._time.visible, session.panel._time.max) == (True, 3)
