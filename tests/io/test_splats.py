import gzip
import math
import struct
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from renderkit.errors import InputError
from renderkit.io.ply import open_ply, write_ply
from renderkit.io.splats import Splats, detect_format, read_splats, write_splats
from renderkit.io.splats.blocks import BLOCK_ROWS
from renderkit.io.splats.formats import FORMATS
from renderkit.io.splats.spz import zstd

pytestmark = pytest.mark.filterwarnings("ignore:.*drops the spherical harmonics")

SH_C0 = 0.28209479177387814
SUFFIXES = [".ply", ".compressed.ply", ".splat", ".spz", ".sog", ".glb"]
COLUMNS = {"x": 1, "y": -2, "z": 3, "f_dc_0": 1, "f_dc_1": 0, "f_dc_2": -4, "opacity": math.log(3)}
COLUMNS |= {"scale_0": 0, "scale_1": -1, "scale_2": 2, "rot_0": 2, "rot_1": 0, "rot_2": -1, "rot_3": 0.5}


def random_splats(count, degree=3, seed=0):
    random = np.random.default_rng(seed)
    splats = Splats.empty(count, degree)
    for name, array in splats.arrays().items():
        array[:] = random.uniform(-1 if name in ("means", "quats", "harmonics") else 0.01, 1, array.shape)
    return splats


def write_columns(path, columns, kind="<f4", comments=()):
    """A PLY of one splat, or of as many as a column has values."""
    values = np.broadcast_arrays(*map(np.atleast_1d, columns.values()))
    rows = np.rec.fromarrays(values, dtype=[(name, kind) for name in columns])
    write_ply(path, {"vertex": rows}, comments)
    return path


def with_sh_columns(count):
    return COLUMNS | {f"f_rest_{index}": index for index in range(count)}


def quat_angle_degrees(a, b):
    a, b = (quats / np.linalg.norm(quats.astype(float), axis=1, keepdims=True) for quats in (a, b))
    return np.degrees(2 * np.arccos(np.abs((a * b).sum(1)).clip(max=1)))


def match_order(got, want):
    """Reorders `got` to pair each splat of `want` with its nearest in position and log scale."""
    a, b = (np.hstack([s.means, 0.002 * np.log(s.scales)], dtype=float) for s in (got, want))
    lengths = (a * a).sum(1)
    return got.select(
        np.concatenate([(lengths - 2 * rows @ a.T).argmin(1) for rows in np.array_split(b, 64)])
    )


def assert_close(got, want, means, log_scales, degrees, opacities, colors, harmonics):
    assert got.count == want.count
    assert_allclose(got.means, want.means, rtol=0, atol=means)
    assert_allclose(np.log(got.scales), np.log(want.scales), rtol=0, atol=log_scales)
    assert quat_angle_degrees(got.quats, want.quats).max() <= degrees
    assert_allclose(got.opacities, want.opacities, rtol=0, atol=opacities)
    assert_allclose(got.colors, want.colors, rtol=0, atol=colors)
    assert_allclose(got.harmonics, want.harmonics, rtol=0, atol=harmonics)


# PLY


@pytest.mark.parametrize("kind", ["<f4", "<f8"])
@pytest.mark.parametrize("order", [list, sorted, reversed])
@pytest.mark.parametrize(("degree", "per_channel"), [(0, 0), (1, 3), (2, 8), (3, 15)])
def test_ply_columns_are_read_by_name_and_activated(tmp_path, degree, per_channel, order, kind):
    columns = dict(order(with_sh_columns(3 * per_channel).items()))
    splats = read_splats(write_columns(tmp_path / "a.ply", columns, kind))
    assert splats.degree == degree
    assert splats.means.tolist() == [[1, -2, 3]]
    assert splats.quats.tolist() == [[2, 0, -1, 0.5]]
    assert_allclose(splats.scales, np.exp([[0, -1, 2]]), rtol=1e-6)
    assert_allclose(splats.opacities, [0.75], rtol=1e-6)
    assert_allclose(splats.colors, [[0.5 + SH_C0, 0.5, 0.5 - 4 * SH_C0]], rtol=1e-6)
    assert splats.harmonics[0].tolist() == [
        [k, per_channel + k, 2 * per_channel + k] for k in range(per_channel)
    ]


@pytest.mark.parametrize("encoding", ["ascii", "binary_big_endian"])
def test_other_encodings_and_mixed_types_give_the_same_splats(tmp_path, encoding):
    columns = with_sh_columns(9)
    header = f"ply\nformat {encoding} 1.0\nelement vertex 1\nproperty uchar red\n"
    header += "".join(f"property {'double' if name in 'xyz' else 'float'} {name}\n" for name in columns)
    values = 200, *columns.values()
    body = " ".join(map(str, values)).encode() if encoding == "ascii" else struct.pack(">B3d20f", *values)
    (tmp_path / "b.ply").write_bytes(f"{header}end_header\n".encode() + body)
    want = read_splats(write_columns(tmp_path / "a.ply", columns))
    with pytest.warns(UserWarning, match="ignored 1 column"):
        np.testing.assert_equal(read_splats(tmp_path / "b.ply").arrays(), want.arrays())


def test_ply_sh_above_degree_3_is_truncated(tmp_path):
    with pytest.warns(UserWarning, match="degree 4; keeping those up to 3"):
        splats = read_splats(write_columns(tmp_path / "a.ply", with_sh_columns(72)))
    assert splats.harmonics[0].tolist() == [[k, 24 + k, 48 + k] for k in range(15)]


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        (
            {"x": 0, "y": 0, "z": 0, "red": 1},
            "does not hold 3D Gaussian splats.* lack f_dc_0, .*opacity, .*rot_3",
        ),
        ({name: 0 for name in COLUMNS if name != "scale_1"}, "lack scale_1$"),
        (with_sh_columns(10), "has 10 f_rest columns"),
        (with_sh_columns(8) | {"f_rest_9": 0}, "lack f_rest_8$"),
    ],
)
def test_missing_columns_are_named(tmp_path, columns, message):
    with pytest.raises(InputError, match=message):
        read_splats(write_columns(tmp_path / "a.ply", columns))


@pytest.mark.filterwarnings("error")
def test_extremes_stay_valid_and_non_finite_values_pass_through(tmp_path):
    columns = COLUMNS | {"opacity": [np.inf, -np.inf, 400, np.nan, 0, 0], "x": [0, 0, 0, 0, np.inf, 0]}
    splats = read_splats(
        write_columns(tmp_path / "a.ply", columns | {"scale_0": [-200, -np.inf, 0, 0, 0, 200]})
    )
    assert splats.opacities[:3].tolist() == [1, 0, 1]
    assert (splats.scales > 0).all()
    assert splats.finite().tolist() == [True, True, True, False, False, False]
    with pytest.raises(InputError, match="3 of the splats to write have a NaN"):
        write_splats(tmp_path / "b.spz", splats)


def test_a_written_ply_has_the_usual_columns_and_finite_logits(tmp_path):
    splats = random_splats(2, 1)
    splats.opacities[:] = 0, 1
    write_splats(tmp_path / "a.ply", splats)
    rows = open_ply(tmp_path / "a.ply").read("vertex")["vertex"]
    names = list(COLUMNS)
    assert list(rows.dtype.names) == [
        *"xyz",
        "nx",
        "ny",
        "nz",
        *names[3:6],
        *list(with_sh_columns(9))[14:],
        *names[6:],
    ]
    assert np.isfinite(rows["opacity"]).all()
    assert_allclose(read_splats(tmp_path / "a.ply").opacities, [0, 1], rtol=0, atol=1e-8)


# Compressed PLY


def write_compressed_ply(path, *, color_range=True, harmonics=True, chunks=2):
    """257 equal rows, the last of which lies in a second chunk."""
    ranges = {"x": (0, 1), "y": (0, 1023), "z": (-4, 4)} | {f"scale_{axis}": (-2, 1) for axis in "xyz"}
    ranges |= dict.fromkeys("rgb" * color_range, (-1, 4))
    chunk = np.zeros(chunks, [(f"{end}_{name}", "f4") for name in ranges for end in ("min", "max")])
    chunk[:] = sum(ranges.values(), ())
    chunk["max_x"][1:] = 10
    vertex = np.zeros(257, [(f"packed_{name}", "u4") for name in ("position", "rotation", "scale", "color")])
    vertex[:] = 2047 << 21 | 5 << 11, 2 << 30 | 682 << 20 | 341 << 10 | 682, 2047, 0xFF_00_33_66
    sh = np.zeros(257, [(f"f_rest_{index}", "u1") for index in range(9)])
    sh[:] = tuple(range(128, 137))
    write_ply(path, {"chunk": chunk, "vertex": vertex} | ({"sh": sh} if harmonics else {}))
    return path


@pytest.mark.parametrize("harmonics", [False, True])
@pytest.mark.parametrize("color_range", [False, True])
def test_a_compressed_ply_is_detected_and_dequantized(tmp_path, color_range, harmonics):
    splats = read_splats(
        write_compressed_ply(tmp_path / "a.ply", color_range=color_range, harmonics=harmonics)
    )
    small = math.sqrt(2) / 6
    assert_allclose(splats.means[-2:], [[1, 5, -4], [10, 5, -4]], rtol=1e-6)
    assert_allclose(splats.quats[0], [small, -small, math.sqrt(5 / 6), small], rtol=1e-6)
    assert_allclose(np.log(splats.scales[0]), [-2, -2, 1], rtol=1e-6)
    assert_allclose(splats.colors[0], [4, -1, 0] if color_range else [1, 0, 0.2], atol=1e-6)
    assert_allclose(splats.opacities, 0.4, rtol=1e-6)
    assert (32 * splats.harmonics[0] - 0.5).tolist() == [[0, 3, 6], [1, 4, 7], [2, 5, 8]] * harmonics


def test_an_inconsistent_compressed_ply_is_rejected(tmp_path):
    with pytest.raises(InputError, match="has 1 'chunk' rows; 257 splats need 2"):
        read_splats(write_compressed_ply(tmp_path / "a.ply", chunks=1))
    path = write_compressed_ply(tmp_path / "a.ply")
    path.write_bytes(path.read_bytes().replace(b"uint packed_scale", b"float packed_scale"))
    with pytest.raises(InputError, match="packed_scale is float32"):
        read_splats(path)


def test_an_outlier_costs_precision_only_in_its_own_chunk(tmp_path):
    splats = random_splats(2048, 0)
    splats.means[:, 0] += 1000 * (np.arange(2048) % 256 == 0)
    write_splats(tmp_path / "a.compressed.ply", splats)
    got = match_order(read_splats(tmp_path / "a.compressed.ply"), splats)
    assert (np.abs(got.means - splats.means).max(1) > 0.001).sum() <= 256


# .splat


def test_a_splat_file_has_32_bytes_a_splat(tmp_path):
    row = struct.pack("<6f8B", 1, -2, 3, 0.5, 2, 4, 255, 0, 51, 102, 192, 64, 192, 64)
    (tmp_path / "a.splat").write_bytes(row)
    splats = read_splats(tmp_path / "a.splat")
    want = [[1, -2, 3], [0.5, -0.5, 0.5, -0.5], [0.5, 2, 4], 0.4, [1, 0, 0.2], np.zeros((0, 3))]
    for array, values in zip(splats.arrays().values(), want, strict=True):
        assert_allclose(array[0], values, rtol=1e-6)
    write_splats(tmp_path / "b.splat", splats)
    assert (tmp_path / "b.splat").read_bytes() == row


def test_a_flat_splat_keeps_a_positive_scale(tmp_path):
    (tmp_path / "a.splat").write_bytes(struct.pack("<6f8B", 0, 0, 0, 0, -1, 1, *[200] * 8))
    assert (read_splats(tmp_path / "a.splat").scales > 0).all()


# SPZ


def spz_bytes(version, *, degree=1, count=1, flags=0, records=b""):
    """One splat at (1.5, -2, 3), rotated by a quaternion whose x is 0.6 and whose w is 0.8."""
    means = b"".join(int(256 * value).to_bytes(3, "little", signed=True) for value in (1.5, -2, 3))
    streams = [
        struct.pack("<3e", 1.5, -2, 3) if version == 1 else means,
        bytes([102]),
        bytes([255, 0, 153]),
        bytes([160, 144, 0]),
        bytes([204, 128, 127]) if version < 3 else struct.pack("<I", 3 << 30 | 434 << 20),
        bytes(range(120, 120 + 3 * degree * (degree + 2))),
    ]
    header = struct.pack("<4sIIBBB", b"NGSP", version, count, degree, 8, flags)
    if version < 4:
        return gzip.compress(header + b"\0" + b"".join(streams) + records, mtime=0)
    frames = [(zstd.compress(stream), len(stream)) for stream in streams if stream]
    table = b"".join(struct.pack("<QQ", len(frame), size) for frame, size in frames)
    header += struct.pack("<BI12x", len(frames), 32 + len(records)) + records
    return header + table + b"".join(frame for frame, _ in frames)


def read_bytes(path, data, **options):
    path.write_bytes(data)
    return read_splats(path, **options)


@pytest.mark.parametrize("degree", [0, 1, 3])
@pytest.mark.parametrize("version", [1, 2, 3, 4])
def test_each_spz_version_reads(tmp_path, version, degree):
    splats = read_bytes(tmp_path / "a.spz", spz_bytes(version, degree=degree), spz_axes="rdf")
    assert splats.means.tolist() == [[1.5, -2, 3]]
    assert_allclose(splats.quats, [[0.8, 0.6, 0, 0]], atol=0.004)
    assert_allclose(np.log(splats.scales), [[0, -1, -10]], atol=1e-6)
    assert_allclose(splats.opacities, [0.4], rtol=1e-6)
    assert_allclose(splats.colors, 0.5 + SH_C0 * np.array([[0.5, -0.5, 0.1]]) / 0.15, rtol=1e-6)
    assert (128 * splats.harmonics).ravel().tolist() == list(range(-8, -8 + 3 * degree * (degree + 2)))


def test_spz_sh_of_degree_4_is_truncated(tmp_path):
    with pytest.warns(UserWarning, match="degree 4"):
        splats = read_bytes(tmp_path / "a.spz", spz_bytes(4, degree=4), spz_axes="rdf")
    assert (128 * splats.harmonics).ravel().tolist() == list(range(-8, 37))


def test_spz_flags_are_kept_or_reported(tmp_path):
    write_splats(tmp_path / "b.spz", read_bytes(tmp_path / "a.spz", spz_bytes(4, flags=1)).truncate_sh(0))
    assert read_splats(tmp_path / "b.spz").antialiased
    with pytest.warns(UserWarning, match="extensions are ignored"):
        assert not read_bytes(tmp_path / "a.spz", spz_bytes(4, flags=2, records=b"8 spare.")).antialiased


def sh_basis(x, y, z):
    """The SH basis of bands 1 to 3, without its constant factors."""
    ring = 4 * z * z - x * x - y * y
    second = [x * y, y * z, 2 * z * z - x * x - y * y, x * z, x * x - y * y]
    third = [y * (3 * x * x - y * y), x * y * z, y * ring, z * (2 * z * z - 3 * x * x - 3 * y * y), x * ring]
    return np.array([y, z, x, *second, *third, z * (x * x - y * y), x * (x * x - 3 * y * y)])


def rotate_by_quats(quats, vector):
    w, axis = quats[:, :1], quats[:, 1:]
    return vector + 2 * np.cross(axis, np.cross(axis, vector) + w * vector)


def test_spz_axes_are_the_plys_rotated_180_degrees_about_x(tmp_path):
    write_splats(tmp_path / "a.spz", random_splats(20))
    ply, stored = read_splats(tmp_path / "a.spz"), read_splats(tmp_path / "a.spz", spz_axes="rdf")
    flip, direction = np.array([1, -1, -1]), np.array([0.36, 0.48, 0.8])
    assert_array_equal(stored.means, ply.means * flip)
    assert_allclose(
        rotate_by_quats(stored.quats, direction * flip),
        rotate_by_quats(ply.quats, direction) * flip,
        atol=1e-6,
    )
    assert_allclose(
        sh_basis(*direction * flip) @ stored.harmonics, sh_basis(*direction) @ ply.harmonics, atol=1e-6
    )
    with pytest.raises(InputError, match="unknown axes 'up'"):
        read_splats(tmp_path / "a.spz", spz_axes="up")


@pytest.mark.parametrize(
    ("distance", "step"), [(2047.9999, 2048), (-2048, 2048), (5000, 1024), (-500_000, 16)]
)
def test_far_positions_cost_spz_precision_and_do_not_wrap(tmp_path, distance, step):
    splats = random_splats(3)
    splats.means[0] = distance
    with pytest.warns(UserWarning, match=f"in steps of 1/{step},"):
        write_splats(tmp_path / "a.spz", splats)
    assert_allclose(read_splats(tmp_path / "a.spz").means, splats.means, rtol=0, atol=0.5 / step)


def test_positions_beyond_spz_are_rejected(tmp_path):
    splats = random_splats(3)
    splats.means[0, 1] = 5.6e6
    with pytest.raises(InputError, match="SPZ holds them below 524,288"):
        write_splats(tmp_path / "a.spz", splats)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("a.spz", spz_bytes(5), "SPZ version 5"),
        ("a.spz", spz_bytes(3, degree=5), "degree 5"),
        ("a.spz", spz_bytes(3, count=2), "less than its header says"),
        ("a.spz", spz_bytes(4, count=2), "table of streams disagrees"),
        ("a.spz", spz_bytes(3, count=2**32 - 1), "the limit is 100,000,000"),
        ("a.spz", spz_bytes(3, count=90_000_000), "the limit for SPZ is 2 GiB"),
        ("a.spz", spz_bytes(3)[:-8] + bytes(8), "damaged"),
        ("a.spz", spz_bytes(4).replace(b"\x28\xb5\x2f\xfd", bytes(4)), "damaged"),
        ("a.spz", b"<html>", "is not an SPZ file"),
        ("a.ply", gzip.compress(b"ply\n", mtime=0), "unpack it with gunzip"),
        ("a.splat", b"", "it has 0 bytes"),
        ("a.splat", bytes(33), "truncated or not a .splat file"),
        ("a.splat", b"version https://git-lfs.github.com".ljust(128), "is text"),
        ("a.bin", bytes(32), "is not a splat file; expected one of .ply, .splat, .spz"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_rejected_with_the_cause(tmp_path, name, data, message):
    with pytest.raises(InputError, match=message):
        read_bytes(tmp_path / name, data)


# Every format

# Position, log scale, degrees of rotation, opacity, colour, SH: half a quantisation step of each.
TOLERANCES = {
    ".ply": (0, 1e-6, 1e-4, 1e-6, 1e-6, 0),
    ".compressed.ply": (0.001, 0.003, 0.3, 0.002, 0.002, 0.016),
    ".splat": (0, 0, 1.1, 0.002, 0.002, 0),
    ".spz": (0.00013, 0.032, 0.3, 0.002, 0.004, 0.063),
    ".sog": (0.00003, 0.0191, 1.1, 0.002, 0.0042, 0.0042),
    ".glb": (0, 0, 1e-4, 0, 1e-6, 0),
}


def test_every_row_of_the_table_is_tested():
    assert {format.suffix for format in FORMATS if format.writable} == set(SUFFIXES) == set(TOLERANCES)


def assert_round_trip(path, splats, axes="rub"):
    write_splats(path, splats, spz_axes=axes)
    got, suffix = read_splats(path, spz_axes=axes), "".join(path.suffixes).lower()
    assert got.count == splats.count
    for array in got.arrays().values():
        assert (array.dtype, array.flags.c_contiguous, array.flags.writeable) == (np.float32, True, True)
    got = match_order(got, splats) if suffix in (".compressed.ply", ".sog") else got
    assert_close(got, splats.truncate_sh(0) if suffix == ".splat" else splats, *TOLERANCES[suffix])


@pytest.mark.parametrize("suffix", SUFFIXES)
@given(
    count=st.sampled_from([1, 2, 255, 256, 257, 513]),
    degree=st.integers(0, 3),
    seed=st.integers(0, 1000),
    axes=st.sampled_from(["rub", "rdf"]),
)
def test_a_round_trip_loses_only_the_formats_precision(tmp_path, suffix, count, degree, seed, axes):
    assert_round_trip(tmp_path / f"a{suffix}", random_splats(count, degree, seed), axes)


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_several_blocks_and_a_suffix_in_capitals(tmp_path, suffix):
    splats = random_splats(BLOCK_ROWS + 300)
    if suffix == ".sog":  # whose palette holds only so many
        splats.harmonics[:] = splats.harmonics[np.arange(splats.count) % 1000]
    assert_round_trip(tmp_path / f"A{suffix.upper()}", splats)
    assert detect_format(tmp_path / f"A{suffix.upper()}") == suffix[1:].replace(".", " ")


@pytest.mark.parametrize("suffix", [".ply", ".compressed.ply", ".spz"])
def test_a_file_may_hold_no_splats_or_have_the_wrong_suffix(tmp_path, suffix):
    write_splats(tmp_path / f"a{suffix}", random_splats(0, 2))
    splats = read_splats((tmp_path / f"a{suffix}").rename(tmp_path / "a.splat"))
    assert (splats.count, splats.degree, splats.bounds()) == (0, 2, None)


@pytest.mark.parametrize("suffix", [".sog", ".glb"])
def test_a_format_that_cannot_be_empty_says_so(tmp_path, suffix):
    with pytest.raises(InputError, match="there are no splats to write"):
        write_splats(tmp_path / f"a{suffix}", random_splats(0))


@pytest.mark.filterwarnings("error", "ignore:.*this format clips")
@pytest.mark.parametrize("suffix", SUFFIXES[1:])
def test_values_out_of_range_are_clamped_not_wrapped(tmp_path, suffix):
    splats = random_splats(1, 1)
    splats.colors[:], splats.scales[:], splats.quats[:] = (50, -50, 0.5), (1e30, 1e-30, 1), 0
    splats.harmonics[:] = 3e38, -3e38, 0
    write_splats(tmp_path / f"a{suffix}", splats)
    got = read_splats(tmp_path / f"a{suffix}")
    assert (got.colors[0, 0] >= 1, got.colors[0, 1] <= 0) == (True, True)
    assert (got.scales[0, 0] > 300, got.scales[0, 1] < 1e-4) == (True, True)
    assert_allclose(
        got.harmonics[0].clip(-1, 1), splats.harmonics[0, : 3 * got.degree].clip(-1, 1), atol=0.016
    )
    assert_allclose(got.quats, [[1, 0, 0, 0]], atol=0.008)


def small_file_bytes(folder, suffix):
    if suffix == "4.spz":
        return spz_bytes(4)
    write_splats(folder / f"whole{suffix}", random_splats(2, 1))
    return (folder / f"whole{suffix}").read_bytes()


@pytest.mark.parametrize("suffix", [*SUFFIXES, "4.spz"])
def test_every_truncation_is_rejected(tmp_path, suffix):
    data = small_file_bytes(tmp_path, suffix)
    stride = 1 if len(data) < 2000 else 11
    for length in set(range(len(data) - 1, -1, -stride)) - ({32} if suffix == ".splat" else set()):
        with pytest.raises(InputError):
            read_bytes(tmp_path / f"a{suffix}", data[:length])


# Real files

DOG = 15_105, [[-0.136, -0.094, -0.117], [0.068, 0.213, 0.079]], 0.899
EXPECTED = dict.fromkeys(["dog.ply", "dog.compressed.ply", "dog.splat", "dog_v3.spz", "dog_v4.spz"], DOG)
EXPECTED["pc_short.ply"] = 100, [[-0.9321, -0.4730, 0.3329], [0.0834, 0.4781, 1.5683]], 0.7504


@pytest.fixture
def real(shared):
    return lambda name, **options: read_splats(shared / "data/splats" / name, **options)


@pytest.mark.parametrize("name", EXPECTED)
def test_real_files_have_their_known_statistics(real, name):
    splats, (count, bounds, opacity) = real(name), EXPECTED[name]
    assert (splats.count, splats.degree) == (count, 0 if name.endswith(".splat") else 3)
    assert_allclose(splats.bounds(), bounds, atol=5e-4)
    assert splats.opacities.mean() == pytest.approx(opacity, abs=5e-4)


def test_the_first_splat_of_the_dog(real):
    dog = real("dog.ply")
    got = [*dog.means[0], dog.colors[0, 0], *dog.harmonics[0, 0, :2], dog.opacities[0], dog.quats[0, 0]]
    want = [
        -0.09663,
        0.12383,
        -0.07727,
        0.5 + SH_C0 * 2.36856,
        -0.02353,
        -0.01612,
        1 / (1 + math.exp(2.54336)),
        -0.35846,
    ]
    assert [*got, np.log(dog.scales[0, 0])] == pytest.approx([*want, -12.43547], abs=1e-5)
    assert dog.colors.mean(0) == pytest.approx([0.8478, 0.5228, 0.2360], abs=1e-4)
    assert real("dog_v3.spz", spz_axes="rdf").means[0] == pytest.approx([-0.0967, -0.1238, 0.0771], abs=1e-4)


def test_the_dog_is_the_same_in_each_format(real):
    dog = real("dog.ply")
    assert_close(
        match_order(real("dog.compressed.ply"), dog), dog, 0.00014, 0.0065, 0.215, 0.002, 0.0075, 0.016
    )
    clipped = replace(dog.truncate_sh(0), colors=dog.colors.clip(0, 1))
    assert_close(real("dog.splat"), clipped, 0, 1e-6, 1.75, 0.004, 0.004, 0)
    clipped = replace(
        dog, colors=dog.colors.clip(max=0.5 + SH_C0 / 0.3), scales=dog.scales.clip(math.exp(-10))
    )
    for name in ("dog_v3.spz", "dog_v4.spz"):
        assert_close(real(name), clipped, 0.00013, 0.032, 0.215, 0.002, 0.004, 0.0675)


@pytest.mark.parametrize("suffix", [".ply", ".splat", ".spz"])
def test_three_splats_from_another_tool(real, suffix):
    splats, ply = real(f"train3{suffix}"), real("train3.ply")
    assert splats.means[0] == pytest.approx([2.008, 0.081, 1.329], abs=6e-4)
    assert splats.opacities.mean() == pytest.approx(0.292, abs=1e-3)
    assert_close(
        splats, ply.truncate_sh(0 if suffix == ".splat" else 3), 0.00013, 0.032, 1.7, 0.004, 0.004, 0.067
    )
