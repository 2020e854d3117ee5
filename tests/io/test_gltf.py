"""Reading and writing glTF's KHR_gaussian_splatting."""

import json
import struct
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal, assert_equal

from renderkit.errors import InputError
from renderkit.io.marks import has_mark
from renderkit.io.splats import detect_format, read_splats, write_splats
from renderkit.io.writing import OutputPolicy
from tests import damage
from tests.io.test_splats import SH_C0, assert_close, random_splats, read_bytes, rotate_by_quats, sh_basis
from tests.splat_files import KHR, attributes, elaborate_gltf_parts, glb_bytes, gltf_bytes, gltf_parts

pytestmark = pytest.mark.filterwarnings("error")

HALF_TURN = np.array([-1, -1, 1])
# The constant factors that `sh_basis` leaves out.
SH_FACTORS = np.sqrt([3 / 4] * 3 + [15 / 4, 15 / 4, 5 / 16, 15 / 4, 15 / 16])
SH_FACTORS = np.append(SH_FACTORS, np.sqrt([35 / 32, 105 / 4, 21 / 32, 7 / 16, 21 / 32, 105 / 16, 35 / 32]))
SH_FACTORS *= (-1) ** np.arange(1, 16) / np.sqrt(np.pi)
DIRECTION = np.array([0.36, 0.48, 0.8])


@pytest.fixture
def read(tmp_path):
    return lambda document, data: read_bytes(tmp_path / "a.glb", glb_bytes(document, data))


def covariances(splats):
    quats = splats.quats / np.linalg.norm(splats.quats, axis=1, keepdims=True)
    axes = np.stack([rotate_by_quats(quats, axis) for axis in np.eye(3)], 2) * splats.scales[:, None]
    return axes @ axes.swapaxes(1, 2)


def color_towards(splats, direction):
    return splats.colors + (SH_FACTORS * sh_basis(*direction))[: splats.harmonics.shape[1]] @ splats.harmonics


@pytest.mark.parametrize("degree", range(4))
def test_the_attributes_are_read_and_turned_to_a_plys_axes(read, degree):
    splats = read(*gltf_parts(attributes(3, degree)))
    assert (splats.means.tolist(), splats.up) == ([[-1, -2, 3]] * 3, (0, -1, 0))
    assert_allclose(splats.quats, [[0, 0, -0.6, -0.8]] * 3, rtol=1e-6)
    assert_allclose(splats.scales, [[0.2, 0.4, 1]] * 3, rtol=1e-6)
    assert_allclose(splats.opacities, 0.4, rtol=1e-6)
    assert_allclose(splats.colors, [[0.5 + SH_C0, 0.5, 0.5 - SH_C0]] * 3, rtol=1e-6)
    k = np.arange(1, (degree + 1) ** 2)
    assert_allclose(splats.harmonics[2, :, 0], 0.01 * k * (-1) ** k, rtol=1e-6)


@pytest.mark.parametrize(("signed", "unsigned"), [(np.int8, np.uint8), (np.int16, np.uint16)])
def test_normalised_integers_are_read(read, signed, unsigned):
    top, fifth = np.iinfo(signed).max, np.iinfo(unsigned).max // 5
    integers = {
        f"{KHR}:ROTATION": signed([[-top - 1, 0, 0, top]]),
        f"{KHR}:SCALE": unsigned([[fifth, 2 * fifth, 5 * fifth]]),
        f"{KHR}:OPACITY": unsigned([[2 * fifth]]),
    }
    document, data = gltf_parts(attributes() | integers)
    splats = read(document, data)
    assert splats.quats.tolist() == [[0, 0, 1, -1]]
    assert_allclose([*splats.scales[0], *splats.opacities], [0.2, 0.4, 1, 0.4], rtol=1e-6)
    document["accessors"][2]["normalized"] = False
    assert read(document, data).scales.tolist() == [[fifth, 2 * fifth, 5 * fifth]]


def test_a_sparse_accessor_replaces_its_rows(read):
    document, data = gltf_parts(attributes(3))
    document["bufferViews"].append({"buffer": 0, "byteOffset": len(data), "byteLength": 16})
    indices, values = {"bufferView": 1, "componentType": 5123}, {"bufferView": 1, "byteOffset": 4}
    document["accessors"][0]["sparse"] = {"count": 1, "indices": indices, "values": values}
    assert read(document, data + struct.pack("<H2x3f", 1, 7, 8, 9)).means[:, 2].tolist() == [3, 9, 3]
    del document["accessors"][0]["bufferView"]
    assert read(document, data + struct.pack("<H2x3f", 2, 7, 8, 9)).means[:, 2].tolist() == [0, 0, 9]
    with pytest.raises(InputError, match="an index past its count"):
        read(document, data + struct.pack("<H2x3f", 3, 7, 8, 9))


@given(
    quat=st.lists(st.integers(-3, 3), min_size=4, max_size=4).filter(any),
    scale=st.sampled_from([(1, 1, 1), (2, 2, 2), (-3, 3, 3), (-1, -1, -1), (1, 2, 3), (1, -2, 0.5)]),
    as_matrix=st.booleans(),
)
def test_nodes_act_on_centres_covariances_and_sh(read, quat, scale, as_matrix):
    quat = np.array(quat) / np.linalg.norm(quat)
    rotation = np.stack([rotate_by_quats(quat[None], axis)[0] for axis in np.eye(3)], 1)
    child = {"rotation": np.roll(quat, -1).tolist(), "scale": scale, "translation": [4, 5, 6]}
    if as_matrix:
        child = {"matrix": np.vstack([np.c_[rotation * scale, [4, 5, 6]], [0, 0, 0, 1]]).T.ravel().tolist()}
    # The parent undoes the half turn of reading, so `got` is in the child's parent's axes.
    nodes = [{"rotation": [0, 0, 1, 0], "children": [1]}, {"mesh": 0, **child}]
    got = read(*gltf_parts(attributes(2, 3), nodes=nodes))
    plain = read(*gltf_parts(attributes(2, 3)))
    linear = rotation * scale * HALF_TURN
    assert_allclose(got.means, plain.means @ linear.T + [4, 5, 6], atol=1e-5)
    assert_allclose(covariances(got), linear @ covariances(plain) @ linear.T, atol=1e-5)
    turned = (rotation * np.sign(scale) * HALF_TURN) @ DIRECTION
    assert_allclose(color_towards(got, turned), color_towards(plain, DIRECTION), atol=1e-6)


def test_the_default_scenes_primitives_and_instances_are_joined(read):
    nodes = [{"mesh": 0, "translation": [0, 0, z]} for z in (10, 20, 30)]
    document, data = gltf_parts(attributes(1, 0), attributes(2, 1), nodes=nodes)
    splats = read(document | {"scenes": [{"nodes": [1]}, {"nodes": [0, 2]}], "scene": 1}, data)
    assert splats.means[:, 2].tolist() == [13] * 3 + [33] * 3
    assert splats.harmonics.any((1, 2)).tolist() == [False, True, True] * 2
    assert read(document | {"scenes": []}, data).count == 9
    assert read(document | {"scenes": [], "nodes": []}, data).count == 3
    assert read(*elaborate_gltf_parts()).finite().tolist() == [True] * 8


@pytest.mark.parametrize("degree", [0, 3])
def test_linear_colour_becomes_srgb_in_every_direction(read, degree):
    arrays = attributes(1, degree) | {f"{KHR}:SH_DEGREE_0_COEF_0": np.float32([[0.5, -1, 0]])}
    linear = color_towards(read(*gltf_parts(arrays)), DIRECTION)
    with pytest.warns(UserWarning, match="converted 1 splat.* from linear colour to sRGB"):
        splats = read(*gltf_parts(arrays, colorSpace="lin_rec709_display"))
    want = 1.055 * linear ** (1 / 2.4) - 0.055
    assert_allclose(color_towards(splats, DIRECTION), want, atol=0.01 if degree else 1e-6)


def test_the_drafts_names_are_read(read):
    position, rotation, scale, *_ = attributes().values()
    color = np.uint8([[255, 0, 51, 102]])
    document, data = gltf_parts(
        {"POSITION": position, "_ROTATION": rotation, "_SCALE": scale, "COLOR_0": color}
    )
    document["meshes"][0]["primitives"][0]["extensions"][KHR] = {}
    want = replace(read(*gltf_parts()), colors=np.float32([[1, 0, 0.2]]))
    assert_close(read(document, data), want, 0, 0, 1e-4, 1e-6, 1e-6, 0)


@pytest.mark.parametrize(
    ("uri", "name"),
    [(None, "unused"), ("a%20b.bin", "a b.bin"), ("5%25.bin", "5%25.bin"), ("x\\a.bin", "x/a.bin")],
)
def test_a_gltf_has_its_buffer_embedded_or_beside_it(tmp_path, read, uri, name):
    document, data = gltf_parts()
    (tmp_path / "x").mkdir()
    (tmp_path / name).write_bytes(data)
    splats = read_bytes(tmp_path / "a.GLTF", b"\xef\xbb\xbf" + gltf_bytes(document, data, uri))
    assert_equal(splats.arrays(), read(document, data).arrays())
    assert detect_format(tmp_path / "a.GLTF") == "gltf"


@pytest.mark.parametrize("uri", ["../a.bin", "%2e%2e/a.bin", "{}/a.bin", "file://{}/a.bin", "link"])
def test_a_uri_cannot_reach_outside_the_folder(tmp_path, uri):
    document, data = gltf_parts()
    (tmp_path / "a.bin").write_bytes(data)
    (tmp_path / "x").mkdir()
    (tmp_path / "x/link").symlink_to("../a.bin")
    with pytest.raises(InputError, match="outside its folder"):
        read_bytes(tmp_path / "x/a.gltf", gltf_bytes(document, data, uri.format(tmp_path)))


def test_what_is_ignored_or_clamped_is_counted(read):
    arrays = attributes() | {f"{KHR}:SH_DEGREE_4_COEF_0": np.float32([[0, 0, 0]])}
    document, data = gltf_parts(arrays, kernel="beta")
    document["meshes"][0]["primitives"].append({"attributes": {"POSITION": 0}})
    with pytest.warns(UserWarning, match="kernel 'beta', 1 attribute.*SH_DEGREE_4.*, 1 mesh primitive"):
        assert read(document, data).count == 1
    with pytest.warns(UserWarning, match="clamped the opacity of 1 splat"):
        assert read(*gltf_parts(attributes() | {f"{KHR}:OPACITY": np.float32([[1.5]])})).opacities == 1


PRIMITIVE = ("meshes", 0, "primitives", 0)
SPZ = f"{KHR}_compression_spz_2"


@pytest.mark.parametrize(
    ("keys", "value", "message"),
    [
        ((*PRIMITIVE, "extensions"), {}, "holds no 3D Gaussian splats .*only meshes or points"),
        ((*PRIMITIVE, "extensions", KHR, "extensions"), {SPZ: {}}, "compressed with SPZ"),
        (("extensionsRequired",), [KHR, SPZ], "compressed with SPZ"),
        (("extensionsRequired",), ["EXT_meshopt_compression"], "needs the glTF extension 'EXT_meshopt"),
        ((*PRIMITIVE, "extensions", KHR, "colorSpace"), "acescg", "has the colorSpace 'acescg'"),
        ((*PRIMITIVE, "attributes"), {"POSITION": 0}, "lack the attribute.*ROTATION"),
        ((*PRIMITIVE, "attributes", f"{KHR}:SH_DEGREE_1_COEF_1"), 0, "lack .*1_COEF_0, .*1_COEF_2$"),
        ((*PRIMITIVE, "attributes", f"{KHR}:SCALE"), 4, "1 splat.* have a negative scale"),
        ((*PRIMITIVE, "attributes", "POSITION"), 1, "POSITION cannot be a VEC4"),
        ((*PRIMITIVE, "attributes", "POSITION"), 9, "refers to accessors.9"),
        (("asset", "version"), "1.0", "has glTF version '1.0'"),
        (("nodes", 0, "children"), [0], "nodes.0 has two parents, or is its own ancestor"),
        (("nodes", 0, "scale"), [1, 1], "'nodes.0.scale.2' is wrong"),
        (("accessors", 0, "count"), 2, "bufferViews.0 does not hold 2 values"),
        (("accessors", 1, "count"), 0, "ROTATION has 0 values, and POSITION has 1"),
        (("accessors", 0, "bufferView"), None, "POSITION has no data"),
        (("buffers", 0, "uri"), "gone.bin", "names 'gone.bin', which is not a file in its folder"),
        (("buffers", 0, "uri"), "data:;base64,a?", "is not valid base64"),
    ],
)
def test_a_bad_file_is_rejected_with_the_cause(read, keys, value, message):
    document, data = gltf_parts()
    with pytest.raises(InputError, match=message):
        read(damage.replace_at(document, keys, value), data)


def test_a_written_glb_follows_the_specification(tmp_path):
    splats = replace(random_splats(5), antialiased=True, blur=0.1)
    write_splats(path := tmp_path / "a.glb", splats, OutputPolicy("save"))
    data = path.read_bytes()
    magic, version, total, length, kind = struct.unpack_from("<4sIII4s", data)
    assert (magic, version, total, length % 4, total % 4, kind) == (b"glTF", 2, len(data), 0, 0, b"JSON")
    document = json.loads(data[20 : 20 + length])
    position, _, rotation, *_ = document["accessors"]
    turned = splats.means * HALF_TURN
    assert_array_equal([position["min"], position["max"]], [turned.min(0), turned.max(0)])
    start = 28 + length + document["bufferViews"][rotation["bufferView"]]["byteOffset"]
    assert_allclose(np.linalg.norm(np.frombuffer(data, "<f4", 20, start).reshape(5, 4), axis=1), 1, rtol=1e-6)
    got = read_splats(path)
    assert (got.antialiased, got.blur, has_mark(path, "save")) == (True, 0.1, True)


def test_only_the_binary_form_is_written(tmp_path):
    with pytest.raises(InputError, match=r"cannot write a \.gltf file; use one of .*\.glb"):
        write_splats(tmp_path / "a.gltf", random_splats(1))


def test_splat_transforms_glb_matches_its_source(shared):
    got, want = (read_splats(shared / "data/cases/formats" / name) for name in ("base.glb", "base.ply"))
    assert_close(got, want, 0, 1e-6, 1e-4, 1e-6, 1e-6, 0)
