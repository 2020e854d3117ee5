"""Fits that renderkit 0.1.0 stopped at step 70 of 100, of inputs that it read otherwise. Remake none."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import renderkit
from renderkit.errors import InputError
from renderkit.primitives.mvp import model as mvp
from renderkit.testing import assert_matches_golden
from tests.icc_profiles import PRESS

STORED = Path(__file__).parent / "version1/reread"

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.fixture(autouse=True)
def inputs(cwd, monkeypatch):
    shutil.copytree(STORED, cwd, dirs_exist_ok=True)
    monkeypatch.setattr(mvp, "_VOXEL_BUDGET", 2**8)  # as it was for boxes.yaml, to keep that small


def resume_fit(name, target=None, **options):
    if not Path("run").exists():
        Path("run").mkdir()
        shutil.copy(f"checkpoints/{name}.safetensors", "run/checkpoint.safetensors")
    return renderkit.fit(target or name, "run", resume=True, **options).summary


def logged_steps():
    return [json.loads(line)["step"] for line in Path("run/log.jsonl").read_text().splitlines()]


@pytest.mark.parametrize(
    "name", ["cmyk.jpg", "cmyk.tif", "lab.tif", "grey_profile.png", "aces.exr", "light.exr", "masked.yaml"]
)
def test_an_image_ends_as_near_its_true_colors_as_a_new_fit(device, name):
    summary = resume_fit(name, device=device)
    kind = summary["settings"]["objects"]["picture"]["type"]
    options = {} if name.endswith(".yaml") else {"type": kind, "count": 24}
    new = renderkit.fit(name, steps=100, device=device, **options).summary
    assert summary["steps"] == 100 and summary["fit_psnr"] > new["fit_psnr"] - 3
    assert logged_steps() == sorted(set(logged_steps()))


def test_a_schedule_that_begins_again_is_warned_of():
    with pytest.warns(UserWarning, match="takes all its steps again"):
        resume_fit("aces.exr")


def test_an_image_that_pillow_opened():
    with Image.open("cmyk.jpg") as image:
        assert resume_fit("cmyk.jpg", image)["steps"] == 100


# With what that release's unbroken fit scored.
SCENES = {
    "marked.yaml": 46.8,
    "axes.yaml": 47.1,
    "cloud.yaml": 63.7,
    "haze.yaml": 62.3,
    "boxes.yaml": 60.7,
    "profiles.yaml": 51.7,
}


@pytest.mark.slow
@pytest.mark.parametrize("name", SCENES)
def test_a_scene_goes_on_as_it_stood_however_often_it_stops(device, name):
    assert resume_fit(name, psnr=1, device=device)["steps"] == 80
    summary = resume_fit(name, psnr=200, device=device)
    assert summary["steps"] == 100 and summary["fit_psnr"] > SCENES[name] - 1
    assert_matches_golden(renderkit.load("run", device=device), "run/render.png")


def test_a_new_fit_of_the_same_scene_reads_its_file_in_full():
    for psnr in (1, 200):
        summary = renderkit.fit("marked.yaml", "run", steps=20, psnr=psnr, resume=True).summary
        settings = summary["settings"]["objects"]["a"]
        assert (settings["up"], settings["antialiased"]) == ("z", True)


def test_a_capture_with_a_profile_and_masks_that_were_not_found(device):
    """It has no points, so its scale came from its colours. One of the masks hides a whole photo."""
    with pytest.warns(UserWarning, match="ignored 1 mask"):
        assert resume_fit("capture", psnr=1, device=device)["stopped"] == "psnr"
    summary = resume_fit("capture", psnr=200, device=device)
    new = renderkit.fit("capture", steps=100, count=40, sh_degree=0, refine="exposure", device=device).summary
    assert (summary["steps"], summary["views"]) == (100, 4) and summary["psnr"] > new["psnr"] - 3


def retouch(path):
    with Image.open(path) as image:
        pixels = np.array(image)
        pixels[:4, :4] += 64
        profile = PRESS if image.mode == "CMYK" else image.info.get("icc_profile")
        Image.frombytes(image.mode, image.size, pixels.tobytes()).save(path, icc_profile=profile)


def move_a_splat(path):
    head, rows = path.read_bytes().split(b"end_header\n")
    path.write_bytes(head + b"end_header\n" + bytes(4) + rows[4:])


@pytest.mark.parametrize(
    ("name", "file", "edit"),
    [
        ("cmyk.tif", "cmyk.tif", retouch),
        ("grey_profile.png", "grey_profile.png", retouch),
        ("masked.yaml", "cmyk.jpg", retouch),
        ("marked.yaml", "marked.png", retouch),
        ("marked.yaml", "marked.ply", move_a_splat),
        ("capture", "capture/2.png", retouch),
        ("capture", "capture/masks/1.png.png", retouch),
    ],
)
def test_another_input_is_refused(name, file, edit):
    edit(Path(file))
    with pytest.raises(InputError, match="another target, mask or scene"):
        resume_fit(name)
