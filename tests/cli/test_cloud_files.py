from pathlib import Path

import numpy as np
import pytest

from renderkit.io.clouds import read_cloud
from renderkit.io.ply import open_ply
from tests.cli.test_commands import modules_after

BOUNDS = [[665187.125, 5648349.895035, -2.5], [665189.5, 5648351.000001, 7.0]]


@pytest.fixture
def scan(cwd):
    (cwd / "scan.csv").write_text(
        "X,Y,Z,R,G,B\n665187.125,5648349.895035,7,255,0,51\nnan,0,0,9,9,9\n665189.5,5648351.000001,-2.5,0,0,51\n"
    )
    return Path("scan.csv")


def test_info_describes_a_cloud_with_every_digit(cli, scan):
    assert cli("info", scan, "--json").json == {
        "kind": "cloud",
        "format": "csv",
        "count": 3,
        "bounds": BOUNDS,
        "not_finite": 1,
        "has_colors": True,
        "has_normals": False,
        "has_radii": False,
        "mean": pytest.approx([0.5, 0, 0.2]),
        "up": "y",
    }
    assert cli("info", scan).out.splitlines() == [
        "scan.csv: csv, 3 points, 1 with a NaN or infinite position",
        "bounds: (665187.125, 5648349.895035, -2.5) to (665189.5, 5648351.000001, 7.0)",
        "colours: mean (0.5, 0, 0.2)",
        "normals: no",
        "radii: no",
    ]


@pytest.mark.parametrize("encoding", ["ascii", "binary", "binary_compressed"])
def test_a_cloud_of_no_points_has_no_bounds(cli, encoding):
    Path("a.pcd").write_text(f"FIELDS x y z rgb\nPOINTS 0\nDATA {encoding}\n")
    assert "0 points\nbounds: -\n" in cli("info", "a.pcd").out
    assert "no points are left to write (it has none)" in cli("convert", "a.pcd", "a.ply").err


@pytest.mark.parametrize("name", ["ply", "xyz", "csv"])
def test_converting_keeps_every_digit_and_counts_what_it_drops(cli, scan, name):
    out = Path(f"new/out.{name}")
    done = cli("convert", scan, out, "--json")
    assert done.json == {
        "output": str(out),
        "format": name,
        "count": 2,
        "bytes": out.stat().st_size,
        "input_count": 3,
        "dropped": {"not_finite": 1, "crop": 0, "opacity": 0},
    }
    assert "skipped 1 point(s)" in done.err
    summary = cli("info", out, "--json").json
    assert (summary["kind"], summary["bounds"], summary["mean"]) == (
        "cloud",
        BOUNDS,
        pytest.approx([0.5, 0, 0.2]),
    )


def test_render_names_only_the_columns_that_could_show_and_convert_names_all(cli):
    Path("a.csv").write_text("x,y,z,class,alpha\n0,0,0,2,0.5\n1,1,1,6,1\n")
    rendered = cli("render", "a.csv", "--size", "8x8", "-o", "a.png")
    assert rendered.code == 0 and "1 column(s): 'alpha'" in rendered.err and "class" not in rendered.err
    assert "2 column(s): 'class', 'alpha'" in cli("convert", "a.csv", "a.ply").err


def test_a_crop_tells_map_coordinates_apart_and_may_replace_its_input(cli, scan):
    cli("convert", scan, "a.ply")
    done = cli("convert", "a.ply", "a.ply", "--overwrite", "--crop", "-inf,0,-9,inf,5648351,9")
    assert "1 point," in done.out and "dropped 1 outside --crop" in done.out
    assert read_cloud(Path("a.ply")).positions.tolist() == [[665187.125, 5648349.895035, 7]]


def test_single_precision_stays_single_and_meets_a_typed_bound(cli):
    points = np.float32([[0.1, 0, 0], [0.2, 0, 0]])
    Path("a.pcd").write_bytes(b"FIELDS x y z\nPOINTS 2\nDATA binary\n" + points.tobytes())
    assert cli("convert", "a.pcd", "a.ply", "--crop", "0,0,0,0.1,0,0").code == 0
    rows = open_ply(Path("a.ply")).read("vertex")["vertex"]
    assert (rows.dtype["x"], rows.tolist()) == (np.float32, [tuple(points[0])])


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("convert scan.csv a.spz", "is a point cloud, not splats"),
        ("convert scan.csv a.compressed.ply", "one of .ply, .xyz, .csv"),
        ("convert scan.csv a.las", "one of .ply, .xyz, .csv"),
        ("convert scan.csv a.ply --degree 0", "--degree: is for splats"),
        ("convert scan.csv a.ply --min-opacity 0.5", "--min-opacity: is for splats"),
        ("convert scan.csv a.ply --crop 0,0,0,1,1,1", "no points are left to write (1 not finite, 2 outside"),
        ("convert gone.xyz a.ply", "gone.xyz: no such file"),
        ("info gone.ply", "gone.ply: no such file"),
        ("info scan.csv --set image.size=8x8", "--set: is for a scene, not a point cloud"),
    ],
)
def test_bad_input_is_named_and_nothing_is_written(cli, cwd, scan, command, message):
    outcome = cli(*command.split())
    assert outcome.code == 2 and message in outcome.err
    assert list(cwd.iterdir()) == [cwd / scan]


@pytest.mark.parametrize("command", ["convert scan.csv out.ply", "info scan.csv"])
def test_clouds_need_neither_torch_nor_the_extra(root, scan, command):
    modules = modules_after(root, *command.split(), "--json")
    assert '"count":' in modules
    assert not {"torch", "laspy", "lzf"} & set(modules)


def test_a_scene_in_map_coordinates_shows_its_origin_and_its_size(cli, scene_file):
    positions = "[[500001.25, 5400001, 10], [500003.5, 5400002, 10]]"
    scene = scene_file(f"objects: {{a: {{type: points, positions: {positions}}}}}")
    assert cli("info", scene, "--json").json["objects"]["a"]["origin"] == [500001, 5400001, 10]
    assert "(500001.25, 5400001, 10) to (500003.5, 5400002, 10), stored from" in cli("info", scene).out
