"""`fit --geometry` and `mesh`, against a capture of known shapes."""

import json
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import trimesh
from PIL import Image

import renderkit
from renderkit.ops.native import why_no_cuda
from renderkit.scene.module import get_background
from tests import shapes
from tests.captures import photo_name
from tests.cli.test_commands import modules_after

pytestmark = pytest.mark.slow

BALLS = """objects:
  a: {type: spheres, positions: [[0, 0, 0], [0, 1.2, 0]], radii: [1, 0.5], colors: [red, '#4080c0'],
      shading: flat}
"""
COARSE = {"voxel_size": 0.015}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """A default fit with `--geometry`."""
    folder = tmp_path_factory.mktemp("mesh")
    renderkit.fit(
        shapes.write_capture(folder / "scan"),
        folder / "run",
        geometry=True,
        device="cpu" if why_no_cuda() else "cuda",
    )
    return folder / "run"


def load(path):
    return trimesh.load(path, force="mesh", process=False)


def face_colors(mesh):
    if mesh.visual.kind != "texture":
        return mesh.visual.vertex_colors[mesh.faces, :3].mean(1) / 255
    material = mesh.visual.material
    image = np.asarray((getattr(material, "baseColorTexture", None) or material.image).convert("RGB"))
    columns, rows = ((mesh.visual.uv[mesh.faces].mean(1) * (1, -1) + (0, 1)) * len(image)).astype(int).T
    return image[rows, columns] / 255


def test_the_mesh_is_within_a_pixel_and_ten_degrees_of_the_truth(run, cwd, device):
    summary = renderkit.mesh(run, "a.ply", frame="capture", device=device)
    mesh = load("a.ply")
    errors = shapes.mesh_errors(mesh)
    assert errors.accuracy < 1 and errors.completeness < 1 and errors.normals < 10
    assert summary["faces"] == len(mesh.faces) and summary["geometry"] and summary["views"] == 35
    # The plate is there on both sides, and has not swollen.
    center, half, angle = shapes.PLATE
    local = (mesh.vertices - center) @ shapes.turn(angle)
    sides = local[(np.abs(local) < [0.8 * half[0], 0.15, 0.7 * half[2]]).all(1), 1]
    assert (
        0.4 < (sides > np.median(sides)).mean() < 0.6
        and np.ptp(np.quantile(sides, [0.25, 0.75])) < 2.5 * shapes.footprint()
    )


@pytest.mark.parametrize("name", ["a.glb", "a.ply", "my scan #1.OBJ"])
def test_trimesh_opens_each_format_upright_with_outward_faces_and_true_colours(run, cli, device, name):
    outcome = cli("mesh", run, "-o", name, "--faces", "20k", "--device", device, "--json")
    assert outcome.code == 0 and "--geometry" not in outcome.err and "rendering depth" in outcome.err
    mesh, summary = load(name), outcome.json
    assert 19_000 < len(mesh.faces) == summary["faces"] <= 20_000
    assert sorted(summary["files"]) == sorted(path.name for path in Path().iterdir())
    assert (mesh.visual.kind == "texture") == (name != "a.ply") == bool(summary["texture_size"])
    floor = mesh.triangles_center[:, 1] < np.quantile(mesh.triangles_center[:, 1], 0.05) + 0.005
    assert np.average(mesh.face_normals[floor, 1], weights=mesh.area_faces[floor]) > 0.98
    assert (mesh.vertex_normals[mesh.faces].mean(1) * mesh.face_normals).sum(1).mean() > 0.9
    mesh.apply_transform(renderkit.load(run).scene_to_capture)
    distances, normals = shapes.nearest_surface(mesh.triangles_center)
    assert np.average((normals * mesh.face_normals).sum(1) > 0, weights=mesh.area_faces) > 0.97
    assert np.median(distances) < shapes.footprint()
    errors = np.abs(face_colors(mesh) - shapes.colors(mesh.triangles_center)).mean(1)
    assert np.average(errors, weights=mesh.area_faces) < (0.06 if name == "a.ply" else 0.04)


def test_very_few_faces_still_show_the_shapes(run, cwd):
    renderkit.mesh(run, "a.ply", faces=300, frame="capture")
    mesh = load("a.ply")
    assert len(mesh.faces) <= 300 and shapes.mesh_errors(mesh).completeness < 2.5


def test_a_crop_bounds_the_mesh_and_may_be_open(run, cwd):
    renderkit.mesh(run, "a.ply", crop=[0, -np.inf, -0.1, np.inf, np.inf, 0.2], **COARSE)
    low, high = load("a.ply").bounds
    assert 0 <= low[0] < 0.02 and -0.1 <= low[2] < -0.08 and 0.18 < high[2] <= 0.2 and high[0] > 0.3


def test_a_generous_crop_keeps_the_voxels_fine(run, cwd):
    summary = renderkit.mesh(run, "a.ply", crop=[-1e6] * 3 + [1e6] * 3, frame="capture")
    assert summary["voxel_size"] < 0.01 and shapes.mesh_errors(load("a.ply")).completeness < 1


@pytest.mark.parametrize(
    ("mode", "options", "backdrop"),
    [("RGB", [], "#ffffff"), ("RGB", ["--keep-backdrop"], None), ("RGBA", [], None)],
)
def test_a_flat_backdrop_is_left_out_unless_the_photos_have_alpha(cli, mode, options, backdrop):
    """The model is a red ball on a white floor, which reaches the borders."""
    for path in (shapes.write_capture("scan", views=16) / "images").iterdir():
        image = Image.open(path).convert(mode)
        image.putpixel((0, 0), 0)
        image.save(path)
    balls = {
        "type": "spheres",
        "positions": [shapes.BALL_CENTER.tolist(), [0, 0, -30]],
        "radii": [shapes.BALL_RADIUS, 30],
        "colors": ["red", "white"],
        "shading": "flat",
    }
    fit = {"target": "scan", "optimize": "*.radii", "steps": 1, "lr": {"radii": 1e-9}}
    Path("true.yaml").write_text(json.dumps({"objects": {"a": balls}, "fit": fit}))
    renderkit.fit("true.yaml", "run")
    summary = cli("mesh", "run", "-o", "a.ply", "--frame", "capture", "--json", *options).json
    assert summary["backdrop"] == backdrop and (off_the_ball("a.ply") < 0.01) == bool(backdrop)


@pytest.fixture
def masked_run(cwd):
    """A run of one step, whose model is the true floor and ball. Its masks show only the ball."""
    shapes.write_capture("scan", views=16)
    Path("scan/masks").mkdir()
    for index, viewmat in enumerate(shapes.viewmats(16)):
        on_ball = (
            np.linalg.norm(shapes.trace(viewmat).points - shapes.BALL_CENTER, axis=2)
            < shapes.BALL_RADIUS + 1e-6
        )
        Image.fromarray(on_ball).save(f"scan/masks/{photo_name(index)}")
    balls = {
        "type": "spheres",
        "positions": [shapes.BALL_CENTER.tolist(), [0, 0, -30]],
        "radii": [shapes.BALL_RADIUS, 30],
    }
    Path("true.yaml").write_text(
        json.dumps({"objects": {"a": balls}, "fit": {"target": "scan", "optimize": "*.colors", "steps": 1}})
    )
    renderkit.fit("true.yaml", "run")
    return Path("run")


def off_the_ball(path):
    return (
        np.abs(np.linalg.norm(load(path).vertices - shapes.BALL_CENTER, axis=1) - shapes.BALL_RADIUS) > 0.05
    ).mean()


def test_masks_are_honoured_and_a_capture_that_has_moved_can_be_named(masked_run, cli):
    command = "mesh", masked_run, "-o", "a.ply", "--frame", "capture", "--overwrite", "--json"
    outcome = cli(*command)
    assert outcome.json["masks"] == 14 and off_the_ball("a.ply") < 0.01
    assert "was fitted without --geometry" in outcome.err and not outcome.json["geometry"]
    shutil.move("scan", "moved")
    assert (
        "its masks are not honoured; name it with --capture" in cli(*command).err
        and off_the_ball("a.ply") > 0.5
    )
    assert cli(*command, "--capture", "moved").json["masks"] == 14 and off_the_ball("a.ply") < 0.01


def test_the_capture_is_found_from_another_working_folder(cwd, monkeypatch):
    shapes.write_capture("scan", views=16)
    Path("scan/masks").mkdir()
    Image.new("L", shapes.SIZE, 255).save(f"scan/masks/{photo_name(1)}")
    renderkit.fit("scan", "run", steps=60, count=3000)
    monkeypatch.chdir("scan/images")
    assert renderkit.mesh(cwd / "run", cwd / "a.ply")["masks"] == 1


def test_map_coordinates_keep_their_detail(masked_run):
    renderkit.mesh(masked_run, "near.ply", frame="capture")
    scene, cameras = renderkit.load(masked_run), json.loads((masked_run / "cameras.json").read_text())
    shift = np.eye(4)
    shift[:3, 3] = 4e5, 5e6, 300
    scene.scene_to_capture = shift @ scene.scene_to_capture
    scene.save(masked_run / "model.safetensors", overwrite=True)
    for camera in cameras["cameras"]:
        camera["viewmat"] = (camera["viewmat"] @ np.linalg.inv(shift)).tolist()
    (masked_run / "cameras.json").write_text(json.dumps(cameras))
    with pytest.warns(UserWarning, match="positions count from"):
        origin = renderkit.mesh(masked_run, "far.ply", frame="capture")["origin"]
    assert load("far.ply").bounds + origin - shift[:3, 3] == pytest.approx(load("near.ply").bounds, abs=0.01)


@pytest.mark.parametrize("name", ["a.ply", "a.glb", "a.obj"])
def test_a_scene_with_no_cameras_is_seen_from_all_around_and_may_have_vertex_colours(
    scene_file, monkeypatch, name
):
    monkeypatch.setattr("renderkit.reconstruct.run_cameras._SURROUNDING_SIDE", 96)
    summary = renderkit.mesh(scene_file(BALLS), name, texture_size=0)
    mesh = load(name)
    assert summary["files"] == [name] and not summary["from_photos"] and mesh.is_watertight
    assert mesh.bounds == pytest.approx(np.array([[-1, -1, -1], [1, 1.7, 1]]), abs=0.03) and mesh.volume > 4
    colors = mesh.visual.vertex_attributes["color"] if name == "a.glb" else mesh.visual.vertex_colors
    expected = (0.0513, 0.2159, 0.5271) if name == "a.glb" else (0x40, 0x80, 0xC0)  # glTF's are linear
    assert colors[mesh.vertices[:, 1].argmax(), :3] == pytest.approx(expected, rel=0.01)


@pytest.mark.parametrize(
    ("arguments", "problem"),
    [
        ("-o a.stl", "a.stl: a mesh is a .glb, .ply or .obj file"),
        ("-o a.ply --faces 0", "--faces: "),
        ("-o a.ply --texture-size 512", "--texture-size: is for a .glb or an .obj"),
        ("-o a.glb --texture-size 8", "--texture-size: expected at least 64"),
        ("-o a.glb --texture-size 100000", "--texture-size: expected less than or equal to 8192"),
        ("-o a.ply --crop 1,2,3", "--crop: expected six numbers"),
        ("-o a.ply --crop 5,5,5,6,6,6", "--crop: holds no surface; the subject lies within -0."),
        ("-o a.ply --voxel-size 1e-9", "--voxel-size: is finer than the photos can tell"),
        ("-o a.ply --voxel-size 50", "its views agree on no surface; give a smaller --voxel-size"),
        ("-o a.ply --capture nowhere", "nowhere: is not a capture"),
    ],
)
def test_wrong_options_are_named_and_write_nothing(run, cli, arguments, problem):
    outcome = cli("mesh", run, *arguments.split())
    assert outcome.code == 2 and problem in outcome.err and not any(Path().iterdir())


def test_inputs_with_no_surface_are_named(run, cli, root, scene_file):
    haze = scene_file("objects: {a: {type: gaussians3d, means: [0, 0, 0], opacities: 0.1}}")
    for source, problem in (
        (run.parent / "scan", "has not been trained"),
        (root / "configs/stars.yaml", "is 2D"),
        (haze, "shows no opaque surface"),
    ):
        outcome = cli("mesh", source, "-o", "a.ply")
        assert outcome.code == 2 and problem in outcome.err
    assert (
        "needs a scene that has a `scene_to_capture`"
        in cli("mesh", haze, "-o", "a.ply", "--frame", "capture").err
    )


@pytest.mark.parametrize("existing", ["a.obj", "a.mtl", "a.texture.png"])
def test_no_file_is_replaced_without_overwrite(run, cli, existing):
    Path(existing).write_text("mine")
    command = "mesh", run, "-o", "a.obj", "--voxel-size", 0.02, "--texture-size", 128
    assert f"{existing}: is there already; give --overwrite" in cli(*command).err
    assert [path.read_text() for path in Path().iterdir()] == ["mine"]
    assert cli(*command, "--overwrite").code == 0 and Path(existing).read_bytes() != b"mine"


def test_a_runs_own_files_are_never_replaced(run, cli):
    outcome = cli("mesh", run, "-o", run / "splats.ply", "--overwrite")
    assert outcome.code == 2 and "would replace this input" in outcome.err


def test_wrong_input_is_refused_before_torch_is_imported(cwd, root):
    modules = modules_after(root, "mesh", "missing", "-o", "a.glb")
    assert "renderkit.meshing" in modules and "torch" not in modules


def test_a_missing_library_is_named_with_its_extra(run, cli, monkeypatch):
    monkeypatch.setitem(sys.modules, "xatlas", None)
    outcome = cli("mesh", run, "-o", "a.glb")
    assert outcome.code == 3 and "pip install 'renderkit[mesh]'" in outcome.err


def test_geometry_resumes_to_the_same_bits_and_is_part_of_the_runs_settings(run, cli):
    scan, options = run.parent / "scan", {"steps": 40, "count": 3000, "max_side": 64, "device": "cpu"}

    def stop(trainer, progress):
        if progress.step == 20:
            trainer.stop()

    renderkit.fit(scan, "whole", geometry=True, **options)
    renderkit.fit(scan, "cut", geometry=True, callbacks=[stop], **options)
    assert (
        "geometry.start 0.2, not 0.5"
        in cli("fit", scan, "-o", "cut", "--resume", "--set", "fit.geometry.start=0.5").err
    )
    assert cli("fit", scan, "-o", "cut", "--resume", "--device", "cpu").code == 0
    assert Path("cut/model.safetensors").read_bytes() == Path("whole/model.safetensors").read_bytes()


def test_a_flat_backdrop_becomes_the_background_of_a_fit_for_geometry(cwd):
    shapes.write_capture("scan", views=16)
    for path in Path("scan/images").iterdir():
        pixels = np.array(Image.open(path))
        Image.fromarray(np.where(pixels.any(2, keepdims=True), pixels, np.uint8([153, 204, 255]))).save(path)
    for options, color in (
        ({"geometry": True}, [0.6, 0.8, 1]),
        ({}, [0]),
        ({"geometry": True, "overrides": {"image.background": "red"}}, [1, 0, 0]),
    ):
        assert get_background(renderkit.fit("scan", steps=1, count=3000, **options).scene) == pytest.approx(
            color
        )


def test_geometry_takes_its_weights_from_set_and_is_for_gaussians_on_a_capture(run, cli, target):
    scan = run.parent / "scan"
    outcome = cli(
        "fit", scan, "--geometry", "--set", "fit.geometry.flatness=3", "--steps", 1, "--count", 3000, "--json"
    )
    assert outcome.json["settings"]["geometry"]["flatness"] == 3
    assert (
        "--geometry: fit.geometry: is for gaussians3d, not points"
        in cli("fit", scan, "-o", "b", "--geometry", "--type", "points").err
    )
    assert "is for a capture, and this target is an image" in cli("fit", target, "--geometry").err


def test_a_scene_object_is_refused_with_advice(scene_file):
    with pytest.raises(ValueError, match="run: expected a path, got a Scene; save a scene first"):
        renderkit.mesh(renderkit.load(scene_file(BALLS)), "a.ply")
