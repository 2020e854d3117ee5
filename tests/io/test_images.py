"""Reading and writing image files."""

import struct
import warnings
import zlib
from contextlib import suppress
from pathlib import Path

import numpy as np
import OpenImageIO as oiio
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from renderkit.errors import InputError
from renderkit.io import threads
from renderkit.io.images.buffer import ImageBuffer
from renderkit.io.images.formats import FORMATS, sniff_format
from renderkit.io.images.reader import ImagePrefetcher, read_image
from renderkit.io.images.writer import write_image
from tests import sample_images


def real_files(shared):
    """The rows of the data's own table of facts: (path, size, means)."""
    section = (shared / "data/README.md").read_text(encoding="utf-8").split("## images/")[1].split("\n## ")[0]
    for line in section.splitlines():
        cells = [cell.strip() for cell in line.split("|")]
        if len(cells) == 6 and cells[3][0].isdigit():
            names = cells[1].replace("`_6.jpg`", "hopper_orientation_6.jpg").split(", ")
            yield from ((shared / "data/images" / name, cells[3], cells[4]) for name in names)


def test_real_files_load_with_their_known_facts(shared):
    seen = set()
    for path, size, facts in real_files(shared):
        pixels = read_image(path).pixels.astype(np.float64)
        height, width = pixels.shape[:2]
        assert f"{width}x{height}" == size, path.name
        for fact in facts.split(";"):
            expected = [float(word) for word in fact.split() if word[-1].isdigit()]
            region = pixels[: height // 2, : width // 2] if "quarter" in fact else pixels
            means = region.mean((0, 1))[-1:] if "alpha" in fact else region.mean((0, 1))
            tolerance = 0.003 if path.suffix in (".jpg", ".webp") else 0.0006 if "each" in fact else 0.00006
            assert means == pytest.approx(expected * 3 if "each" in fact else expected, abs=tolerance), (
                path.name
            )
        seen.add(path)
    assert seen == set((shared / "data/images").iterdir())


@pytest.mark.parametrize(
    ("suffix", "max_value"), [(".png", 255), (".PNG", 255), (".tif", 65_535), (".exr", None)]
)
@given(seed=st.integers(0, 2**31), shape=st.tuples(st.integers(1, 9), st.integers(1, 9), st.integers(1, 4)))
def test_what_is_written_is_read_back(cwd, suffix, max_value, seed, shape):
    pixels = np.random.default_rng(seed).uniform(0.01, 1 if max_value else 50, shape).astype(np.float32)
    write_image(cwd / f"a{suffix}", ImageBuffer(pixels))
    image = read_image(cwd / f"a{suffix}")
    assert image.is_float == (max_value is None)
    np.testing.assert_allclose(
        image.pixels, np.round(pixels * max_value) / max_value if max_value else pixels, rtol=1e-6
    )


def test_webp_is_lossless_and_jpeg_close(cwd):
    for name, tolerance in (("a.webp", 1e-7), ("a.jpg", 0.02)):
        write_image(cwd / name, ImageBuffer(sample_images.photo()))
        assert np.abs(read_image(cwd / name).pixels - sample_images.photo()).mean() < tolerance


@pytest.mark.parametrize("suffix", [".jpg", ".png", ".tif", ".webp"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_the_exif_orientation_is_applied(cwd, suffix, orientation):
    stored = (sample_images.photo(24, 16) * 255).round().astype(np.uint8)
    exif = Image.Exif()
    exif[0x0112] = orientation
    options = {} if suffix == ".tif" else {"quality": 100, "subsampling": 0}
    Image.fromarray(stored).save(cwd / f"a{suffix}", exif=exif, **options)
    transposed = stored.transpose(1, 0, 2) if orientation > 4 else stored
    flips = {2: (1,), 3: (0, 1), 4: (0,), 6: (1,), 7: (0, 1), 8: (0,)}.get(orientation, ())
    assert np.abs(read_image(cwd / f"a{suffix}").pixels - np.flip(transposed, flips) / 255).mean() < 0.02


@pytest.mark.parametrize(
    ("mode", "suffix"),
    [
        ("CMYK", ".jpg"),
        ("CMYK", ".tif"),
        ("P", ".png"),
        ("P", ".gif"),
        ("P", ".tif"),
        ("RGB", ".bmp"),
        ("RGBA", ".tif"),
    ],
)
def test_other_color_modes(cwd, mode, suffix):
    image = Image.new("RGBA", (16, 8), (204, 102, 51, 128))
    image.convert("RGB" if mode != "RGBA" else mode).convert(mode).save(cwd / f"a{suffix}")
    expected = [0.8, 0.4, 0.2, 0.5][: 4 if mode == "RGBA" else 3]
    assert read_image(cwd / f"a{suffix}").pixels.mean((0, 1)) == pytest.approx(expected, abs=0.01)


def test_an_exr_gives_its_display_window_and_color_channels(cwd):
    spec = oiio.ImageSpec(2, 2, 5, oiio.FLOAT)
    spec.channelnames = ("R", "G", "B", "A", "Z")
    spec.alpha_channel, spec.x, spec.y, spec.full_width, spec.full_height = 3, 1, 1, 4, 3
    output = oiio.ImageOutput.create("a.exr")
    output.open("a.exr", spec)
    output.write_image(np.tile(np.float32([1, 2, 3, 0.5, 99]), (2, 2, 1)))
    output.close()
    expected = np.zeros((3, 4, 4))
    expected[1:, 1:3] = 2, 4, 6, 0.5
    with pytest.warns(UserWarning, match="ignored 1 further channel"):
        np.testing.assert_array_equal(read_image(Path("a.exr")).pixels, expected)


@pytest.mark.parametrize(("real", "named"), [(".png", ".jpg"), (".jpg", ".png"), (".tif", "")])
def test_the_content_decides_the_format(cwd, real, named):
    write_image(cwd / f"a{real}", ImageBuffer(sample_images.photo()))
    assert read_image((cwd / f"a{real}").rename(cwd / f"b{named}")).size == (96, 64)


@pytest.mark.parametrize("suffix", [".png", ".jpg", ".webp", ".tif", ".exr"])
@pytest.mark.parametrize("fraction", [0, 0.002, 0.02, 0.5, 0.95])
def test_a_truncated_file_is_refused(cwd, suffix, fraction):
    path = cwd / f"a{suffix}"
    write_image(path, ImageBuffer(sample_images.noise(64, 64)))
    path.write_bytes(path.read_bytes()[: int(path.stat().st_size * fraction)])
    with pytest.raises(InputError, match=r"truncated or damaged|not a whole"):
        read_image(path)


def test_a_gif_that_is_cut_short_anywhere_is_read_or_refused(cwd):
    frames = [Image.new("RGB", (4, 4), color) for color in ("red", "blue")]
    frames[0].save("a.gif", save_all=True, append_images=frames[1:], duration=50)
    whole = (cwd / "a.gif").read_bytes()
    for length in range(len(whole)):
        (cwd / "a.gif").write_bytes(whole[:length])
        with suppress(InputError), warnings.catch_warnings(action="ignore"):
            assert read_image(cwd / "a.gif").size == (4, 4)


def test_a_png_with_a_wrong_checksum_is_refused(cwd):
    write_image(cwd / "a.png", ImageBuffer(sample_images.noise()))
    data = bytearray((cwd / "a.png").read_bytes())
    data[data.rindex(b"IEND") - 5] ^= 1
    (cwd / "a.png").write_bytes(data)
    with pytest.raises(InputError, match="damaged"):
        read_image(cwd / "a.png")


@pytest.mark.parametrize("name", ["imageio:a.jpg", "http://a.jpg", "a.zip/a.jpg", "~/a.jpg", "<bytes>.jpg"])
def test_a_name_that_imageio_takes_for_a_uri_is_a_plain_file(cwd, name):
    write_image(Path(name), ImageBuffer(sample_images.photo()))
    assert (cwd / name).is_file()
    assert read_image(Path(name)).size == (96, 64)


@pytest.mark.parametrize("format", [format for format in FORMATS if format.write], ids=lambda f: f.name)
def test_a_written_file_is_sniffed_as_its_format(cwd, format):
    write_image(path := cwd / f"a{format.suffixes[0]}", ImageBuffer(sample_images.noise()))
    assert sniff_format(path) is format


@pytest.mark.parametrize("size", [(17_000, 16_000), (70_000, 1)])
def test_an_oversized_file_is_refused_from_its_header(cwd, size):
    write_image(cwd / "a.png", ImageBuffer(sample_images.noise()))
    data = bytearray((cwd / "a.png").read_bytes())
    data[16:24] = struct.pack(">II", *size)
    data[29:33] = struct.pack(">I", zlib.crc32(data[12:29]))
    (cwd / "a.png").write_bytes(data)
    Image.new("L", (8, 8)).save(cwd / "a.bmp")
    data = bytearray((cwd / "a.bmp").read_bytes())
    data[18:26] = struct.pack("<II", *size)
    (cwd / "a.bmp").write_bytes(data)
    for name in ("a.png", "a.bmp"):
        with pytest.raises(InputError, match=f"{size[0]}x{size[1]} is out of range"):
            read_image(cwd / name)


def test_a_failed_write_leaves_the_old_file(cwd, monkeypatch):
    def full_disk(self, file, **_):
        file.write(b"half")
        raise OSError(28, "No space left on device")

    (cwd / "a.png").write_bytes(b"old")
    monkeypatch.setattr(Image.Image, "save", full_disk)
    with pytest.raises(OSError, match=r"No space.*a\.png"):
        write_image(cwd / "a.png", ImageBuffer(sample_images.noise()))
    assert [(path.name, path.read_bytes()) for path in cwd.iterdir()] == [("a.png", b"old")]


@pytest.mark.parametrize("channels", [1, 2, 3, 4])
@pytest.mark.parametrize("chunk_values", [1, 500])
def test_rounding_in_chunks_gives_the_same_file_on_any_thread_count(cwd, monkeypatch, channels, chunk_values):
    pixels = np.random.default_rng(0).uniform(-0.2, 1.2, (23, 31, channels)).astype(np.float32)
    pixels[3, :3, 0] = np.nan, np.inf, -np.inf
    expected = np.rint(np.nan_to_num(pixels).clip(0, 1) * 255)
    if channels in (2, 4):
        expected[..., :-1] *= expected[..., -1:] > 0
    monkeypatch.setattr(threads, "_CHUNK_VALUES", chunk_values)
    write_image(cwd / "a.png", ImageBuffer(pixels))
    with Image.open("a.png") as image:
        np.testing.assert_array_equal(np.atleast_3d(image), expected)
    np.testing.assert_array_equal(read_image(cwd / "a.png").to_uint8(), expected)

    monkeypatch.setattr(threads, "thread_count", lambda: 7)
    write_image(cwd / "b.png", ImageBuffer(pixels))
    assert (cwd / "b.png").read_bytes() == (cwd / "a.png").read_bytes()


def test_prefetching_gives_each_path_its_own_image_or_error(cwd):
    paths = [cwd / f"{width}.png" for width in range(1, 7)]
    for width, path in enumerate(paths, 1):
        write_image(path, ImageBuffer(sample_images.noise(width, width)))
    paths[1].write_text("no image")
    prefetcher = ImagePrefetcher([paths[0], *paths[:5]])
    with prefetcher:
        assert [prefetcher.read(paths[index]).size[0] for index in (0, 5, 0)] == [1, 6, 1]
        with pytest.raises(InputError, match=r"2\.png"):
            prefetcher.read(paths[1])
        assert [prefetcher.read(paths[index]).size[0] for index in (3, 4, 2)] == [4, 5, 3]
