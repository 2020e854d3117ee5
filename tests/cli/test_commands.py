import json
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import renderkit
from renderkit.io.images.buffer import ImageBuffer
from renderkit.io.images.reader import read_image
from renderkit.io.images.writer import write_image

DOT = "image: {size: 32x20}\nobjects: {dot: {type: gaussians2d, means: [8, 8], scales: 2}}"


def modules_after(root, *arguments):
    """The words on stdout of a command in a new process, followed by the modules that it imported."""
    program = (
        "import sys; from renderkit.cli import main\ntry: main(sys.argv[1:])\nfinally: print(*sys.modules)"
    )
    program = f"import sys; sys.path.insert(0, {str(root)!r})\n{program}"
    return subprocess.run(
        [sys.executable, "-c", program, *arguments], capture_output=True, text=True
    ).stdout.split()


@pytest.mark.slow
@pytest.mark.parametrize(
    "command",
    [
        "schema",
        "render a.yaml --scale 0",
        "render bad.yaml",
        "render gone.ply --orbit 1",
        "fit gone.png",
        "info photo.png",
    ],
)
def test_input_errors_need_no_torch(root, scene_file, target, command):
    scene_file("objects: {a: {type: gaussians2d, mean: 1}, b: {type: gaussians3d, up: 1}}", "bad.yaml")
    modules = modules_after(root, *command.split())
    assert "renderkit.cli" in modules
    assert "torch" not in modules


def test_readers_are_imported_only_for_their_files(root, cwd):
    assert "renderkit.io.splats.dot_splat" not in modules_after(root, "render", "gone.yaml")
    (cwd / "one.splat").write_bytes(bytes(32))
    modules = modules_after(root, "info", "one.splat")
    assert "renderkit.io.splats.dot_splat" in modules
    assert not any("zstd" in name for name in modules if name.startswith(("renderkit", "backports")))


@pytest.mark.slow
def test_a_fit_does_not_import_dynamo(root, target):
    modules = modules_after(root, "fit", "photo.png", "--steps", "8", "--loss", "l1=1,ssim=1")
    assert "renderkit.train.run.curves" in modules
    assert "torch._dynamo" not in modules


@pytest.mark.parametrize(
    ("options", "shape"),
    [
        ([], (20, 32, 3)),
        (["--size", "50X7"], (7, 50, 3)),
        (["--scale", "0.5"], (10, 16, 3)),
        (["--scale", "1e-6"], (1, 1, 3)),
        (["--set", "image.background=transparent", "--set", "image.size=[9,5]"], (5, 9, 4)),
        (["--set", "objects.dot.colors=[0.5]"], (20, 32, 1)),
    ],
)
def test_render(cli, scene_file, options, shape):
    outcome = cli("render", scene_file(DOT), "-o", "new/folder/a.png", "--json", *options)
    assert (outcome.code, outcome.json["size"]) == (0, [shape[1], shape[0]])
    assert read_image(Path("new/folder/a.png")).pixels.shape == shape


def test_set_takes_a_bare_hex_color(cli, scene_file):
    cli("render", scene_file(DOT), "--set", "image.background=#ff0000")
    assert read_image(Path("out.png")).pixels[-1, -1].tolist() == [1, 0, 0]


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("render gone.yaml", "gone.yaml: no such file"),
        ("render ..", "no scene.yaml"),
        ("render photo.png", "is not a scene; `renderkit fit` makes a run of this"),
        ("render scene.yaml -o a.xyz", "the suffix picks the format"),
        ("render scene.yaml -o photo.png/a.png", "photo.png"),
        ("render scene.yaml -o a.jpg --set image.background=transparent", "JPEG has no alpha"),
        ("render scene.yaml --size 99999x99999", "out of range"),
        ("render scene.yaml --size big", "such as 1280x720"),
        ("render scene.yaml --scale nan", "expected a positive number"),
        ("render scene.yaml --scale inf", "expected a positive number"),
        ("render scene.yaml --scale 2 --size 8x8", "--scale: not allowed with --size"),
        ("render scene.yaml --scale 5000", "out of range"),
        ("render scene.yaml --set objects.dot.scale=2", "--set: objects.dot: unknown key 'scale'"),
        ("render scene.yaml --set objects.dot.means.7=2", "no index"),
        ("render scene.yaml --set oops", "expected KEY=VALUE"),
        ("render scene.yaml --device tpu", "expected auto, cpu, cuda"),
        ("render scene.yaml --set objects.dots.scales=2", "no object 'dots'; did you mean 'dot'"),
        ("render scene.yaml --set objects.dot.angles.0=2", "can be set by row"),
        ("fit photo.png --set fit.target=photo.png", "is for a scene"),
        ("fit photo.png -o result.png", "a run is a folder"),
        ("test scene.yaml --set fit.target=scene.png --golden . --update -q", "would replace an input"),
        ("fit gone.png", "gone.png: no such file"),
        ("fit scene.yaml", "needs `fit.target`"),
        ("fit photo.png --count 0", "--count: fit.count: must be greater than or equal to 1"),
        ("fit photo.png --steps many", "expected a whole number"),
        ("fit photo.png --time -1", "must be greater than 0"),
        ("fit photo.png --time nan", "must be a finite number"),
        ("fit photo.png --psnr inf", "must be a finite number"),
        ("fit photo.png --type gaussian2d", "did you mean 'gaussians2d'"),
        ("fit photo.png --loss l2=x", "expected a loss such as"),
        ("fit photo.png --mask scene.yaml", "is not a whole PNG"),
        ("fit photo.png --set image.size=8x8", "comes from the target"),
        ("fit photo.png -o photo.png", "a run is a folder"),
        ("fit photo.png -o .", "already holds scene.yaml"),
        ("fit photo.png --resume --overwrite", "not both"),
        ("test nowhere", "no such file or folder"),
        ("diff photo.png gone.png", "no such file"),
        ("info gone.png", "no such file"),
    ],
)
def test_bad_input_exits_with_2_and_writes_nothing(cli, cwd, scene_file, target, command, message):
    scene_file(DOT)
    outcome = cli(*command.split())
    assert (outcome.code, outcome.out) == (2, "")
    assert message in outcome.err
    assert sorted(path.name for path in cwd.iterdir()) == ["photo.png", "scene.yaml"]


def test_a_run_named_as_an_objects_file_points_to_its_model(cli, scene_file, target):
    renderkit.fit(target, "run", steps=1)
    outcome = cli("render", scene_file("objects: {a: {type: gaussians2d, file: run}}"))
    assert "run: is a run's folder; name its model.safetensors" in outcome.err
    assert cli("render", "scene.yaml", "--set", "objects.a.file=run/model.safetensors").code == 0


def test_a_missing_gpu_exits_with_3(cli, scene_file):
    outcome = cli("render", scene_file(DOT), "--device", "cuda:99")
    assert outcome.code == 3
    assert "cuda" in outcome.err.lower()


def test_running_out_of_memory_exits_with_3(cli, scene_file, monkeypatch):
    monkeypatch.setattr("renderkit.Scene.render", lambda *_, **__: torch.empty(2**60))
    outcome = cli("render", scene_file(DOT))
    assert (outcome.code, "out of memory" in outcome.err) == (3, True)


def test_names_from_files_cannot_drive_the_terminal(cli, scene_file):
    outcome = cli("render", scene_file('objects: {"\\e[2J": 1}'))
    assert "\\x1b[2J" in outcome.err
    assert "\x1b" not in outcome.err


def test_a_run_is_replaced_only_when_asked(cli, target):
    assert cli("fit", target, "--steps", 5).code == 0
    Path("runs/photo/notes.txt").write_text("mine")
    refused = cli("fit", target, "--steps", 6)
    assert (refused.code, "--overwrite" in refused.err) == (2, True)
    assert cli("fit", "runs/photo/render.png", "-o", "runs/photo", "--overwrite").code == 2
    assert cli("fit", target, "--overwrite", "--set", "fit.optimize=nothing").code == 2
    assert json.loads(Path("runs/photo/summary.json").read_text())["steps"] == 5
    assert cli("fit", target, "--steps", 6, "--overwrite", "--json").json["steps"] == 6
    assert Path("runs/photo/notes.txt").read_text() == "mine"


def test_a_run_is_refined_with_paths_from_the_working_folder(cli, target):
    first = cli("fit", target, "--steps", "1e1", "--count", "0.3k", "--json").json
    refined = cli(
        "fit", "runs/photo", "--set", "fit.target=photo.png", "-o", "more", "--steps", 100, "--json"
    ).json
    assert (refined["count"], refined["settings"]["objects"]["picture"]["opaque"]) == (300, True)
    assert refined["psnr"] > first["psnr"] + 3


def test_light_that_covers_nothing_survives_in_an_exr(cli, scene_file):
    cli(
        "render",
        scene_file(DOT),
        "-o",
        "a.exr",
        "--set",
        "image.background=transparent",
        "--set",
        "objects.dot.alphas=0",
    )
    assert read_image(Path("a.exr")).premultiply()[8, 8] == pytest.approx([0.94, 0.94, 0.94, 0], abs=0.01)


def test_colors_from_0_to_255_get_a_warning(cli, scene_file):
    with pytest.warns(UserWarning, match="divide by 255"):
        renderkit.load(scene_file(DOT), overrides={"objects.dot.colors": [255, 128, 0]})


def test_several_targets_get_a_run_each_and_a_bad_one_costs_no_other(cli, target):
    write_image(Path("photo.jpg"), read_image(target))
    shutil.copy(target, "other.png")
    Path("broken.png").write_bytes(target.read_bytes()[:500])
    outcome = cli(
        "fit", "photo.png", "broken.png", "photo.jpg", "other.png", "-o", "all", "--steps", 20, "--json"
    )
    assert outcome.code == 2
    assert re.search(r"broken\.png: the \w+ is truncated", outcome.err)
    assert [run["output"] for run in outcome.json["runs"] if "error" not in run] == [
        "all/photo-png",
        "all/photo-jpg",
        "all/other",
    ]
    assert Path("all/photo-png/render.png").read_bytes() == Path("all/other/render.png").read_bytes()


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_ctrl_c_saves_and_exits_with_130(root, target, cwd, number):
    command = [sys.executable, "-m", "renderkit", "fit", target, "-o", cwd / "run", "--steps", "100M"]
    with subprocess.Popen(command, cwd=root, stderr=subprocess.PIPE, text=True) as process:
        assert "step 1 " in process.stderr.readline()
        process.send_signal(number)
        assert "--resume" in process.stderr.read()
    assert process.returncode == 130
    assert json.loads(Path("run/summary.json").read_text())["stopped"] == "interrupted"


def test_info_on_an_image_covers_its_finite_values(cli):
    write_image(Path("a.exr"), ImageBuffer(np.float32([[[1], [np.nan], [4]]])))
    summary = cli("info", "a.exr", "--json").json
    assert (summary["size"], summary["mean"], summary["max"]) == ([3, 1], [2.5], [4])


def test_info_on_a_scene(cli, scene_file):
    summary = cli("info", scene_file(DOT), "--set", "objects.dot.means=[[1, 8], [5, 2]]", "--json").json
    assert (summary["count"], summary["bounds"]) == (2, [[1, 2], [5, 8]])
    assert summary["parameters"]["objects.dot.means"] == {"shape": [2, 2], "min": 1, "mean": 4, "max": 8}
    assert "objects.dot.scales  1x2" in cli("info", "scene.yaml").out


def test_the_schema_accepts_the_examples_and_no_unknown_key(cli, root):
    jsonschema, yaml = pytest.importorskip("jsonschema"), pytest.importorskip("yaml")
    validator = jsonschema.Draft202012Validator(cli("schema").json)
    for path in (root / "configs").glob("*.yaml"):
        validator.validate(yaml.safe_load(path.read_text()))
    assert validator.is_valid(yaml.safe_load(DOT))
    assert not validator.is_valid(yaml.safe_load(DOT.replace("scales", "scale")))


def test_doctor_tries_each_device(cli, device):
    outcome = cli("doctor", "--json")
    assert outcome.code == 0
    assert outcome.json["devices"][device if device == "cpu" else "cuda:0"]["problem"] is None


def test_a_run_is_named_after_a_link_not_after_what_it_points_to(cli, target):
    Path("holiday.png").symlink_to(target)
    assert cli("fit", "holiday.png", "--steps", 2, "--json").json["output"] == "runs/holiday"


def test_a_nan_under_no_alpha_is_skipped_too(cwd):
    pixels = np.full((8, 8, 4), 0.5, np.float32)
    pixels[2, 2] = np.nan, 0, 0, 0
    write_image(cwd / "a.exr", ImageBuffer.from_premultiplied(pixels, is_float=True))
    with pytest.warns(UserWarning, match="skipped 1 pixel"):
        assert renderkit.fit("a.exr", steps=100).summary["fit_psnr"] > 40
