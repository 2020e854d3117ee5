import json
import sys

import numpy as np
import pillow_heif
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import ExifTags, Image, ImageCms, PngImagePlugin

import renderkit
from renderkit.errors import InputError
from renderkit.io.captures.finder import FileFinder
from renderkit.io.images.buffer import ImageBuffer
from renderkit.io.images.reader import read_image
from renderkit.io.images.writer import write_image
from renderkit.io.tensors import read_tensors, write_tensors
from tests.icc_profiles import GRAY
from tests.sample_images import photo

PROFILE = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
QUICK = ("--count", 100, "--steps", 5)
TURNED_RIGHT = 6

pillow_heif.register_heif_opener()


def upright():
    return Image.fromarray(ImageBuffer(photo()).to_uint8())


def save_as_a_phone_would(path):
    """Lying on its side, with a tag that says so."""
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = TURNED_RIGHT
    lying = upright().transpose(Image.Transpose.ROTATE_90)
    lying.save(path, exif=exif.tobytes(), icc_profile=PROFILE, quality=95, subsampling=0)


def profile_in(path):
    with Image.open(path) as image:
        return image.info.get("icc_profile")


@pytest.mark.parametrize("name", ["photo.jpg", "photo.HEIC", "photo.png", "photo.webp"])
def test_a_photo_is_read_upright_with_its_profile(cwd, name):
    save_as_a_phone_would(name)
    picture = read_image(cwd / name)
    assert picture.size == upright().size
    assert np.abs(picture.pixels - photo()).mean() < 0.02
    assert picture.profile == PROFILE


def test_every_image_of_a_fit_has_the_photos_profile(cli):
    save_as_a_phone_would("photo.heic")
    assert cli("fit", "photo.heic", *QUICK).code == 0
    assert profile_in("runs/photo/render.png") == profile_in("runs/photo/compare.png") == PROFILE
    for suffix in (".png", ".jpg", ".webp", ".tif"):
        assert cli("render", "runs/photo", "--scale", 2, "-o", f"large{suffix}").code == 0
        assert profile_in(f"large{suffix}") == PROFILE
    assert cli("render", "runs/photo/model.safetensors", "--outputs", "color,alpha").code == 0
    assert profile_in("out.png") == PROFILE and profile_in("out.alpha.png") is None


def test_a_pillow_image_brings_its_profile(cwd):
    save_as_a_phone_would("photo.jpg")
    with Image.open("photo.jpg") as image:
        renderkit.fit(image, count=100, steps=5, output="run")
    assert profile_in("run/render.png") == PROFILE


@pytest.mark.parametrize(
    ("profile", "channels", "kept"),
    [
        (PROFILE, 4, True),
        (GRAY, 1, True),
        (PROFILE, 1, False),
        (GRAY, 3, False),
        (PROFILE[:200], 3, False),
        (PROFILE + bytes(2**20), 3, False),
        (b"sRGB", 3, False),
    ],
    ids=["alpha", "grey", "rgb on grey", "grey on rgb", "cut short", "huge", "a name"],
)
@pytest.mark.parametrize("suffix", [".png", ".tif"])
def test_only_a_profile_that_suits_is_written(cwd, suffix, profile, channels, kept):
    path = cwd / f"a{suffix}"
    write_image(path, ImageBuffer(np.ones((2, 2, channels), np.float32), profile=profile))
    assert read_image(path).profile == (profile if kept else None)


def test_a_text_that_is_named_as_a_profile_is_none(cwd):
    (texts := PngImagePlugin.PngInfo()).add_text("ICCProfile", "sRGB")
    upright().save("a.png", pnginfo=texts)
    assert read_image(cwd / "a.png").profile is None


@pytest.mark.parametrize("profile", ["a", "é", 7, [1]], ids=json.dumps)
def test_a_damaged_profile_in_a_model_is_named(cli, cwd, target, profile):
    cli("fit", target, *QUICK)
    path = cwd / "runs/photo/model.safetensors"
    arrays, header = read_tensors(path, "model")
    write_tensors(path, arrays, "model", {**header, "profile": profile})
    outcome = cli("render", "runs/photo")
    assert outcome.code == 2 and "its header is damaged" in outcome.err


@given(share=st.floats(0.02, 0.98))
def test_a_heic_that_is_cut_short_is_refused(cwd, share):
    if not (whole := cwd / "whole.heic").exists():
        save_as_a_phone_would(whole)
    (cwd / "cut.heic").write_bytes(whole.read_bytes()[: int(share * whole.stat().st_size)])
    with pytest.raises(InputError, match=r"cut\.heic"):
        read_image(cwd / "cut.heic")


def test_without_its_extra_a_heic_names_the_command(cli, monkeypatch):
    save_as_a_phone_would("photo.heic")
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    outcome = cli("fit", "photo.heic")
    assert outcome.code == 3 and "pip install 'renderkit[heic]'; or save it as a JPEG" in outcome.err


def test_a_folder_of_heic_photos_is_taken_for_footage_to_pose(cli, cwd):
    (cwd / "scan").mkdir()
    save_as_a_phone_would("scan/IMG_0001.HEIC")
    outcome = cli("fit", "scan")
    assert outcome.code == 2 and "has 1 photo(s), too few for camera poses" in outcome.err


def test_a_capture_takes_a_heic_unless_it_has_a_copy(cwd):
    for name in ("a.HEIC", "b.HEIC", "b.jpg"):
        (cwd / name).touch()
    assert [FileFinder().find_file(cwd, stem).name for stem in "ab"] == ["a.HEIC", "b.jpg"]
