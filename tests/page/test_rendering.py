"""The page's screenshots, against the kernels' renders."""

import numpy as np
import pytest

import renderkit
from renderkit.ops import Camera
from renderkit.scene.page_view import page_view
from tests.browser import browser as browser
from tests.page.pages import (
    CAMERA,
    SIZE,
    embedded_splats,
    follow_link,
    make_scene,
    open_page,
    psnr,
    screenshot,
)
from tests.splat_scenes import splat_arrays

pytestmark = pytest.mark.slow

# Against the original splats, which differ by their compression.
MIN_PSNR = 30
# Against the splats that the page holds. A screenshot's 8 bits alone allow 59 dB.
MIN_RENDERER_PSNR = 50
FLIP = np.array([1, -1, -1])  # between a scene's axes and a splat file's


def scaled(arrays, **factors):
    return arrays | {key: arrays[key] * factor for key, factor in factors.items()}


def joined(first, second):
    return {key: np.concatenate([first[key], second[key]]) for key in first}


def with_sky(arrays):
    sky = scaled(splat_arrays(20, seed=1), means=1e7, scales=1e7)
    sky["means"][:, 2] -= 2e7
    return joined(arrays, sky)


SPECKS = scaled(splat_arrays(600), scales=0.06)
# It covers the image, in front of the others, and lets through only what the cap on alpha leaves.
WALL = {
    "means": [[0.5, 0.5, 1.5]],
    "quats": [[1, 0, 0, 0]],
    "scales": [[20, 20, 20]],
    "opacities": [1],
    "colors": [[0, 0, 0]],
}
CASES = {
    **{f"degree {degree}": (splat_arrays(300, degree), {}) for degree in range(4)},
    "one splat": (scaled(splat_arrays(1), means=0, scales=3), {}),
    "several batches": (scaled(splat_arrays(9000), scales=0.15), {}),
    "specks": (SPECKS, {}),
    "antialiased": (SPECKS, {"antialiased": True}),
    "another blur": (SPECKS, {"antialiased": True, "blur": 0.1}),
    "no blur": (SPECKS, {"blur": 0}),
    "needles": (scaled(splat_arrays(60), scales=[300, 1e-3, 1e-3]), {}),
    "faint and bright": (scaled(splat_arrays(300), opacities=0.04, colors=4), {}),
    "behind an opaque one": (joined(scaled(splat_arrays(), colors=30), WALL), {}),
    "a distant sky": (with_sky(splat_arrays(300)), {"camera": CAMERA | {"near": 0.01}}),
    "from inside": (
        scaled(splat_arrays(300, 1), scales=0.4),
        {"camera": {"position": [0, 0.1, 0.3], "look_at": [0.1, 0, 0], "fov": 80}},
    ),
    "near and far": (splat_arrays(300), {"camera": CAMERA | {"near": 3.1, "far": 3.4}}),
}


@pytest.mark.parametrize("name", CASES)
def test_it_draws_what_the_kernels_do(browser, cwd, name):
    arrays, options = CASES[name]
    scene = make_scene(arrays, **options)
    scene.save("a.html")
    with open_page(browser, cwd / "a.html") as page:
        image = screenshot(page)
    assert psnr(image, make_scene(embedded_splats(cwd / "a.html"), up="-y", **options)) > MIN_RENDERER_PSNR
    if name != "needles":  # which the 8 bits of a SOG's quaternion move by more than their width
        assert psnr(image, scene) > MIN_PSNR


def assert_matches_from_three_cameras(browser, scene, path, size):
    scene.save(path)
    view = page_view(scene)
    offset = np.subtract(view.position, view.look_at)
    with open_page(browser, path, size=size) as page:
        for turned in (offset, 0.8 * offset[[2, 1, 0]], offset * [-1, -1, -1]):
            position = view.look_at + turned
            follow_link(page, f"position={','.join(map(str, position))}")
            pose = FLIP * [position, view.look_at, view.up]
            camera = Camera.look_at(*pose, width=size[0], height=size[1], fov=view.fov_y)
            assert psnr(screenshot(page), scene, camera=camera) > MIN_PSNR


def test_a_real_splat_from_three_cameras(browser, shared, cwd):
    scene = renderkit.load(shared / "data/splats/dog.ply")
    assert_matches_from_three_cameras(browser, scene, cwd / "dog.html", (400, 400))


def test_a_synthetic_splat_from_three_cameras(browser, cwd, device):
    scene = make_scene(splat_arrays(200, 3), device=device, up="z", transform={"rotate": [10, 20, 30]})
    assert_matches_from_three_cameras(browser, scene, cwd / "a.html", SIZE)


@pytest.mark.parametrize(
    "camera",
    [
        {},
        CAMERA | {"up": [1, 0.3, 0]},
        {"position": [0, 3, 0], "look_at": [0, 0, 0]},
        {"viewmat": [[0, 2, 0, 0.2], [2, 0, 0, 0], [0, 0, -2, 6], [0, 0, 0, 1]], "near": 5.5},
    ],
    ids=["framed", "tilted up", "from the pole", "rolled viewmat"],
)
def test_it_opens_at_the_scenes_camera(browser, cwd, camera):
    scene = make_scene(camera=camera)
    scene.save("a.html")
    with open_page(browser, cwd / "a.html") as page:
        assert psnr(screenshot(page), scene) > MIN_PSNR


@pytest.mark.parametrize("frame", ["scene", "capture"])
def test_it_opens_at_a_runs_camera(browser, root, cwd, frame):
    scene = renderkit.load(root / "tests/stored/version1/finished/capture_poses")
    scene.scene_to_capture = [[0, 0, 50, 900], [50, 0, 0, -30], [0, 50, 0, 7], [0, 0, 0, 1]]
    scene.save("a.html", frame=frame)
    with open_page(browser, cwd / "a.html") as page:
        assert psnr(screenshot(page), scene, size=SIZE) > MIN_PSNR


@pytest.mark.parametrize("unit", [1e-5, 1e5])
def test_the_units_do_not_matter(browser, cwd, unit):
    camera = CAMERA | {key: [unit * value for value in CAMERA[key]] for key in ("position", "look_at")}
    scene = make_scene(with_sky(splat_arrays(300)), camera=camera, transform={"scale": unit})
    scene.save("a.html")
    with open_page(browser, cwd / "a.html") as page:
        assert psnr(screenshot(page), scene) > MIN_PSNR


def test_any_window_shows_the_whole_image_in_device_pixels(browser, cwd):
    scene = make_scene(SPECKS)
    scene.save("a.html")
    with open_page(browser, cwd / "a.html", size=(120, 60), device_scale_factor=2) as page:
        assert psnr(screenshot(page)[:, 40:200], scene) > MIN_PSNR
        page.set_viewport_size({"width": 80, "height": 100})
        assert psnr(screenshot(page)[40:160], scene) > MIN_PSNR


def test_it_blends_in_8_bits_without_float_targets(browser, cwd):
    scene = make_scene()
    scene.save("a.html")
    setup = "WebGL2RenderingContext.prototype.getExtension = () => null"
    with open_page(browser, cwd / "a.html", setup=setup) as page:
        assert psnr(screenshot(page), scene) > MIN_PSNR
