"""The .g2d container, its lattice and its entropy coder, against the reference decoder."""

import math
import os
import struct
import subprocess
import sys
import zlib
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given, note, settings
from hypothesis import strategies as st

import renderkit
from renderkit.errors import InputError
from renderkit.io.g2d import G2dHeader, parse_g2d
from renderkit.ops.native import kernels, launch_context
from renderkit.primitives.base import RenderSettings
from renderkit.primitives.gaussians2d import codec
from renderkit.primitives.gaussians2d.schema import Gaussians2DSpec
from tests import damage
from tests.icc_profiles import ADOBE_RGB
from tests.reference import g2d as reference
from tests.stored.test_g2d_files import DIGESTS, FOLDER

seeds = st.integers(0, 2**32 - 1)
STORED = {name: (FOLDER / f"{name}.g2d").read_bytes() for name in DIGESTS}


def make_header(channels=3, size=(60, 40), step=0.05, cell=4, **more):
    basis, offset = 127 * np.eye(channels, dtype=np.int8), np.full(channels, 0.5, np.float16)
    return G2dHeader(size, basis, offset, 1.0, float(np.float32(step)), cell, **more)


def random_packed(rng, header, count, sigmas=(0.5, 12), amplitudes=(2, 200)):
    """A fit's rows, for Gaussians whose sigmas and norms are log-uniform in these ranges."""
    major, minor = -np.sort(-np.exp(rng.uniform(*np.log(sigmas), (2, count))), 0)
    angle, color = rng.uniform(0, math.pi, count), rng.normal(size=(count, header.channels))
    norm = np.exp(rng.uniform(*np.log(amplitudes), count)) * header.step / np.sqrt(math.pi * major * minor)
    color *= (norm / np.linalg.norm(color, axis=1))[:, None]
    a = np.hypot(np.cos(angle) / major, np.sin(angle) / minor)
    shape = a, (major**-2 - minor**-2) * np.cos(angle) * np.sin(angle) / a, 1 / (major * minor * a)
    return np.column_stack([rng.uniform(0, header.size, (count, 2)) - 0.5, *shape, color]).astype(np.float32)


def sealed(body):
    return body + struct.pack("<I", zlib.crc32(body))


def load_bytes(folder, data):
    (folder / "a.g2d").write_bytes(data)
    return renderkit.load(folder / "a.g2d", device="cpu")


@given(seed=seeds, channels=st.integers(1, 4), cell=st.sampled_from([1, 3, 8, 255]), count=st.integers(0, 90))
def test_both_decoders_give_back_the_integers_that_were_encoded(seed, channels, cell, count):
    header, rng = make_header(channels, cell=cell), np.random.default_rng(seed)
    extreme = {"sigmas": (0.1, 5000), "amplitudes": (0.3, 3e6)} if seed % 2 else {}
    packed = random_packed(rng, header, count, **extreme)
    data = codec.encode(header, packed).to_bytes()
    codes = codec.decode_codes(parse_g2d(data, "a"), "a").tolist()
    assert sorted(codes) == sorted(row for row in codec.quantize(header, packed).tolist() if any(row[:4]))
    assert reference.read_codes(data) == codes


@pytest.mark.slow
def test_a_long_slice_decodes_after_its_models_have_stopped_slowing():
    header = make_header(size=(300, 200))
    data = codec.encode(header, random_packed(np.random.default_rng(0), header, 5000)).to_bytes()
    assert reference.read_codes(data) == codec.decode_codes(parse_g2d(data, "a"), "a").tolist()


@pytest.mark.parametrize("name", STORED)
def test_a_render_is_the_references(tmp_path, device, name):
    (model,) = load_bytes(tmp_path, STORED[name]).to(device).objects.children()
    rendered = model.render_image(RenderSettings(*model.canvas)).detach().cpu()
    error = np.abs(rendered.numpy() - reference.decode(STORED[name]))
    assert np.quantile(error, 0.999) < 1e-5 and error.max() < 0.005  # a pixel may fall on a cut-off


@pytest.mark.slow
def test_the_portable_kernels_decode_the_same_integers(root):
    command = [sys.executable, "-m", "pytest", "-q", "tests/stored/test_g2d_files.py", "-k", "integers"]
    environment = os.environ | {"RENDERKIT_PORTABLE": "1"}
    assert (
        "3 passed"
        in subprocess.run(command, cwd=root, env=environment, capture_output=True, text=True).stdout
    )


@pytest.mark.parametrize("amplitudes", [(4, 8), (8, 60)])
@pytest.mark.parametrize("sigmas", [(1, 2), (1, 12)])
def test_rounding_costs_about_a_twelfth_of_a_squared_step_for_each_value(amplitudes, sigmas):
    header = make_header(size=(96, 96), cell=32)
    packed = random_packed(np.random.default_rng(0), header, 200, sigmas, amplitudes)
    packed[:, :2] = 40 + packed[:, :2] / 6
    x, y, errors = np.arange(96), np.arange(96)[:, None], []
    for row in packed:
        data = codec.encode(header, row[None]).to_bytes()
        u, v = row[2] * (x - row[0]) + row[3] * (y - row[1]), row[4] * (y - row[1])
        exact = 0.5 + np.exp(-(u * u + v * v) / 2)[..., None] * row[5:]
        errors.append(np.square(reference.decode(data) - exact).sum() / header.step**2)
    assert 0.8 < np.mean(errors) / (8 / 12) < 1.4


@given(seed=seeds)
def test_a_decoded_gaussian_quantises_to_itself(seed):
    header = make_header(size=(4000, 3000), cell=16)
    codes = codec.quantize(header, random_packed(np.random.default_rng(seed), header, 50))
    x, y, major, minor, angle = np.array([reference.gaussian(code, 16) for code in codes.tolist()]).T
    a = np.hypot(np.cos(angle) / major, np.sin(angle) / minor)
    shape = a, (major**-2 - minor**-2) * np.cos(angle) * np.sin(angle) / a, 1 / (major * minor * a)
    colors = codes[:, :3] * header.step / np.sqrt(math.pi * major * minor)[:, None]
    again = np.column_stack([x - 0.5, y - 0.5, *shape, colors]).astype(np.float32)
    np.testing.assert_array_equal(codec.quantize(header, again), codes)


def test_values_that_are_not_finite_still_give_a_valid_file():
    header = make_header()
    packed = random_packed(np.random.default_rng(0), header, 32)
    for row, value in enumerate(np.repeat([math.nan, math.inf, -math.inf, 0], 8)):
        packed[row, row % 8] = value
    arrays = codec.decode(parse_g2d(codec.encode(header, packed).to_bytes(), "a"), "a")
    assert all(np.isfinite(array).all() for array in arrays.values())


def test_a_few_gaussians_on_a_vast_image_get_larger_cells():
    header = make_header(size=(16_000, 16_000), cell=1)
    file = parse_g2d(codec.encode(header, random_packed(np.random.default_rng(0), header, 5)).to_bytes(), "a")
    assert len(codec.decode_codes(file, "a")) == 5 and file.header.cell == 64


def test_every_cut_and_every_flipped_bit_is_refused():
    whole = STORED["grey"]
    flips = (
        whole[: k // 8] + bytes([whole[k // 8] ^ 1 << k % 8]) + whole[k // 8 + 1 :]
        for k in range(8 * len(whole))
    )
    for data in (*(whole[:length] for length in range(len(whole))), whole + b"\0", *flips):
        with pytest.raises(InputError, match=r"^a\.g2d: (is not a \.g2d|is cut short|has format version)"):
            parse_g2d(data, "a.g2d")


def with_field(offset, form, *values):
    body = bytearray(STORED["grey"][:-4])
    struct.pack_into(form, body, offset, *values)
    return sealed(bytes(body))


def with_profile(compressed):
    body = with_field(22, "<I", len(compressed))[:-4]
    return sealed(body[:37] + compressed + body[37:])


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"\x89PNG\r\n", "is not a .g2d file"),
        (with_field(4, "B", 2), "has format version 2, and this renderkit reads 1; upgrade renderkit"),
        (with_field(5, "B", 5), "channels or its flags are unknown"),
        (with_field(6, "B", 2), "channels or its flags are unknown"),
        (with_field(7, "B", 0), "have no size"),
        (with_field(8, "<H", 0), "0x56 is out of range"),
        (with_field(8, "<2H", 65535, 65535), "65535x65535 is out of range"),
        (with_field(7, "<B3H", 1, 16000, 16000, 16000), "claims more cells"),
        (with_field(7, "<B3H", 1, 16000, 16000, 1), "shorter than its header says"),
        (with_field(14, "<f", math.nan), "out of range"),
        (with_field(18, "<f", 3e38), "out of range"),
        (with_field(27, "<e", math.inf), "out of range"),
        (with_field(22, "<I", 2**32 - 1), "shorter than its header says"),
        (with_field(29, "<I", 2**32 - 1), "the limit is 100,000,000"),
        (with_field(29, "<I", 99_000_000), "claims more Gaussians"),
        (with_field(29, "<I", 2000), "does not hold the Gaussians"),
        (with_field(29, "<I", 100), "does not hold the Gaussians"),
        (with_field(33, "<I", 300), "longer than its header says"),
        (with_profile(b"not zlib"), "does not decompress"),
        (with_profile(zlib.compress(bytes(10**7))), "over 1,000,000 bytes"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_false_header_is_refused_by_name(cli, cwd, data, message):
    (cwd / "a.g2d").write_bytes(data)
    outcome = cli("render", "a.g2d", "-o", "a.png")
    assert outcome.code == 2 and "a.g2d" in outcome.err and message in " ".join(outcome.err.split())
    assert not (cwd / "a.png").exists()


@pytest.mark.parametrize("name", STORED)
@settings(max_examples=5 * settings().max_examples)
@given(random=st.randoms(use_true_random=True))
def test_damage_under_a_valid_checksum_is_decoded_or_refused(tmp_path, name, random):
    note(data := sealed(damage.corrupt(STORED[name][:-4], random)))
    (path := tmp_path / "a.g2d").write_bytes(data)
    try:
        _, arrays = Gaussians2DSpec(type="gaussians2d").read_file(path)
    except InputError as error:
        assert str(error).startswith(str(path))
    else:
        assert all(np.isfinite(array).all() for array in arrays.values()) and arrays["scales"].min() > 0.42


@given(seed=seeds, channels=st.integers(1, 4), cell=st.integers(1, 255))
def test_any_bytes_decode_to_codes_within_their_ranges(seed, channels, cell):
    """Few random slices end where their count does, so this looks at what was read before the refusal."""
    header, codes = make_header(channels, (2000, 2000), cell=cell), np.zeros((60, 11), np.int32)
    slices, ctx = [np.random.default_rng(seed).bytes(3000)], launch_context(torch.device("cpu"))
    kernels.codec.decode(ctx, codec.quantizer(header), channels, codes, 2000, [len(codes)], slices)
    assert codes.any() and not codes[:, channels:4].any() and np.abs(codes[:, :4]).max() < 2**20
    for *amplitude, minor, ratio, angle, column, row, x, y in codes.tolist():
        lattice = reference.Lattice(amplitude)
        assert minor >= 0 and ratio >= 0 and (minor + ratio) * lattice.size <= 12 * 4096
        ends = lattice.angles(ratio), *header.grid, *lattice.positions(cell, minor, ratio, angle)
        assert all(0 <= value < end for value, end in zip((angle, column, row, x, y), ends, strict=True))


def test_slices_hold_the_same_gaussians_as_one_would(monkeypatch):
    header = make_header(size=(60, 100))
    packed = random_packed(np.random.default_rng(0), header, 250)
    packed = packed[(packed[:, 1] < 30) | (packed[:, 1] > 70)]
    whole = codec.decode_codes(codec.encode(header, packed), "a").tolist()
    monkeypatch.setattr(codec, "_SLICE_GAUSSIANS", 30)
    file = parse_g2d(data := codec.encode(header, packed).to_bytes(), "a")
    assert len(file.counts) > 3 and 0 in file.counts
    assert codec.decode_codes(file, "a").tolist() == reference.read_codes(data) == whole


def test_the_header_comes_back_whole():
    header = make_header(4, profile=ADOBE_RGB, emissive=True)
    read = parse_g2d(codec.encode(header, np.empty((0, 9), np.float32)).to_bytes(), "a").header
    assert replace(read, basis=None, offset=None) == replace(header, basis=None, offset=None)
    assert (read.basis == header.basis).all() and (read.offset == header.offset).all()


def test_a_file_is_an_object_of_a_scene_at_any_size(cli, cwd, scene_file):
    (cwd / "cutout.G2D").write_bytes(STORED["alpha"])
    scene = scene_file(
        "{image: {size: [96, 80], background: red}, objects: {a: {type: gaussians2d, file: cutout.G2D}}}"
    )
    alone = renderkit.load("cutout.G2D", device="cpu").render(size=(96, 80))
    over_red = alone.color + (1 - alone.alpha[..., None]) * torch.tensor([1.0, 0, 0])
    torch.testing.assert_close(renderkit.load(scene, device="cpu").render().color, over_red)
    assert alone.alpha[0, 0] < 0.05 and alone.alpha[40, 48] > 0.95
    outcome = cli("render", scene, "--set", "objects.a.type=points")
    assert outcome.code == 2 and "holds gaussians2d, not points" in outcome.err


def test_info_has_the_files_own_figures(cli):
    summary = cli("info", FOLDER / "photo.g2d", "--json").json
    assert (summary["size"], summary["channels"], summary["count"]) == ([96, 64], 3, 1189)
    assert (summary["bytes"], summary["bpp"]) == (3835, 8 * 3835 / (96 * 64))
    assert "RGB, 3,835 bytes, 4.9935 bpp, profile" in cli("info", FOLDER / "photo.g2d").out
