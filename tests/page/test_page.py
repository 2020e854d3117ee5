"""The page in a browser: its isolation, its idleness, and what it does when something fails."""

import re
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from renderkit.io.page import write_page
from renderkit.io.page.writer import _bundle
from renderkit.io.writing import OVERWRITE
from renderkit.scene.export import gaussian_models, merge_splats
from renderkit.scene.page_view import page_view
from tests.browser import browser as browser
from tests.page.pages import make_scene, open_page, psnr, screenshot, wait_for_rest

pytestmark = pytest.mark.slow

# Records the canvas' width at each frame, and lets a test choose how long frames seem to take.
RECORDER = """window.widths = [];
const draw = WebGL2RenderingContext.prototype.drawElementsInstanced;
WebGL2RenderingContext.prototype.drawElementsInstanced = function (...values) {
  widths.push(this.canvas.width);
  draw.apply(this, values);
};"""
FAKE_CLOCK = """window.frameMs = 16;
let now = 0;
const request = requestAnimationFrame;
window.requestAnimationFrame = (callback) => request(() => callback(now));
window.move = async (frames) => {
  for (let i = 0; i < frames; i++) {
    now += frameMs;
    dispatchEvent(new KeyboardEvent("keydown", { code: i % 2 ? "KeyA" : "KeyD" }));
    await new Promise(request);
  }
};"""


@pytest.fixture
def scene(cwd):
    scene = make_scene()
    scene.save("a.html")
    return scene


@pytest.mark.parametrize(
    "title",
    [
        "</title></script><script>document.title = 1</script><!--",
        "\"><img src=x onerror=alert(1)> ' &amp; $script ${title} \\ 盆栽 🌳",
    ],
)
def test_a_title_stays_text(browser, scene, cwd, title):
    write_page(cwd / "a.html", merge_splats(gaussian_models(scene)), page_view(scene), OVERWRITE, title=title)
    with open_page(browser, cwd / "a.html") as page:
        assert page.title() == page.get_attribute("canvas", "aria-label") == title
        assert not page.locator("img").count()
        assert psnr(screenshot(page), scene) > 30


def test_it_works_from_a_server_and_cannot_ask_it_for_more(browser, scene, cwd):
    paths = []

    class Handler(SimpleHTTPRequestHandler):
        def log_request(self, *_):
            paths.append(self.path)

    with (
        HTTPServer(("127.0.0.1", 0), partial(Handler, directory=cwd)) as server,
        browser.new_context(viewport={"width": 160, "height": 120}) as context,
    ):
        threading.Thread(target=server.serve_forever, daemon=True).start()
        page = context.new_page()
        page.goto(f"http://127.0.0.1:{server.server_port}/a.html")
        assert psnr(screenshot(page), scene) > 30
        assert page.evaluate("fetch('a.html').then(() => 'fetched', () => 'refused')") == "refused"
        server.shutdown()
    assert paths == ["/a.html"]


def test_it_draws_only_after_a_change(browser, scene, cwd):
    with open_page(browser, cwd / "a.html", setup=RECORDER) as page:
        page.mouse.move(50, 50)
        page.wait_for_timeout(500)
        assert page.evaluate("widths.length") == 1
        page.keyboard.press("ArrowLeft")
        wait_for_rest(page)
        count = page.evaluate("widths.length")
        page.wait_for_timeout(500)
        assert page.evaluate("widths.length") == count > 1


def test_slow_frames_lower_the_resolution_only_in_motion(browser, scene, cwd):
    with open_page(browser, cwd / "a.html", setup=RECORDER + FAKE_CLOCK) as page:
        assert page.evaluate("move(10).then(() => Math.min(...widths))") == 160
        assert page.evaluate("frameMs = 100, move(30).then(() => Math.min(...widths))") < 100
        assert psnr(screenshot(page), scene) > 30 and page.evaluate("widths.at(-1)") == 160
        assert page.evaluate("frameMs = 16, move(40).then(() => widths.at(-1))") == 160


def test_it_recovers_from_a_lost_context(browser, scene, cwd):
    with open_page(browser, cwd / "a.html") as page:
        page.keyboard.press("ArrowLeft")
        before = screenshot(page)
        extension = page.evaluate_handle("canvas.getContext('webgl2').getExtension('WEBGL_lose_context')")
        extension.evaluate("extension => extension.loseContext()")
        page.wait_for_selector("#status:has-text('reset its graphics')")
        extension.evaluate("extension => extension.restoreContext()")
        page.wait_for_selector("#status", state="hidden")
        assert (screenshot(page) == before).all()


@pytest.mark.parametrize(
    ("setup", "message"),
    [
        ("HTMLCanvasElement.prototype.getContext = () => null", "needs WebGL2"),
        (
            """const get = WebGL2RenderingContext.prototype.getParameter;
            WebGL2RenderingContext.prototype.getParameter = function (name) {
              return name === this.MAX_TEXTURE_SIZE ? 4 : get.call(this, name);
            }""",
            "at most 16 splats",
        ),
    ],
    ids=["no WebGL2", "small textures"],
)
def test_it_says_what_a_browser_lacks(browser, scene, cwd, setup, message):
    with open_page(browser, cwd / "a.html", setup=setup) as page:
        assert message in page.text_content("#status") and page.is_visible("#status")


@pytest.mark.parametrize("cut_short", [True, False])
def test_a_damaged_file_says_so(browser, scene, cwd, cut_short):
    text = (cwd / "a.html").read_text("utf-8")
    start = re.search(r'id="quats.webp">', text).end()
    damaged = text[: start + 20] if cut_short else text[:start] + "AAAA" + text[start:]
    (cwd / "a.html").write_text(damaged, "utf-8")
    with open_page(browser, cwd / "a.html") as page:
        assert "damaged" in page.text_content("#status")


@pytest.fixture(scope="module")
def depth_sort(browser):
    with browser.new_context() as context:
        function = context.new_page().evaluate_handle(
            f"""() => {{ {_bundle("depth_sort.js")}
            return (points) => {{
              const order = new Uint32Array(points.length / 3);
              const sorter = new DepthSort(new Float32Array(points));
              sorter.sort([1, 0, 0], order);
              sorter.sort([0, 0, -1], order);
              return [...order];
            }} }}"""
        )
        yield lambda points: function.evaluate("(sort, points) => sort(points)", points.ravel().tolist())


@given(
    arrays(
        np.float32,
        st.tuples(st.integers(1, 60), st.just(3)),
        elements=st.floats(width=32, allow_nan=False, allow_infinity=False).filter(bool),
    )
)
def test_the_sort_is_the_kernels_order_reversed(depth_sort, points):
    assert depth_sort(points) == np.argsort(-points[:, 2], stable=True)[::-1].tolist()
