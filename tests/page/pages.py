"""Opening exported pages in a browser with no network, and the renders that they should match."""

import base64
import io
import json
import re
from contextlib import contextmanager
from urllib.parse import parse_qsl, urlsplit

import numpy as np
from PIL import Image
from skimage.metrics import peak_signal_noise_ratio

import renderkit
from tests.splat_files import decode_sog
from tests.splat_scenes import splat_arrays

SIZE = (160, 120)
TIMEOUT_MS = 60_000
CAMERA = {"position": [1, 1, 3], "look_at": [0.1, 0, 0], "fov": 35}


def make_scene(arrays=None, *, camera=CAMERA, background="#204060", device="cpu", **block):
    objects = {"a": {"type": "gaussians3d", **(arrays or splat_arrays()), **block}}
    image = {"size": list(SIZE), "background": background}
    return renderkit.load({"image": image, "camera": camera, "objects": objects}, device=device)


def embedded_blocks(path):
    return dict(
        re.findall(r'<script type="text/plain" id="(.*?)">(.*?)</script>', path.read_text("utf-8"), re.S)
    )


def embedded_splats(path):
    """The arrays that a page holds after quantisation, in the coordinates of its view."""
    blocks = embedded_blocks(path)
    settings = json.loads(blocks["settings"])
    files = {name: base64.b64decode(text) for name, text in blocks.items() if name.endswith(".webp")}
    arrays = decode_sog(files | {"meta.json": json.dumps(settings["sog"]).encode()}).arrays()
    arrays["means"] = arrays["means"] / settings["scale"] + settings["home"]["lookAt"]
    arrays["scales"] = arrays["scales"] / settings["scale"]
    return {key: array for key, array in arrays.items() if array.size}


@contextmanager
def open_page(browser, path, *, size=SIZE, fragment="", setup="", **options):
    """The loaded page. Afterwards, asserts that it made no request and logged no error."""
    viewport = dict(zip(("width", "height"), size, strict=True))
    with browser.new_context(viewport=viewport, offline=True, **options) as context:
        context.set_default_timeout(TIMEOUT_MS)
        requests, messages, page = [], [], context.new_page()
        context.on("request", lambda request: requests.append(request.url))
        page.on("pageerror", lambda error: messages.append(str(error)))
        page.on("console", lambda message: messages.append(message.text))
        page.add_init_script(setup)
        page.goto(path.as_uri() + fragment)
        page.wait_for_selector("#status:not(:text('Loading'))", state="attached")
        yield page
        assert [url for url in requests if not url.startswith(("blob:", "data:"))] == [path.as_uri()]
        assert not [text for text in messages if not re.search("Performance|CONTEXT_LOST_WEBGL", text)]


def wait_for_rest(page):
    # A frame first: wheel, touch and resize events are delivered with one.
    page.evaluate("new Promise(done => requestAnimationFrame(() => requestAnimationFrame(done)))")
    page.wait_for_selector("canvas[aria-busy=false]")


def screenshot(page):
    """The final frame, without the line on the controls."""
    wait_for_rest(page)
    page.evaluate("document.querySelector('footer').style.opacity = 0")
    return np.asarray(Image.open(io.BytesIO(page.screenshot())).convert("RGB")) / 255


def follow_link(page, fragment):
    page.evaluate(
        "hash => new Promise(done => { addEventListener('hashchange', done); location.hash = hash })",
        fragment,
    )


def linked_camera(page):
    """The keys of the camera in the page's address."""
    wait_for_rest(page)
    pairs = parse_qsl(urlsplit(page.evaluate("location.href")).fragment)
    return {key: np.array(text.split(","), float) for key, text in pairs}


def psnr(image, scene, **options):
    """Of a screenshot against the kernels' render, in dB."""
    rendered = scene.render(**options).color.detach().clamp(0, 1).cpu().double().numpy()
    assert rendered.std((0, 1)).max() > 0.01, "the render shows nothing"
    return peak_signal_noise_ratio(np.broadcast_to(rendered, image.shape), image, data_range=1)
