"""Reading colour profiles and tags, and converting through them."""

import struct
from pathlib import Path

import numpy as np
import OpenImageIO as oiio
import pillow_heif
import pytest
import tifffile
from hypothesis import given
from hypothesis import strategies as st
from PIL import ExifTags, Image, PngImagePlugin

from renderkit.io.images.buffer import ImageBuffer
from renderkit.io.images.profiles import pillow_to_srgb, same_color_space, to_srgb, uint8_to_srgb
from renderkit.io.images.reader import open_8_bit, read_image
from tests import icc_profiles as icc
from tests.icc_profiles import lcms_srgb, read_as_srgb
from tests.sample_images import photo

pytestmark = pytest.mark.filterwarnings("error", "ignore:.*gamut of sRGB")
pillow_heif.register_heif_opener()

PIXELS = ImageBuffer(photo(32, 24)).to_uint8()
LEVEL = 1 / 255
RGB_PROFILES = {
    "p3": icc.DISPLAY_P3,
    "adobe": icc.ADOBE_RGB,
    "prophoto": icc.PROPHOTO_RGB,
    "linear": icc.rgb_profile(icc.SRGB, b"curv" + bytes(8)),
    "sampled": icc.rgb_profile(icc.P3, icc.sampled(np.linspace(0, 1, 256) ** 2)),
    "parametric 0": icc.rgb_profile(icc.P3, icc.parametric(0, 2.6)),
    "parametric 1": icc.rgb_profile(icc.P3, icc.parametric(1, 2.2, 1.1, -0.1)),
    "parametric 4": icc.rgb_profile(icc.P3, icc.parametric(4, 2, 0.9, 0.1, 0.2, 0.1, 0, 0)),
    "tables": icc.SCANNER,
}


def srgb_encode(linear):
    return np.where(linear < 0.0031308, 12.92 * linear, 1.055 * linear ** (1 / 2.4) - 0.055)


def write_16_bit(path, values, profile=None):
    spec = oiio.ImageSpec(values.shape[1], values.shape[0], values.shape[2], oiio.UINT16)
    spec.attribute("oiio:UnassociatedAlpha", 1)
    if profile:
        spec.attribute("ICCProfile", f"uint8[{len(profile)}]", np.frombuffer(profile, np.uint8))
    output = oiio.ImageOutput.create(path)
    assert output.open(path, spec) and output.write_image(values) and output.close()


@pytest.mark.parametrize("name", RGB_PROFILES)
@given(seed=st.integers(0, 2**31), channels=st.sampled_from([3, 4]))
def test_conversions_agree_with_littlecms_and_keep_alpha(name, seed, channels):
    pixels = np.random.default_rng(seed).integers(1, 256, (4, 5, channels), np.uint8)
    profile, pillow_image = RGB_PROFILES[name], Image.fromarray(pixels)
    pillow_image.info["icc_profile"] = profile
    expected = np.dstack([lcms_srgb(pixels[..., :3], profile), pixels[..., 3:] / 255])
    converted = to_srgb(ImageBuffer(pixels / np.float32(255), profile=profile))
    assert converted.profile is None
    np.testing.assert_allclose(converted.pixels, expected, atol=1.5 * LEVEL)
    for fast in (uint8_to_srgb(pixels, profile), np.asarray(pillow_to_srgb(pillow_image, "a"))):
        np.testing.assert_allclose(fast / 255, expected, atol=2.5 * LEVEL)


@pytest.mark.parametrize("profile", [None, icc.OTHER_SRGB])
def test_srgb_is_left_alone(profile):
    image = ImageBuffer(photo(), profile=profile)
    assert to_srgb(image) is image and uint8_to_srgb(PIXELS, profile) is PIXELS


@pytest.mark.parametrize("channels", [1, 2, 3])
def test_a_gray_profile_converts_each_channel(channels):
    pixels = np.arange(256, dtype=np.uint8)[None, :, None].repeat(channels, 2)
    expected = srgb_encode((pixels / 255) ** 1.5)
    if channels == 2:
        expected[..., 1] = pixels[..., 1] / 255
    converted = to_srgb(ImageBuffer(pixels / np.float32(255), profile=icc.GRAY))
    np.testing.assert_allclose(converted.pixels, expected, atol=1e-4)
    np.testing.assert_allclose(uint8_to_srgb(pixels, icc.GRAY) / 255, expected, atol=0.51 * LEVEL)


@pytest.mark.parametrize("suffix", [".png", ".tif"])
def test_16_bits_keep_their_depth(cwd, suffix):
    ramp = np.arange(30_000, 31_000, dtype=np.uint16)[None, :, None].repeat(3, 2)
    write_16_bit(f"a{suffix}", ramp, icc.rgb_profile(icc.PROPHOTO, icc.gamma(1.75)))
    converted = to_srgb(read_image(cwd / f"a{suffix}")).pixels
    np.testing.assert_allclose(converted, srgb_encode((ramp / 65535) ** 1.75), atol=1e-4)
    assert (np.diff(converted, axis=1) > 0).all()


def test_lookup_tables_are_interpolated_between_levels():
    ramp = np.linspace(0.3, 0.6, 2000, dtype=np.float32)[None, :, None].repeat(3, 2)
    converted = to_srgb(ImageBuffer(ramp, profile=icc.SCANNER)).pixels
    assert np.abs(np.diff(converted, axis=1)).max() < 0.2 * LEVEL


def test_clipping_to_the_gamut_is_counted_and_floats_are_not_clipped():
    pixels = np.float32([[[0, 1, 0], [0.5, 0.5, 0.5], [1, 0, 0]]])
    with pytest.warns(UserWarning, match=r"^a: clipped 2 pixel"):
        assert to_srgb(ImageBuffer(pixels, profile=icc.DISPLAY_P3), "a").pixels.min() == 0
    green = to_srgb(ImageBuffer(pixels, is_float=True, profile=icc.DISPLAY_P3)).pixels[0, 0]
    assert green == pytest.approx([-0.512, 1.018, -0.311], abs=0.003)


@pytest.mark.parametrize("suffix", [".jpg", ".tif"])
def test_cmyk_is_converted_through_its_profile(cwd, suffix):
    cmyk = np.dstack([255 - PIXELS, PIXELS[::-1, :, :1] // 2])
    Image.frombytes("CMYK", (32, 24), cmyk.tobytes()).save(f"a{suffix}", icc_profile=icc.PRESS)
    image, expected = read_image(cwd / f"a{suffix}"), read_as_srgb(f"a{suffix}")
    assert image.profile is None
    np.testing.assert_allclose(image.pixels, expected, atol=2.5 * LEVEL)
    with Image.open(f"a{suffix}") as pillow_image:
        assert np.abs(np.asarray(pillow_image.convert("RGB")) / 255 - expected).mean() > 10 * LEVEL


def test_lab_is_converted(cwd):
    """The colour is sRGB's (200, 100, 50) under D50."""
    tifffile.imwrite("a.tif", np.full((4, 6, 3), (138, 38, 46), np.uint8), photometric="cielab")
    assert read_image(cwd / "a.tif").pixels[3, 5] * 255 == pytest.approx([200, 100, 50], abs=2)


def test_the_real_cmyk_photo(shared):
    path = shared / "data/cases/pictures/cmyk.jpg"
    assert np.abs(read_image(path).pixels - read_as_srgb(path)).mean() < LEVEL


@pytest.mark.parametrize("suffix", [".png", ".jpg", ".tif", ".webp"])
def test_a_profile_past_the_limit_is_applied(cwd, suffix):
    huge = icc.rgb_profile(icc.PROPHOTO, icc.gamma(1.8), padding=2**21)
    for name, profile in (("huge", huge), ("small", icc.PROPHOTO_RGB)):
        Image.fromarray(PIXELS).save(f"{name}{suffix}", icc_profile=profile)
    image, expected = read_image(cwd / f"huge{suffix}"), read_as_srgb(f"small{suffix}")
    assert image.profile is None
    np.testing.assert_allclose(image.pixels, expected, atol=1.5 * LEVEL)
    with open_8_bit(cwd / f"huge{suffix}") as pillow_image:
        assert (
            suffix == ".tif"
            or np.abs(np.asarray(pillow_to_srgb(pillow_image, "a")) / 255 - expected).max() < 0.01
        )


@pytest.mark.parametrize("suffix", [".png", ".jpg", ".tif", ".webp"])
@pytest.mark.parametrize(
    ("profile", "problem"),
    [
        (icc.ADOBE_RGB[:200], "is damaged"),
        (icc.ADOBE_RGB.replace(b"gXYZ", b"????"), "is damaged"),
        (b"Adobe RGB" * 20, "is damaged"),
        (icc.PRESS, "is for 'CMYK' values"),
    ],
    ids=["cut short", "a tag missing", "text", "for CMYK"],
)
def test_a_profile_that_cannot_be_used_is_named(cwd, suffix, profile, problem):
    Image.fromarray(PIXELS).save(f"a{suffix}", icc_profile=profile)
    Image.fromarray(PIXELS).save(f"plain{suffix}")
    with pytest.warns(UserWarning, match=f"a{suffix}: ignored its colour profile, which {problem}"):
        image = to_srgb(read_image(cwd / f"a{suffix}"))
    np.testing.assert_array_equal(image.pixels, read_image(cwd / f"plain{suffix}").pixels)


@given(data=st.data(), profile=st.sampled_from([*RGB_PROFILES.values(), icc.GRAY]))
def test_no_damage_to_a_profile_fails_a_conversion(data, profile):
    at = data.draw(st.integers(0, min(len(profile), 400) - 1))
    damaged = profile[:at] + bytes([data.draw(st.integers(0, 255))]) + profile[at + 1 :]
    converted = to_srgb(ImageBuffer(photo(4, 4), profile=damaged)).pixels
    assert converted.shape == (4, 4, 3) and converted.min() >= 0 and converted.max() <= 1
    assert uint8_to_srgb(PIXELS, damaged).shape == PIXELS.shape


def save_heic(primaries, transfer):
    nclx = {"color_primaries": primaries, "transfer_characteristics": transfer}
    Image.fromarray(PIXELS).save("a.heic", quality=-1, chroma=444, matrix_coefficients=0, **nclx)
    return Path("a.heic")


def save_cicp(primaries=12):
    (chunks := PngImagePlugin.PngInfo()).add(b"cICP", bytes([primaries, 13, 0, 1]))
    Image.fromarray(PIXELS).save("a.png", pnginfo=chunks)
    return Path("a.png")


def save_as_a_camera_would(space=0xFFFF, index=b"R03\0"):
    def directory(*entries):
        return (
            struct.pack("<H", len(entries))
            + b"".join(struct.pack("<HHI4s", *one) for one in entries)
            + bytes(4)
        )

    exif = b"Exif\0\0II*\0\x08\0\0\0" + directory((ExifTags.IFD.Exif, 4, 1, b"\x1a"))
    exif += directory((0xA001, 3, 1, struct.pack("<H", space)), (ExifTags.IFD.Interop, 4, 1, b"\x38"))
    Image.fromarray(PIXELS).save("a.jpg", exif=exif + directory((1, 2, 4, index)))
    return Path("a.jpg")


@pytest.mark.parametrize(
    ("save", "profile"),
    [
        (lambda: save_heic(12, 13), icc.DISPLAY_P3),
        (save_cicp, icc.DISPLAY_P3),
        (save_as_a_camera_would, icc.ADOBE_RGB),
    ],
    ids=["nclx", "cICP", "EXIF"],
)
def test_a_color_space_that_is_named_by_a_code_becomes_a_profile(cwd, save, profile):
    image = read_image(path := save())
    expected = lcms_srgb(image.to_uint8(), profile)
    np.testing.assert_allclose(lcms_srgb(image.to_uint8(), image.profile), expected, atol=1.5 * LEVEL)
    with open_8_bit(path) as pillow_image:
        np.testing.assert_allclose(
            np.asarray(pillow_to_srgb(pillow_image, "a")) / 255, expected, atol=2.5 * LEVEL
        )


def test_codes_for_srgb_give_no_profile(cwd):
    assert read_image(save_heic(1, 13)).profile is None
    assert read_image(save_as_a_camera_would(1, b"R98\0")).profile is None
    with pytest.warns(UserWarning, match="unknown colour space"):
        assert read_image(save_cicp(22)).profile is None


@pytest.mark.parametrize(("transfer", "gray", "white"), [(16, 0.38, 0.58), (18, 0.38, 0.75)])
def test_hdr_has_its_reference_white_at_1(cwd, transfer, gray, white):
    """The signal levels of an 18% grey card and of white are those of ITU-R BT.2408."""
    with pytest.warns(UserWarning, match="is HDR"):
        profile = read_image(save_heic(9, transfer)).profile
    srgb = to_srgb(ImageBuffer(np.float32([[[gray] * 3, [white] * 3]]), profile=profile)).pixels
    assert srgb[0, :, 1] == pytest.approx([float(srgb_encode(26 / 203)), 1], abs=0.01)


def test_an_exr_in_aces_is_converted_and_stays_linear(cwd):
    spec = oiio.ImageSpec(1, 1, 3, oiio.FLOAT)
    ap0 = (0.7347, 0.2653, 0.0, 1.0, 0.0001, -0.077, 0.32168, 0.33767)
    spec.attribute("chromaticities", "float[8]", ap0)
    output = oiio.ImageOutput.create("a.exr")
    assert output.open("a.exr", spec) and output.write_image(np.float32([[[2, 0, 0]]])) and output.close()
    assert read_image(cwd / "a.exr").pixels.ravel() == pytest.approx([5.043, -0.553, -0.031], abs=0.003)


def test_two_makers_profiles_of_one_space_agree():
    other_p3 = icc.rgb_profile(icc.P3, icc.parametric(4, *icc.SRGB_PARAMETERS, 0, 0), padding=8)
    assert same_color_space(icc.DISPLAY_P3, other_p3) and same_color_space(None, icc.OTHER_SRGB)
    assert not same_color_space(icc.DISPLAY_P3, icc.ADOBE_RGB) and not same_color_space(None, icc.GRAY)
