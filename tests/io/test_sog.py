"""Reading SOG's three versions in each container, and writing version 2."""

import io
import json
import math
import zipfile
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal, assert_equal
from PIL import Image

from renderkit.errors import InputError, MachineError
from renderkit.io.marks import has_mark
from renderkit.io.splats import detect_format, is_splat_path, read_splats, write_splats
from renderkit.io.splats.sog import encode_sog
from renderkit.io.writing import OutputPolicy
from tests import damage
from tests.io.test_splats import SH_C0, TOLERANCES, assert_close, match_order, random_splats, read_bytes
from tests.splat_files import decode_sog, lod_meta, sog_files, sog_parts, webp, write_files, zip_bytes

pytestmark = pytest.mark.filterwarnings("error")


def decode(version=2, images=(), **keys):
    meta, whole = sog_parts(version)
    return decode_sog(sog_files(meta | keys, whole | dict(images)))


# Decoding


@pytest.mark.parametrize("bands", [1, 2, 3])
@pytest.mark.parametrize(
    ("version", "opacity", "quat"),
    [(1, 0.5, [0.7071, -0.7071, 0, 0]), (2, 0.4, [0.7071, -0.7071, 0, 0]), (3, 0.25, [0, 0, 1, 0])],
)
def test_each_version_reads(version, opacity, quat, bands):
    splats = decode_sog(sog_files(*sog_parts(version, bands)))
    assert_allclose(splats.means, [[1 - math.e, math.e**2 - 1, math.expm1(32768 / 65535)]], rtol=1e-6)
    assert_allclose(np.log(splats.scales), [[-5, -4, 0]], atol=1e-6)
    assert_allclose(splats.colors, 0.5 + SH_C0 * np.array([[4, -1, 0]]), rtol=1e-6)
    assert_allclose(splats.opacities, [opacity], rtol=1e-6)
    assert_allclose(splats.quats, [quat], atol=0.003)
    assert_allclose(splats.harmonics.ravel(), 0.01 * np.arange(3 * bands * (bands + 2)), atol=1e-6)


@pytest.mark.parametrize("largest", range(4))
def test_the_tag_places_the_largest_component(largest):
    splats = decode(images={"quats.webp": webp([[(191, 127, 64, 252 + largest)]])})
    assert_allclose(splats.quats[0], np.insert([0.352, 0, -0.352], largest, 0.867), atol=0.003)


def test_what_is_clamped_or_dropped_is_counted():
    with pytest.warns(UserWarning, match="clamped the opacity of 1 splat"):
        assert decode(3, {"sh0.webp": webp([[(0, 0, 0, 255)]])}).opacities.tolist() == [1]
    with pytest.warns(UserWarning, match="degree 4; keeping those up to 3"):
        assert_allclose(decode_sog(sog_files(*sog_parts(3, 4))).harmonics.ravel(), np.arange(45) / 100, 1e-6)
    with pytest.warns(UserWarning, match="the rotation of 1 splat.* is damaged"):
        assert not decode(images={"quats.webp": webp([[(1, 2, 3, 251)]])}).finite().any()


def test_only_version_3_has_a_third_byte_in_a_label():
    labels = {"labels.webp": webp([[(65, 0, 1)]])}
    assert decode(2, labels).harmonics.any()
    with pytest.warns(UserWarning, match="the SH of 1 splat.* lie past the palette"):
        assert not decode(3, labels).harmonics.any()


def test_the_model_and_the_blur_are_read():
    assert (decode().antialiased, decode().blur) == (False, 0.3)
    assert decode(model="antialiased").antialiased and decode(antialias=True).antialiased
    assert decode(model="2dgs").scales[0, 2] < 1e-6
    assert [decode(extras=extras).blur for extras in ({"blur": 0.1}, {"blur": "soft"}, 7)] == [0.1, 0.3, 0.3]
    with pytest.warns(UserWarning, match="unknown model 'beta'"):
        decode(model="beta")


def test_only_a_null_that_begins_a_codebook_takes_its_neighbours_value():
    scales = {"files": ["scales.webp"], "codebook": [None, *range(-7, 0), *[0] * 248]}
    assert_allclose(np.log(decode(scales=scales).scales[0, 0]), -7, rtol=1e-6)
    scales["codebook"][51] = None
    assert not decode(scales=scales).finite().any()


def test_numbers_may_be_quoted():
    meta, images = sog_parts(3)
    assert_equal(decode_sog(sog_files(meta | {"version": "3"}, images)).arrays(), decode(3).arrays())


@pytest.mark.parametrize(
    ("keys", "value", "message"),
    [
        (("version",), 4, "has SOG version 4, and this renderkit reads 1 to 3"),
        (("count",), 3, "'means_l.webp' is 2x1, and the count of splats calls for 3 to"),
        (("count",), None, "does not state the count"),
        (("means", "mins"), [0, 0], "'means.mins.2' is wrong"),
        (("scales", "codebook"), [], "scales has no codebook"),
        (("quats", "files", 0), "other.webp", "lacks 'other.webp'"),
        (("quats", "files", 0), "meta.json", "is not a WebP or a PNG"),
        (("shN", "bands"), 2, "palette is 192 pixels wide, which is not 64 entries of degree 2"),
        (("shN", "count"), 129, "has 128 entries, not 129"),
    ],
)
def test_a_bad_meta_is_rejected_with_the_cause(tmp_path, keys, value, message):
    meta, images = sog_parts()
    with pytest.raises(InputError, match=message):
        read_bytes(tmp_path / "a.sog", zip_bytes(sog_files(damage.replace_at(meta, keys, value), images)))


# Containers

FILES = sog_files(*sog_parts())


@pytest.mark.parametrize("method", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
@pytest.mark.parametrize("prefix", ["", "./", "scan/", "scan\\"])
def test_a_zip_may_hold_the_sogs_folder(tmp_path, prefix, method):
    files = {prefix + name: data for name, data in FILES.items()} | {"__MACOSX/scan/._meta.json": b"\0"}
    assert_equal(read_bytes(tmp_path / "A.SOG", zip_bytes(files, method)).arrays(), decode().arrays())


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (zip_bytes({"a.ply": b""}), "with no meta.json"),
        (zip_bytes({"a/meta.json": b"", "b/meta.json": b""}), "several SOGs"),
        (zip_bytes(FILES, zipfile.ZIP_BZIP2), "neither stored nor deflated"),
        (b"<!doctype html>", "is not a SOG's ZIP archive.*begins with '<!doctype"),
    ],
    ids=["none", "several", "bzip2", "html"],
)
def test_a_bad_zip_is_rejected_with_the_cause(tmp_path, data, message):
    with pytest.raises(InputError, match=message):
        read_bytes(tmp_path / "a.sog", data)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_loose_sog_opens_by_its_folder_or_its_json(tmp_path, encoding):
    text = json.dumps({"extras": {"objects": []}} | sog_parts()[0]).encode(encoding)
    write_files(tmp_path, FILES | {"meta.json": text, "meta (1).JSON": text})
    for path in (tmp_path, tmp_path / "meta.json", tmp_path / "meta (1).JSON"):
        assert is_splat_path(path) and detect_format(path) == "sog"
        assert_equal(read_splats(path).arrays(), decode().arrays())


@pytest.mark.parametrize(
    "text",
    [
        '{"objects": {"a": {"file": "a.ply", "means": [0, 0, 0]}}}',
        '{"objects": {"files": {"means": [0, 0, 0]}}}',
        '{"owner": "a lab", "files": ["a.jpg"]}',
    ],
)
def test_other_json_is_not_taken_for_a_sog(tmp_path, text):
    (tmp_path / "meta.json").write_text(text)
    assert not is_splat_path(tmp_path) and not is_splat_path(tmp_path / "meta.json")


@pytest.mark.parametrize(
    "name", ["../quats.webp", "a\\..\\..\\quats.webp", "{}/quats.webp", "file://{}/quats.webp", "C:q", "link"]
)
def test_a_name_cannot_reach_outside_the_folder(tmp_path, name):
    meta, images = sog_parts()
    meta["quats"]["files"] = [name.format(tmp_path)]
    folder = write_files(write_files(tmp_path, images) / "scan", sog_files(meta, images))
    (folder / "link").symlink_to(tmp_path / "quats.webp")
    with pytest.raises(InputError, match="outside its folder"):
        read_splats(folder)


def test_a_folder_of_links_into_one_store_opens(tmp_path):
    write_files(tmp_path / "blobs", {str(index): data for index, data in enumerate(FILES.values())})
    (tmp_path / "scan").mkdir()
    for index, name in enumerate(FILES):
        (tmp_path / "scan" / name).symlink_to(f"../blobs/{index}")
    assert read_splats(tmp_path / "scan").count == 1


def write_streamed(folder, meta):
    parts = {name: encode_sog(random_splats(9, degree, degree), "cpu") for degree, name in enumerate("abc")}
    for name, files in parts.items():
        write_files(folder / name, files)
    (folder / "lod-meta.json").write_text(json.dumps(meta))
    return [decode_sog(files) for files in parts.values()]


def test_a_streamed_sog_gives_its_finest_level_and_its_environment(tmp_path):
    leaves = {0: (0, 0, 2), 1: (0, 2, 3)}, {1: (1, 0, 4)}, {0: (1, 4, 5)}, {0: (0, 7, 2)}
    meta = lod_meta(*leaves, filenames=["a/meta.json", "b/meta.json"], environment="c/meta.json")
    a, b, sky = write_streamed(tmp_path, meta)
    splats = read_splats(tmp_path)
    assert detect_format(tmp_path) == "streamed sog"
    assert_array_equal(splats.means, np.vstack([a.means[[0, 1, 7, 8]], b.means[4:], sky.means]))
    assert not splats.harmonics[:4].any() and not splats.harmonics[4:9, 3:].any()
    assert_array_equal(splats.harmonics[4:9, :3], b.harmonics[4:])


@pytest.mark.parametrize(
    ("meta", "message"),
    [
        (lod_meta({0: (0, 0, 5)}, {0: (0, 4, 5)}), "overlap"),
        (lod_meta({0: (0, 5, 5)}), "pass that file's 9 splats"),
        (lod_meta({0: (1, 0, 1)}), "refers to filenames.1"),
        (lod_meta({0: (0, 0, 1)}, filenames=["../meta.json"]), "outside its folder"),
        (lod_meta(), "lists no splats"),
    ],
)
def test_a_bad_streamed_sog_is_rejected_with_the_cause(tmp_path, meta, message):
    write_streamed(tmp_path, meta)
    with pytest.raises(InputError, match=message):
        read_splats(tmp_path / "lod-meta.json")


# Encoding


@given(count=st.sampled_from([1, 2, 17, 1024]), degree=st.integers(0, 3), seed=st.integers(0, 1000))
def test_a_few_splats_lose_only_the_formats_precision(device, count, degree, seed):
    splats = random_splats(count, degree, seed)
    assert_close(match_order(decode_sog(encode_sog(splats, device)), splats), splats, *TOLERANCES[".sog"])


def test_the_files_are_those_of_version_2(device):
    files = encode_sog(replace(random_splats(70), antialiased=True, blur=0.1), device)
    meta = json.loads(files.pop("meta.json"))
    assert (meta["version"], meta["model"], meta["extras"]) == (2, "antialiased", {"blur": 0.1})
    assert [len(meta[key]["codebook"]) for key in ("scales", "sh0", "shN")] == [256] * 3
    sizes = {name: Image.open(io.BytesIO(data)).size for name, data in files.items()}
    assert sizes.pop("shN_centroids.webp") == (960, 2) and set(sizes.values()) == {(12, 8)}
    assert all(data[12:16] == b"VP8L" for data in files.values())


def test_a_transparent_splat_keeps_its_colour(device):
    splats = random_splats(1)
    splats.opacities[:] = 0
    assert_allclose(decode_sog(encode_sog(splats, device)).colors, splats.colors, atol=0.004)


def test_a_file_repeats_bit_for_bit_whatever_torchs_state(tmp_path, device, deterministic_mode):
    splats, policy = random_splats(3000), OutputPolicy("save")
    write_splats(tmp_path / "a.sog", splats, policy, device=device)
    state = torch.manual_seed(5).get_state()
    with torch.autocast(torch.device(device).type):
        write_splats(tmp_path / "b.sog", splats, policy, device=device)
    assert (tmp_path / "a.sog").read_bytes() == (tmp_path / "b.sog").read_bytes()
    assert torch.equal(torch.get_rng_state(), state)
    assert has_mark(tmp_path / "a.sog", "save") and read_splats(tmp_path / "a.sog").count == 3000
    assert_equal(splats.arrays(), random_splats(3000).arrays())


def test_the_palette_favours_the_splats_that_show(device):
    splats = random_splats(3000)
    splats.scales[:], splats.opacities[:300], splats.opacities[300:] = 0.01, 1, 0.01
    got = match_order(decode_sog(encode_sog(splats, device)), splats)
    errors = np.square(got.harmonics - splats.harmonics).mean((1, 2))
    assert errors[:300].mean() < errors[300:].mean() / 5


def test_outliers_cost_the_other_splats_no_more_than_the_usual_steps(device):
    splats = random_splats(500, 0)
    splats.means[0], splats.scales[0], splats.colors[0] = (1e4, 0, -1e4), (1e3, 1e-30, 1), (1e6, -1e6, 0)
    got = match_order(decode_sog(encode_sog(splats, device)), splats)
    assert_close(got.select(slice(1, None)), splats.select(slice(1, None)), 2e-4, 0.041, 1, 0.002, 0.006, 0)
    assert_allclose(got.colors[0, :2], [1e6, -1e6], rtol=1e-5)


def test_positions_that_16_bits_would_blur_give_a_warning(device):
    splats = random_splats(100, 0)
    splats.scales[:] = 0.01
    splats.means[:] += 1e4
    encode_sog(splats, device)
    splats.means[0] = 0
    with pytest.warns(UserWarning, match=r"in steps of about 1\.4.*move the scene to the origin"):
        encode_sog(splats, device)


def test_a_missing_gpu_is_named():
    with pytest.raises(MachineError, match="there is no cuda:99"):
        encode_sog(random_splats(1), "cuda:99")


# Real files


@pytest.mark.parametrize(("name", "degrees", "opacities"), [("v2.sog", 1, 0.002), ("v3.sog", 1.3, 0.005)])
def test_splat_transforms_files_match_their_source(shared, name, degrees, opacities):
    folder = shared / "data/cases/formats"
    want = read_splats(folder / "base.ply")
    got = match_order(read_splats(folder / name), want)
    assert_close(got, want, 1e-4, 0.006, degrees, opacities, 0.003, 0.3)
    # Its palette has 256 entries for 300 splats.
    assert np.median(np.abs(got.harmonics - want.harmonics)) < 0.002


def test_a_real_loose_sog_reads(shared):
    splats = read_splats(shared / "data/cases/formats/playbot")
    assert (splats.count, splats.degree, splats.finite().all()) == (3000, 2, True)
