"""What a window is sent, with a stand-in for the browser."""

import threading
import time
from types import SimpleNamespace
from unittest.mock import MagicMock

import numpy as np
import pytest
import torch
from PIL import ImageCms

import renderkit
from renderkit.scene.module import set_profile
from renderkit.viewer.feed import Feed

window = pytest.importorskip("renderkit.viewer.window")
server = pytest.importorskip("renderkit.viewer.server")

BALL = "objects: {ball: {type: spheres, positions: [0, 0, 0]}}"


def client(width, height):
    handle = MagicMock()
    handle.camera.configure_mock(
        position=np.ones(3), look_at=np.zeros(3), image_width=width, image_height=height
    )
    handle.gui.add_dropdown.return_value.value = "color"
    return handle


def viewer_of(path):
    feed = Feed(path, {})
    return server.Viewer(feed, feed.news(), torch.device("cpu"))


@pytest.mark.parametrize(("full_seconds", "widths"), [(0.01, [20, 160]), (60, [20, 40, 80, 160])])
def test_a_small_picture_comes_first_and_a_slow_scene_sharpens_in_steps(
    scene_file, monkeypatch, full_seconds, widths
):
    showing, browser, now = viewer_of(scene_file(BALL)).showing, client(160, 80), [0.0]
    sent = []

    def send(levels, *_, **__):
        sent.append(levels.shape[1])
        now[0] += full_seconds * (levels.shape[1] / 160) ** 2

    browser.scene.set_background_image = send
    monkeypatch.setattr(
        window, "time", SimpleNamespace(perf_counter=lambda: now[0], monotonic=time.monotonic)
    )
    session = window.Window(browser, torch.device("cpu"), lambda: None)
    with torch.no_grad():
        for _ in range(8):
            session.refresh(showing)
    assert sent == widths


def test_a_stop_does_not_wait_for_the_picture_being_rendered(scene_file):
    viewer, stop, finish = viewer_of(scene_file(BALL)), threading.Event(), threading.Event()

    def endless(**_):
        stop.set()
        finish.wait(60)
        raise RuntimeError

    viewer.showing.scene.render = endless
    began = time.monotonic()
    viewer.run(SimpleNamespace(get_clients=lambda: {0: client(16, 16)}), stop)
    finish.set()
    assert stop.is_set() and time.monotonic() - began < 20


def test_colours_in_another_profile_are_sent_as_srgb(scene_file):
    path = scene_file(
        "objects: {a: {type: gaussians2d, means: [0, 0], scales: 1e6, colors: [0.3, 0.6, 0.4]}}"
    )
    scene, browser = renderkit.load(path, device="cpu"), client(64, 64)
    # With red and green swapped, the same values mean (0.6, 0.3, 0.4).
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    set_profile(scene, srgb.replace(b"rXYZ", b"?XYZ").replace(b"gXYZ", b"rXYZ").replace(b"?XYZ", b"gXYZ"))
    with torch.no_grad():
        window.Window(browser, torch.device("cpu"), lambda: None).refresh(window.Showing(scene))
    levels = browser.scene.add_image.call_args.args[1]
    np.testing.assert_allclose(levels[0, 0], np.multiply([0.6, 0.3, 0.4], 255), atol=2)
