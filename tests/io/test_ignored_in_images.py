"""What the image reader leaves out is counted, ordinary files give no warning, and any name opens."""

import os
import shutil
from pathlib import Path

import numpy as np
import OpenImageIO as oiio
import pillow_heif
import pytest
import tifffile
from PIL import ExifTags, Image

from renderkit.errors import InputError
from renderkit.io.images.reader import read_image, read_image_size

pytestmark = pytest.mark.filterwarnings("error")
pillow_heif.register_heif_opener()

RED, GREEN, BLUE = (Image.new("RGB", (16, 16), color) for color in ("red", "lime", "blue"))


def write_exr(names, parts=1, **window):
    specs = [oiio.ImageSpec(4, 4, len(names), oiio.HALF) for _ in range(parts)]
    for index, spec in enumerate(specs):
        spec.channelnames, spec.alpha_channel = names, -1
        spec.attribute("name", f"part{index}")
        for key, value in window.items():
            setattr(spec, key, value)
    output = oiio.ImageOutput.create("a.exr")
    assert output.open("a.exr", tuple(specs))
    for index, spec in enumerate(specs):
        assert not index or output.open("a.exr", spec, "AppendSubimage")
        output.write_image(np.ones((4, 4, len(names)), np.float32))
    output.close()
    return Path("a.exr")


@pytest.mark.parametrize("suffix", [".gif", ".png", ".webp", ".tif", ".heic"])
def test_further_frames_are_counted(cwd, suffix):
    RED.save(f"a{suffix}", save_all=True, append_images=[GREEN, BLUE])
    with pytest.warns(UserWarning, match=f"a{suffix}: ignored 2 further frame"):
        color = read_image(cwd / f"a{suffix}").color
    assert color.mean((0, 1)) == pytest.approx([1, 0, 0], abs=0.02)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"names": ("R", "G", "B", "Z", "N.x")}, r"2 further channel\(s\) \(Z, N.x\)$"),
        ({"names": tuple("RGB"), "parts": 2}, "1 further frame"),
        ({"names": tuple("RGB"), "full_width": 3}, r"4 pixel\(s\) outside the display window"),
        ({"names": tuple("RGB"), "x": 9, "y": 9}, r"16 pixel\(s\) outside"),
    ],
)
def test_the_rest_of_an_exr_is_counted(cwd, options, message):
    with pytest.warns(UserWarning, match=f"^a.exr: ignored {message}"):
        read_image(write_exr(**options))


@pytest.mark.parametrize(("mode", "channels"), [("L;16", 1), ("RGB;16", 3), ("RGBA;16", 4)])
@pytest.mark.parametrize("orientation", [1, 6])
def test_a_heic_keeps_its_10_bits(cwd, mode, channels, orientation):
    values = np.tile(np.arange(1024, dtype=np.uint16)[:, None], (16, 1, channels))
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    file = pillow_heif.from_bytes(mode, (1024, 16), (values << 6).tobytes())
    file.save("a.heic", quality=-1, chroma=444, exif=exif.tobytes())
    upright = np.rot90(values, -1) if orientation == 6 else values
    assert np.allclose(read_image(cwd / "a.heic").pixels, upright / 1023, rtol=0, atol=1e-6)


def test_a_heic_gives_its_primary_image(cwd):
    RED.save("a.heic", save_all=True, append_images=[BLUE], primary_index=1)
    with pytest.warns(UserWarning, match="1 further frame"):
        color = read_image(cwd / "a.heic").color
    assert color.mean((0, 1)) == pytest.approx([0, 0, 1], abs=0.02)


def test_previews_are_not_counted_as_frames(cwd):
    RED.save("phone.jpg", "MPO", save_all=True, append_images=[RED.reduce(2)])
    RED.save("phone.heic", thumbnails=[8])
    with tifffile.TiffWriter("scan.tif") as tiff:
        tiff.write(np.asarray(RED))
        tiff.write(np.asarray(RED.reduce(2)), subfiletype=1)
    for name in ("phone.jpg", "phone.heic", "scan.tif"):
        assert read_image(cwd / name).size == (16, 16)


def test_the_second_view_of_a_stereo_jpeg_is_counted(cwd):
    RED.save("a.mpo", save_all=True, append_images=[BLUE])
    data = bytearray((cwd / "a.mpo").read_bytes())
    second_entry = data.index((0x030000).to_bytes(4, "little"), data.index(b"MPF\0") + 50) + 16
    data[second_entry : second_entry + 4] = (0x020002).to_bytes(4, "little")
    (cwd / "a.mpo").write_bytes(data)
    with pytest.warns(UserWarning, match="1 further frame"):
        read_image(cwd / "a.mpo")


def test_real_photos_give_no_warning(shared):
    for path in (shared / "data/images").iterdir():
        assert read_image(path).pixels.size


@pytest.mark.parametrize("name", [os.fsdecode(b"caf\xe9"), "what?a=1", "%04d <UDIM>"], ids=ascii)
@pytest.mark.parametrize("suffix", [".png", ".tif", ".exr"])
def test_a_high_bit_depth_image_opens_under_any_name(cwd, name, suffix):
    values = np.full((4, 4), 1000, np.uint16)
    plain, path = cwd / f"a{suffix}", cwd / f"{name}{suffix}"
    write_exr(("Y",)) if suffix == ".exr" else Image.fromarray(values).save(plain)
    shutil.copy(plain, path)
    assert read_image(path).pixels.mean() == pytest.approx(1 if suffix == ".exr" else 1000 / 65535)
    assert read_image_size(path) == (4, 4)
    path.write_bytes(plain.read_bytes()[:40])
    with pytest.raises(InputError, match="damaged"):
        read_image(path)


def test_a_name_that_is_not_utf_8_does_not_end_a_batch(cli):
    names = [os.fsdecode(b"caf\xe9.png"), "z.png"]
    for name in names:
        Image.fromarray(np.full((8, 8), 1000, np.uint16)).save(name)
    outcome = cli("fit", *names, "--steps", 3, "--json", "-q")
    assert (outcome.code, [run["size"] for run in outcome.json["runs"]]) == (0, [[8, 8]] * 2)
