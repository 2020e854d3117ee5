import errno
import shutil
from pathlib import Path

import numpy as np
import pytest

import renderkit
from renderkit.io.images.reader import read_image
from renderkit.io.splats import read_splats, write_splats
from renderkit.scene.serialization import save_scene
from renderkit.testing import assert_matches_golden
from tests.cli.test_commands import modules_after
from tests.io.test_splats import COLUMNS, SUFFIXES, random_splats, write_columns

pytestmark = pytest.mark.filterwarnings("ignore:.*drops the spherical harmonics")


@pytest.fixture
def row(cwd):
    """Five splats along x from -0.2 to 0.2, with opacities from 0 to 1."""
    splats = random_splats(5)
    splats.means[:] = [[x, 2, -3] for x in (-0.2, -0.1, 0, 0.1, 0.2)]
    splats.opacities[:] = 0, 0.25, 0.5, 0.75, 1
    write_splats(cwd / "in.ply", splats)
    return splats


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_the_suffix_picks_the_format_and_info_describes_it(cli, row, suffix):
    out, name, degree = Path(f"new/out{suffix}"), suffix[1:].replace(".", " "), 0 if suffix == ".splat" else 3
    assert cli("convert", "in.ply", out, "--json").json == {
        "output": str(out),
        "format": name,
        "count": 5,
        "degree": degree,
        "bytes": out.stat().st_size,
        "input_count": 5,
        "dropped": {"not_finite": 0, "crop": 0, "opacity": 0},
    }
    summary = cli("info", out, "--json").json
    assert (summary["kind"], summary["format"], summary["count"], summary["degree"]) == (
        "splats",
        name,
        5,
        degree,
    )
    np.testing.assert_allclose(summary["bounds"], [[-0.2, 2, -3], [0.2, 2, -3]], atol=2e-4)
    assert summary["mean_opacity"] == pytest.approx(0.5, abs=0.002)
    assert summary["parameters"]["quats"]["shape"] == [5, 4]
    assert f"{name}, 5 splats of degree {degree}, mean opacity 0.5" in cli("info", out).out


@pytest.mark.parametrize(
    "words",
    [
        ["--crop", "-0.1,-5,-5,0.1,5,5"],
        ["--crop=-0.1,-5,-5,0.1,5,5"],
        ["--crop", "-.1,-inf,-1e3,+.1,inf,-3"],
        ["--crop", "-0.1, -5, -5, 0.1, 5, 5"],
        ["--crop", "-0.1 -5 -1e99 0.1 5 5"],
    ],
)
def test_a_box_is_taken_as_typed_and_holds_its_faces(cli, row, words):
    for arguments in (["in.ply", "out.ply", *words], [*words, "in.ply", "out.ply"]):
        outcome = cli("convert", *arguments, "--overwrite")
        assert (outcome.code, outcome.err) == (0, "")
        assert "3 splats of degree 3" in outcome.out
        np.testing.assert_array_equal(read_splats(Path("out.ply")).means, row.means[1:4])


def test_filters_combine_and_count_each_splat_once(cli, row):
    filters = ["--crop", "-0.15,0,-9,9,9,9", "--min-opacity", "0.5", "--degree", "1"]
    summary = cli("convert", "in.ply", "out.ply", *filters, "--json").json
    assert summary["dropped"] == {"not_finite": 0, "crop": 1, "opacity": 1}
    np.testing.assert_array_equal(read_splats(Path("out.ply")).harmonics, row.harmonics[2:, :3])
    assert cli("convert", "out.ply", "again.ply", "--degree", "3", "--json").json["degree"] == 1


def test_spz_axes_are_stated_for_each_side(cli, row):
    cli("convert", "in.ply", "rub.spz")
    cli("convert", "rub.spz", "rdf.spz", "--spz-axes-out", "rdf")
    cli("convert", "rdf.spz", "out.ply", "--spz-axes-in", "rdf")
    assert read_splats(Path("rub.spz"), spz_axes="rdf").means[2].tolist() == [0, -2, 3]
    assert read_splats(Path("rdf.spz"), spz_axes="rdf").means[2].tolist() == [0, 2, -3]
    assert read_splats(Path("out.ply")).means[2].tolist() == [0, 2, -3]


def test_broken_splats_are_skipped_and_counted(cli, cwd):
    write_columns(cwd / "in.ply", COLUMNS | {"x": [1, np.nan, 5, 3], "opacity": [np.inf, 0, np.nan, -np.inf]})
    outcome = cli("convert", "in.ply", "out.spz", "--json")
    assert outcome.err == "warning: in.ply: skipped 2 splat(s) with a NaN or infinite value\n"
    assert (outcome.json["count"], outcome.json["dropped"]["not_finite"]) == (2, 2)
    assert read_splats(cwd / "out.spz").opacities.tolist() == [1, 0]
    summary = cli("info", "in.ply", "--json").json
    assert (summary["count"], summary["not_finite"], summary["mean_opacity"]) == (4, 2, 0.5)
    assert summary["bounds"] == [[1, -2, 3], [5, -2, 3]]


def test_a_file_with_no_splats_is_described_but_not_converted(cli, cwd):
    write_splats(cwd / "in.ply", random_splats(0))
    assert "0 splats of degree 3, mean opacity -\nbounds: -" in cli("info", "in.ply").out
    assert "no splats are left to write (it has none)" in cli("convert", "in.ply", "out.ply").err


def test_a_file_may_be_filtered_in_place(cli, row):
    assert cli("convert", "in.ply", "in.ply", "--min-opacity", "0.6", "--overwrite").code == 0
    np.testing.assert_array_equal(read_splats(Path("in.ply")).means, row.means[3:])


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_a_failed_write_leaves_the_input(cli, cwd, monkeypatch, suffix):
    def full_disk(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    path = cwd / f"in{suffix}"
    write_splats(path, random_splats(20))
    before = path.read_bytes()
    monkeypatch.setattr(Path, "replace", full_disk)
    assert cli("convert", path, path, "--min-opacity", "0.5", "--overwrite").code == 3
    assert (list(cwd.iterdir()), path.read_bytes()) == ([path], before)


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("convert in.ply out.obj", "use one of .compressed.ply, .ply, .splat, .spz"),
        ("convert in.ply in.ply", "in.ply: is there already; give --overwrite"),
        ("convert gone.ply out.ply", "gone.ply: no such file"),
        (
            "convert in.ply in.ply --overwrite --crop 5,5,5,6,6,6",
            "no splats are left to write (5 outside --crop)",
        ),
        ("convert in.ply out.ply --crop -1,-1,-1", "expected six numbers"),
        ("convert in.ply out.ply --crop 0,0,0,1,1,nan", "expected six numbers"),
        ("convert in.ply out.ply --crop -1,1,-1,1,-1,1", "y runs from 1 down to -1"),
        ("convert in.ply out.ply --min-opacity 50", "--min-opacity: expected 0 to 1, got '50'"),
        ("convert in.ply out.ply --min-opacity nan", "--min-opacity: expected 0 to 1"),
        ("convert in.ply out.ply --crop 0 0 0 1 1 1", "expected six numbers in one word"),
        ("convert in.ply out.ply --crop -1 -1 -1 1 1 1", "the box of --crop is one word"),
        ("convert in.ply out.ply --crop 0 -inf 0 1 1 1", "the box of --crop is one word"),
        ("convert in.ply out.ply --degree 4", "--degree: expected 0 to 3"),
        (
            "convert in.ply out.spz --spz-axes-in rdf",
            "--spz-axes-in: is for an SPZ file, and in.ply is not one",
        ),
        ("convert in.ply out.ply --spz-axes-out rdf", "out.ply is not one"),
        ("convert in.ply", "OUT is missing: name the file to write after in.ply"),
        ("convert in.ply ./in.ply out.ply", "in.ply: is given twice"),
        ("convert in.ply gone.spz out.ply", "gone.spz: no such file"),
        ("convert in.ply out.ply --count many", "--count: expected a whole number such as 5000, 5k or 1.4M"),
        ("convert in.ply out.ply --crop-sphere 0,0,0", "--crop-sphere: expected four numbers in one word"),
        ("convert in.ply out.ply --crop-sphere 0,0,0,-1", "a finite radius above 0"),
        ("convert in.ply out.ply --crop-sphere 9,9,9,1", "(5 outside --crop-sphere)"),
        ("convert in.ply out.ply --scale 0", "--scale: expected greater than 0"),
        ("convert in.ply out.ply --scale nan", "--scale: expected a finite number"),
        ("convert in.ply out.ply --rotate 0 90 0", "--rotate: expected three numbers in one word"),
        ("convert in.ply out.ply --translate inf,0,0", "--translate: expected a finite number"),
        ("convert in.ply out.ply --frame world", "unknown frame 'world'"),
        ("info in.ply --set image.size=8x8", "--set: is for a scene"),
    ],
)
def test_bad_input_is_named_and_nothing_is_written(cli, cwd, row, command, message):
    before = Path("in.ply").read_bytes()
    outcome = cli(*command.split())
    assert outcome.code == 2
    assert message in outcome.err
    assert (list(cwd.iterdir()), Path("in.ply").read_bytes()) == ([cwd / "in.ply"], before)


@pytest.mark.parametrize(
    "command", ["convert in.ply out.spz", "convert in.ply b.ply out.glb --crop-sphere 0,0,0,9", "info in.ply"]
)
def test_splat_files_need_no_torch(root, row, command):
    write_splats(Path("b.ply"), random_splats(2, 1))
    modules = modules_after(root, *command.split(), "--json")
    assert '"count":' in modules
    assert "torch" not in modules


def test_a_scene_becomes_one_file_that_looks_the_same(cli, scene_file):
    scene = scene_file("""
camera: {position: [1, 2, 5], look_at: [0, 0, 0]}
objects:
  cloud: {type: gaussians3d, random: {count: 50}, up: z, transform: {scale: 0.7, translate: [1, 0, 0]}}
  grey: {type: gaussians3d, means: [0, 1, 0], colors: 0.4}
  shiny:
    type: gaussians3d
    means: [-1, 0, 0]
    scales: [[0.5, 0.1, 0.2]]
    colors: 0.5
    harmonics: [[[0.5, 0, 0], [0, 0.5, 0], [0, 0, 0.5]]]
    transform: {rotate: [20, 70, 40]}
""")
    assert cli("convert", scene, "all.ply", "--json").json["count"] == 52
    assert cli("render", scene, "-o", "scene.png").code == 0
    assert cli("render", "all.ply", "--set", "camera={position: [1, 2, 5], look_at: [0, 0, 0]}").code == 0
    assert_matches_golden(read_image(Path("out.png")).pixels, "scene.png")


def test_a_scene_of_another_type_is_refused(cli, root):
    done = cli("convert", root / "configs/blobs.yaml", "all.ply")
    assert done.code == 2 and "has the type gaussians2d" in done.err


@pytest.mark.parametrize(
    ("keys", "output", "warning"),
    [
        ("antialiased: true}", "a.ply", None),
        ("antialiased: true, blur: 0.1}", "a.splat", "cannot state `antialiased: true` or `blur: 0.1`"),
        (
            "blur: 0.1}, b: {type: gaussians3d, means: [[1, 0, 0], [2, 0, 0]]}",
            "a.ply",
            "1 splat(s) of a will",
        ),
        ("antialiased: true}", "a.spz", None),
        ("antialiased: true}, b: {type: gaussians3d, means: [1, 0, 0]}", "a.spz", "only some of the objects"),
        ("colors: 50}", "a.spz", "clips colours"),
        ("colors: 50}", "a.ply", None),
        ("colors: 1.2}", "a.splat", "clips colours to [0, 1] in 1 splat(s)"),
        ("colors: -0.5}", "a.splat", None),
    ],
)
def test_what_changes_the_look_is_warned_of(cli, scene_file, keys, output, warning):
    done = cli(
        "convert", scene_file(f"objects: {{a: {{type: gaussians3d, means: [0, 0, 0], {keys}}}"), output
    )
    assert done.code == 0
    assert warning in done.err if warning else not done.err


# Retransform files

MESH = """ply
format ascii 1.0
element vertex 3
property float x
property float y
property float z
element face 1
property list uchar int vertex_indices
end_header
0 0 0
1 0 0
0 1 2
3 0 1 2
"""


@pytest.mark.parametrize(
    "command", ["in.ply other.ply", "mesh.ply mesh.ply", "scene.yaml in.ply", "in.ply empty.spz"]
)
def test_nothing_is_replaced_without_overwrite(cli, cwd, row, command):
    write_splats(cwd / "other.ply", random_splats(2))
    (cwd / "mesh.ply").write_text(MESH)
    (cwd / "scene.yaml").write_text("objects: {a: {type: gaussians3d, file: in.ply, opacities: 0.3}}")
    (cwd / "empty.spz").touch()
    before = {path: path.read_bytes() for path in cwd.iterdir()}
    output = cwd / command.split()[1]
    refused = cli("convert", *command.split())
    assert (refused.code, "give --overwrite" in refused.err) == (2, True)
    assert {path: path.read_bytes() for path in cwd.iterdir()} == before
    assert cli("convert", *command.split(), "--overwrite").code == 0
    assert output.read_bytes() != before[output]


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("in.ply b.ply c.ply", "c.ply: is there already; if it is one more input, name the output after it"),
        ("in.ply b.ply b.ply --overwrite", "b.ply: the output would replace this input"),
        ("in.ply mesh.ply out.ply", "mesh.ply: is a point cloud, and in.ply holds splats"),
        ("mesh.ply out.ply --clean", "--clean: is for splats"),
        ("mesh.ply out.html", "is a point cloud, not splats"),
        ("scene.yaml out.ply --frame capture", "--frame capture needs a scene that has a `scene_to_capture`"),
    ],
)
def test_a_merge_or_an_option_that_cannot_work_loses_nothing(cli, cwd, row, command, message):
    for name in ("b.ply", "c.ply"):
        write_splats(cwd / name, random_splats(2))
    (cwd / "mesh.ply").write_text(MESH)
    (cwd / "scene.yaml").write_text("objects: {a: {type: gaussians3d, means: [0, 0, 0]}}")
    before = {path: path.read_bytes() for path in cwd.iterdir()}
    refused = cli("convert", *command.split())
    assert (refused.code, message in refused.err) == (2, True), refused.err
    assert {path: path.read_bytes() for path in cwd.iterdir()} == before


def test_the_text_counts_what_each_filter_dropped(cli, row):
    done = cli("convert", "in.ply", "out.ply", "--crop-sphere", "-0.1,2,-3,0.2", "--clean", "--count", "2")
    assert done.out.endswith("dropped 1 outside --crop-sphere, 1 invisible, 1 beyond --count\n")
    assert "finding floaters" in done.err


def test_a_loose_sog_is_an_input(cli, row):
    assert cli("convert", "in.ply", "a.sog").code == 0
    shutil.unpack_archive("a.sog", "loose", "zip")
    assert cli("convert", "loose", "a.sog", "out.ply", "--json").json["count"] == 10


# The coordinates of --crop

TWO = """
objects:
  a: {type: gaussians3d, means: [0, 1, 2], colors: red, up: %s, transform: {translate: [%d, 0, 0]}}
  b: {type: gaussians3d, means: [0, -1, -2], colors: lime}
"""


@pytest.mark.parametrize("source", ["two.yaml", "run", "run/model.safetensors"])
@pytest.mark.parametrize("transform", [("y", 0), ("z", 9)])
def test_a_scene_is_cropped_where_info_shows_its_splats(cli, cwd, source, transform):
    (cwd / "two.yaml").write_text(TWO % transform)
    save_scene(renderkit.load("two.yaml"), cwd / "run")
    assert cli("info", source, "--json").json["objects"]["a"]["bounds"] == [[0, 1, 2]] * 2
    assert cli("convert", source, "out.ply", "--crop", "-1,0,0,1,3,3").code == 0
    np.testing.assert_allclose(read_splats(cwd / "out.ply").colors, [[1, 0, 0]], atol=1e-6)


@pytest.mark.parametrize("given", [[], ["--spz-axes-in", "rub"], ["--spz-axes-in", "rdf"]])
@pytest.mark.parametrize("stored", ["rub", "rdf"])
def test_an_spz_is_cropped_where_info_shows_its_splats(cli, cwd, row, stored, given):
    write_splats(cwd / "in.spz", row, spz_axes=stored)
    low, high = cli("info", "in.spz", "--json").json["bounds"]
    box = ",".join(map(repr, [0.05, *low[1:], *high]))
    assert cli("convert", "in.spz", "out.ply", "--crop", box, *given, "--json").json["count"] == 2
    sign = -1 if given and given[1] != stored else 1
    assert read_splats(cwd / "out.ply").means[0, 1:].tolist() == [2 * sign, -3 * sign]


def test_a_cloud_is_cropped_where_info_shows_its_points(cli, cwd):
    (cwd / "mesh.ply").write_text(MESH)
    assert cli("info", "mesh.ply", "--json").json["bounds"] == [[0, 0, 0], [1, 1, 2]]
    assert cli("convert", "mesh.ply", "out.xyz", "--crop", "-1,0.5,1,1,1,2").code == 0
    assert np.loadtxt("out.xyz").tolist() == [0, 1, 2]


# What a file says about rendering it


@pytest.mark.parametrize("suffix", [".ply", ".compressed.ply", ".spz"])
@pytest.mark.parametrize(("antialiased", "blur"), [(True, 0.3), (True, 0.1), (False, 0.0)])
def test_the_filter_survives_a_run_and_each_format(cli, cwd, scene_file, suffix, antialiased, blur):
    block = f"{{type: gaussians3d, means: [0, 0, 0], antialiased: {antialiased}, blur: {blur}}}"
    save_scene(renderkit.load(scene_file(f"objects: {{a: {block}}}")), cwd / "run")
    assert cli("convert", "run/model.safetensors", f"a{suffix}").err == ""
    assert cli("convert", f"a{suffix}", "b.ply").err == ""
    spec = renderkit.load("b.ply").objects["model"].spec
    assert (spec.antialiased, spec.blur) == (antialiased, blur)


@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.parametrize("axis", ["z", "0.3 -0.9 0.2"])
def test_a_converted_file_stays_upright(cli, cwd, suffix, axis):
    splats = random_splats(6, 0 if suffix == ".splat" else 1)
    splats.harmonics[:] /= 2
    write_splats(cwd / "in.ply", splats)
    marked = (
        (cwd / "in.ply").read_bytes().replace(b"element", f"comment Vertical axis: {axis}\nelement".encode())
    )
    (cwd / "in.ply").write_bytes(marked)
    assert cli("convert", "in.ply", f"out{suffix}").err == ""
    camera = {"image.size": [32, 32], "camera.position": [2, 1, 4], "camera.look_at": [0, 0, 0]}
    before, after = (renderkit.load(name, overrides=camera).render() for name in ("in.ply", f"out{suffix}"))
    assert (after.color - before.color).abs().mean() < 0.006
