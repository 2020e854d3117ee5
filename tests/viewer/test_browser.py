"""`renderkit view`, in a process of its own, seen through headless Chromium."""

import io
import json
import math
import os
import re
import shlex
import signal
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
import yaml
from PIL import Image

import renderkit
from renderkit.io.splats import read_splats
from tests.browser import browser as browser
from tests.reconstruct import fitted_run

pytest.importorskip("viser")

WIDTH, HEIGHT = 800, 400
TIMEOUT_SECONDS = 120
RED = (1, 0, 0)
# All but the canvas.
NO_PANELS = "body * { visibility: hidden !important } canvas { visibility: visible !important }"
# Keeps each status that the page shows.
RECORDER = """window.statuses = [];
new MutationObserver(() => statuses.push(document.getElementById('renderkit-status')?.textContent ?? ''))
  .observe(document.body, {subtree: true, childList: true})"""
BODY = """
image: {size: [800, 400], background: "#203040"}
objects:
  haze: {type: gaussians3d, random: {count: 40, seed: 2}}
  balls: {type: spheres, positions: [[1, 0, 0], [-0.6, 0.7, 0.3]], radii: 0.4, colors: [%s, skyblue]}
"""


@contextmanager
def command(*arguments):
    environment = {**os.environ, "OMP_NUM_THREADS": "1"}  # the browser renders in software, and needs a core
    with subprocess.Popen(
        [sys.executable, "-m", "renderkit", *map(str, arguments)],
        stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, env=environment,
    ) as process:  # fmt: skip
        try:
            yield process
        finally:
            process.kill()


@contextmanager
def open_viewer(browser, scene, *options):
    with (
        command("view", scene, "--port", 0, "--json", *options) as process,
        browser.new_context(viewport={"width": WIDTH, "height": HEIGHT}) as context,
    ):
        summary = json.loads("".join(iter(lambda: process.stdout.readline() or "}\n", "}\n")) + "}")
        assert summary["url"].startswith("http://127.0.0.1:"), process.stderr.read()
        context.grant_permissions(["clipboard-read"])
        context.set_default_timeout(1000 * TIMEOUT_SECONDS)
        page, fetched = context.new_page(), []
        page.on("request", lambda request: fetched.append(request.url))
        page.goto(summary["url"] + "/?fixedDpr=1")
        page.wait_for_selector("#renderkit-status")
        yield page
        assert all(url.startswith((summary["url"], "blob:", "data:")) for url in fetched)
        process.send_signal(signal.SIGINT)
        assert process.communicate(timeout=TIMEOUT_SECONDS) == ("", "") and process.returncode == 0


def eventually(condition):
    end = time.monotonic() + TIMEOUT_SECONDS
    while not condition():
        assert time.monotonic() < end
        time.sleep(0.1)


def screenshot(page):
    return np.asarray(Image.open(io.BytesIO(page.screenshot(style=NO_PANELS))).convert("RGB")) / 255


def shows(page, scene):
    """Whether the page shows the scene's render, to within what JPEG loses."""
    rendered = renderkit.load(scene).render().color.clamp(0, 1).detach().cpu().numpy()
    return np.abs(screenshot(page) - rendered).mean() < 0.005


def text(page, name):
    return "".join(page.locator(f"#renderkit-{name}").all_text_contents())


def drag(page, right=60, down=20, button="left"):
    page.mouse.move(200, 200)
    page.mouse.down(button=button)
    page.mouse.move(200 + right, 200 + down, steps=12)
    page.mouse.up(button=button)


def is_at(page, color, expected, tolerance=3):
    """Whether the pixels of this colour are centred there."""
    rows, columns = np.nonzero(np.abs(screenshot(page) - color).max(2) < 0.1)
    return len(rows) > 0 and math.dist((columns.mean(), rows.mean()), expected) < tolerance


@pytest.mark.slow
def test_orbiting_copying_the_camera_and_editing_the_scene(browser, scene_file):
    scene = scene_file(BODY % "gold")
    with open_viewer(browser, scene) as page:
        eventually(lambda: shows(page, scene))

        assert not page.get_by_text("Clean and export").count()  # as it has spheres
        page.evaluate(RECORDER)
        drag(page)

        def pasted(color):
            page.get_by_text("Copy camera as YAML").click()
            return scene_file(page.evaluate("navigator.clipboard.readText()") + "\n" + BODY % color, "b.yaml")

        eventually(lambda: not shows(page, scene) and shows(page, pasted("gold")))
        widths = [int(width) for width in re.findall(r"(\d+)x\d+ in", " ".join(page.evaluate("statuses")))]
        assert min(widths) <= WIDTH / 2 and max(widths) == WIDTH

        scene_file(BODY % "'<b>red</b>'")
        eventually(lambda: "<b>red</b>" in text(page, "error"))
        assert shows(page, pasted("gold"))

        scene_file(BODY % "blue")
        eventually(lambda: shows(page, pasted("blue")) and not text(page, "error"))
        assert not shows(page, scene)

        page.get_by_text("Back to the scene's camera").click()
        eventually(lambda: shows(page, scene))

        page.locator("input[value=color]").first.click()
        page.get_by_role("option", name="alpha").click()
        eventually(lambda: np.ptp(gray := screenshot(page), axis=2).max() < 0.02 and gray.max() > 0.98)


@pytest.mark.slow
def test_following_a_fit_to_its_end(browser, target):
    with command("fit", target, "-o", "run", "--count", 300, "--time", 3600, "--quiet") as fit:
        eventually(Path("run/.live").is_dir)
        with open_viewer(browser, "run") as page:
            steps = set()

            def has_advanced():
                steps.update(re.findall(r"Fitting: \d+%, step ([\d,]+)", text(page, "status")))
                return len(steps) >= 2

            eventually(has_advanced)
            fit.send_signal(signal.SIGINT)
            assert fit.wait(TIMEOUT_SECONDS) == 130
            count = json.loads(Path("run/summary.json").read_text())["count"]
            eventually(lambda: text(page, "status").startswith(f"{count} primitives"))

            # The image is a billboard in the middle, 90% of the viewport's height.
            result = Image.open("run/render.png")
            size = (round(0.9 * HEIGHT * result.width / result.height), round(0.9 * HEIGHT))
            left, top = (WIDTH - size[0]) // 2, (HEIGHT - size[1]) // 2
            rendered = renderkit.load("run").render(size=size).color.clamp(0, 1).detach().cpu().numpy()
            billboard = slice(top, top + size[1]), slice(left, left + size[0])
            eventually(lambda: np.abs(screenshot(page)[billboard] - rendered).mean() < 0.01)
            assert not text(page, "camera") and not text(page, "error")


@pytest.mark.slow
def test_from_straight_above_with_a_secret_and_then_other_intrinsics(browser, scene_file):
    text = """
    image: {size: [800, 400]}
    camera: {position: [0, 4, 0], look_at: [0, 0, 0], model: ortho, height: %d}
    objects: {dot: {type: spheres, positions: [1, 0, 0], radii: 0.2, colors: red, shading: flat}}
    """
    with open_viewer(browser, scene_file(text % 4), "--host", "0.0.0.0") as page:
        eventually(lambda: is_at(page, RED, (500, 200)))
        drag(page, 0, 50)  # up to the pole
        drag(page, HEIGHT / 4, 0)  # a quarter turn
        eventually(lambda: is_at(page, RED, (400, 100)))
        drag(page, 60, 20, "right")
        eventually(lambda: is_at(page, RED, (460, 120)))
        scene_file(text % 8)
        eventually(lambda: is_at(page, RED, (430, 160)))
        page.reload()  # under the address as the page has rewritten it
        eventually(lambda: is_at(page, RED, (450, 200)))


@pytest.mark.slow
def test_a_2d_scene_pans_and_zooms(browser, scene_file):
    text = """
    image: {size: [400, 400]}
    objects: {dot: {type: gaussians2d, means: [100, 100], scales: 8, colors: [9, 0, 0]}}
    """
    with open_viewer(browser, scene_file(text)) as page:
        eventually(lambda: is_at(page, RED, (310, 110)))
        drag(page, -100, 60)
        page.keyboard.press("ArrowLeft", delay=500)
        eventually(lambda: is_at(page, RED, (210, 170)))
        page.mouse.move(210, 170)
        page.mouse.wheel(0, -1000)
        eventually(lambda: int(re.search(r"(\d+)x", page.inner_text("#renderkit-status"))[1]) > HEIGHT)
        eventually(lambda: is_at(page, RED, (210, 170)))

        scene_file(BODY % "gold")  # a 3D scene orbits again
        eventually(lambda: shows(page, "scene.yaml"))
        before = yaml.safe_load(page.inner_text("#renderkit-camera"))["camera"]
        drag(page)
        eventually(lambda: not shows(page, "scene.yaml"))
        after = yaml.safe_load(page.inner_text("#renderkit-camera"))["camera"]
        assert after["look_at"] == pytest.approx(before["look_at"], abs=1e-3)


def wait_for_camera(page, position):
    def has_arrived():
        camera = yaml.safe_load(text(page, "camera") or "camera: {position: [9, 9, 9]}")["camera"]
        return math.dist(camera["position"], position) < 1e-3

    eventually(has_arrived)


def type_number(page, label, value):
    field = page.locator(f"xpath=//label[.='{label}']/following::input[not(@type='hidden')][1]")
    field.select_text()
    field.press_sequentially(str(value), delay=30)
    field.press("Enter")


@pytest.mark.slow
def test_cropping_a_run_exporting_it_and_jumping_to_its_photos(browser, cwd, cli):
    names = [f"<img src=x onerror=alert({index})>.jpg" for index in range(fitted_run.VIEWS)]
    haze = fitted_run.part([0, 0, 0.2], 0.1, 0.3, colors=RED)
    run = fitted_run.write_run(Path("it's <b>"), fitted_run.good_parts() | {"haze": haze}, names)
    size = {"image.size": [WIDTH, HEIGHT], "camera": fitted_run.HOME}

    def shows_file(path):
        rendered = renderkit.load(path, overrides=size).render().color.clamp(0, 1).detach().cpu().numpy()
        return np.abs(screenshot(page) - rendered).mean() < 0.015  # with any box's lines

    with open_viewer(browser, run) as page:
        eventually(lambda: shows_file(run))
        assert "right-drag to pan" in text(page, "help")
        total = len(fitted_run.arrays_of(fitted_run.good_parts())["means"]) + 1
        type_number(page, "Min. opacity", 0.5)
        eventually(lambda: text(page, "kept") == f"Keeps {total - 1:,} of {total:,} splats")
        page.get_by_label("Crop").check()
        eventually(lambda: "--crop" in text(page, "command"))

        def box():
            words = shlex.split(text(page, "command"))
            return np.array(words[words.index("--crop") + 1].split(","), float)

        # The gizmo of the face at the lowest x is drawn where the scene's camera sees that face's centre.
        before, focal = box(), HEIGHT / 2 / math.tan(math.radians(fitted_run.HOME["fov"] / 2))
        pixels_per_unit = focal / math.hypot(*fitted_run.HOME["position"])
        grip = round(WIDTH / 2 + before[0] * pixels_per_unit - 25), HEIGHT // 2
        eventually(lambda: (screenshot(page)[grip[::-1]] > 0.7).tolist() == [True, False, False])
        page.mouse.move(*grip)
        page.mouse.down()
        page.mouse.move(grip[0] + 110, grip[1], steps=8)
        page.mouse.up()
        # To 5%, as the pointer grips the arrow's near side and not its axis.
        eventually(lambda: (box()[0] - before[0]) * pixels_per_unit == pytest.approx(110, rel=0.05))
        np.testing.assert_array_equal(box()[1:], before[1:])
        type_number(page, "Lowest", "-0.05, -0.15 -0.25")
        eventually(lambda: box().tolist() == [-0.05, -0.15, -0.25, *before[3:]])

        page.locator("input[value='.html']").first.click()
        page.get_by_role("option", name=".ply", exact=True).click()
        eventually(lambda: "export.ply" in text(page, "command"))
        with page.expect_download() as download:
            page.get_by_role("button", name="Download").click()
        assert download.value.suggested_filename.endswith("-export.ply")
        assert list(cwd.iterdir()) == [cwd / run]
        assert cli(*shlex.split(text(page, "command"))[1:]).code == 0
        exported = Path(f"{run}-export.ply")
        assert download.value.path().read_bytes() == exported.read_bytes()
        assert text(page, "kept").startswith(f"Keeps {read_splats(exported).count:,} of")
        eventually(lambda: shows_file(exported) and not shows_file(run))

        type_number(page, "Photo", 4)
        wait_for_camera(page, fitted_run.POSITIONS[3])
        assert text(page, "photo") == names[3]
        page.get_by_text("Back to the scene's camera").click()
        wait_for_camera(page, fitted_run.HOME["position"])
        assert not text(page, "photo")
