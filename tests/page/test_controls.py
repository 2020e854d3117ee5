"""Moving the page's camera by mouse, touch, keys and links."""

import math
import time

import numpy as np
import pytest

from renderkit.scene.page_view import page_view
from tests.browser import browser as browser
from tests.page.pages import follow_link, linked_camera, make_scene, open_page, psnr, screenshot
from tests.splat_scenes import centroid

pytestmark = pytest.mark.slow

WINDOW = (400, 300)
CENTER = np.array([200, 150])
# A red splat at the pivot, and a green one to its right and nearer.
MARKERS = {"means": [[0, 0, 0], [0.8, 0, 1]], "colors": [[1, 0, 0], [0, 1, 0]], "scales": 0.04}
CAMERA = {"position": [0, 0, 4], "look_at": [0, 0, 0], "fov": 40}
RED, GREEN = 0, 1


@pytest.fixture(scope="module")
def scene():
    return make_scene(MARKERS, camera=CAMERA, background="black")


@pytest.fixture
def page(browser, scene, cwd):
    scene.save("a.html")
    with open_page(browser, cwd / "a.html", size=WINDOW, has_touch=True) as page:
        yield page


def marker(page, channel):
    return np.array(centroid(screenshot(page)[..., channel]))


def distance(page):
    camera = linked_camera(page)
    return math.dist(camera["position"], camera.get("look_at", (0, 0, 0)))


def drag(page, right, down, button="left"):
    page.mouse.move(100, 100)
    page.mouse.down(button=button)
    page.mouse.move(100 + right, 100 + down, steps=3)
    page.mouse.up(button=button)


def touch(page, starts, ends):
    session = page.context.new_cdp_session(page)
    moves = [("touchMove", points) for points in np.linspace(starts, ends, 4)[1:].tolist()]
    for kind, points in [("touchStart", starts), *moves, ("touchEnd", [])]:
        fingers = [{"x": x, "y": y, "id": index} for index, (x, y) in enumerate(points)]
        session.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": fingers})


def click(page, pointer, x, y, timestamp):
    """Clicks or taps at a stated time, however busy the machine is."""
    session, point = page.context.new_cdp_session(page), {"x": x, "y": y}
    if pointer == "mouse":
        events = [{"type": kind, "button": "left", **point} for kind in ("mousePressed", "mouseReleased")]
    else:
        events = [{"type": "touchStart", "touchPoints": [point]}, {"type": "touchEnd", "touchPoints": []}]
    for event in events:
        method = "Input.dispatchMouseEvent" if pointer == "mouse" else "Input.dispatchTouchEvent"
        session.send(method, event | {"timestamp": timestamp})


@pytest.mark.parametrize("pointer", ["mouse", "finger"])
def test_a_drag_orbits_the_pivot(page, pointer):
    green = marker(page, GREEN)
    drag(page, 30, 50) if pointer == "mouse" else touch(page, [(100, 100)], [(130, 150)])
    assert distance(page) == pytest.approx(4)
    assert marker(page, RED) == pytest.approx(CENTER, abs=0.5)
    assert (marker(page, GREEN) > green + 5).all()  # what is in front follows the pointer


def test_an_orbit_is_sorted_anew_and_stops_at_the_pole(browser, cwd):
    make_scene().save("a.html")
    with open_page(browser, cwd / "a.html", size=WINDOW) as page:
        drag(page, 250, 190)
        position = linked_camera(page)["position"] * [1, -1, -1]
        assert position[1] > 0.999 * math.dist(position, [0.1, 0, 0])
        moved = make_scene(camera={"position": position.tolist(), "look_at": [0.1, 0, 0], "fov": 35})
        assert psnr(screenshot(page), moved, size=WINDOW) > 40


@pytest.mark.parametrize("pointer", ["right button", "shift", "two fingers"])
def test_the_pivot_follows_a_pan(page, pointer):
    if pointer == "two fingers":
        touch(page, [(50, 100), (300, 100)], [(80, 70), (330, 70)])
    elif pointer == "shift":
        page.keyboard.down("Shift")
        drag(page, 30, -30)
    else:
        drag(page, 30, -30, "right")
    assert marker(page, RED) == pytest.approx(CENTER + np.array([30, -30]), abs=1)
    assert distance(page) == pytest.approx(4, rel=1e-3)


def test_the_wheel_and_a_pinch_zoom(page):
    touch(page, [(150, 150), (250, 150)], [(100, 150), (300, 150)])
    assert distance(page) == pytest.approx(2, rel=1e-3)
    page.mouse.move(100, 100)
    page.mouse.wheel(0, 200)
    assert 2.2 < distance(page) < 3


def test_keys_move_the_camera_and_reset_it(page):
    home = screenshot(page)
    page.keyboard.press("ArrowRight")
    assert linked_camera(page)["position"][0] > 0.1
    page.keyboard.press("+")
    assert distance(page) < 3.9
    page.keyboard.press("d")
    assert marker(page, RED)[0] < CENTER[0] - 10
    page.keyboard.press("r")
    assert (screenshot(page) == home).all() and not linked_camera(page)
    page.keyboard.press("w")
    assert linked_camera(page)
    page.click("#reset")
    assert not linked_camera(page)


@pytest.mark.parametrize("pointer", ["mouse", "finger"])
def test_a_double_click_sets_the_pivot_on_a_splat(page, pointer):
    green, start = marker(page, GREEN).tolist(), time.time()
    for seconds, point in [(0, (20, 20)), (0.1, (20, 20)), (1, green), (2, green)]:  # a miss, and too slow
        click(page, pointer, *point, start + seconds)
    assert not linked_camera(page)
    click(page, pointer, *green, start + 2.1)
    camera = linked_camera(page)
    assert camera.keys() == {"look_at"} and camera["look_at"] == pytest.approx([0.8, 0, -1], abs=0.02)


def test_the_address_reopens_the_view(browser, page, cwd):
    drag(page, 30, 50)
    drag(page, 20, 10, "right")
    image, fragment = screenshot(page), page.evaluate("location.hash")
    with open_page(browser, cwd / "a.html", size=WINDOW, fragment=fragment) as other:
        assert np.abs(screenshot(other) - image).max() <= 2 / 255


def test_a_bad_link_is_named_and_ignored(page, scene):
    pivot = ",".join(map(str, page_view(scene).look_at))
    for fragment, cause in {
        "position=1,2": "position needs 3",
        "look_at=1,,<b>": "look_at needs 3",
        f"position={pivot}": "the same point",
        "up=0,0,0": "up is no direction",
        "fov=180": "between 0 and 180",
    }.items():
        follow_link(page, fragment)
        page.wait_for_selector(f"#status:has-text('{cause}')")
    page.keyboard.press("+")
    assert marker(page, RED) == pytest.approx(CENTER, abs=0.5) and not page.text_content("#status")
