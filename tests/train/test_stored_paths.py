"""A run stores paths as they were typed, and resumes with them."""

import os
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import renderkit
from renderkit.train.run.folder import RunFolder
from tests.captures import write_capture
from tests.train.test_run_folder import contents, ctrl_c

pytestmark = pytest.mark.usefixtures("target", "one_thread")

REFIT = ("fit", "first", "--set", "fit.target=photo.png", "--mask", "mask.png", "--steps", 30)


@pytest.fixture(autouse=True)
def first_run(target):
    renderkit.fit("photo.png", "first", steps=2, count=40)
    Image.fromarray(np.full((64, 96), 255, np.uint8)).save("mask.png")


@pytest.mark.slow
@pytest.mark.parametrize("elsewhere", [False, True])
def test_no_file_names_the_working_folder(cli, cwd, tmp_path_factory, at_step_10, elsewhere):
    run = tmp_path_factory.mktemp("runs") / "more" if elsewhere else Path("more")
    at_step_10(ctrl_c)
    flags = ("--set", "objects.picture.file=first/model.safetensors", "--timelapse-file", "fit.gif")
    assert cli(*REFIT, "-o", run, *flags).code == 130
    files = [*contents(run).values()]
    settings = cli("fit", "first", "-o", run, "--resume", "--json").json["settings"]
    assert (settings["target"], settings["mask"]) == ("photo.png", "mask.png")
    files += [*contents(run).values(), Path("fit.gif").read_bytes()]
    assert not any(cwd.name.encode() in content for content in files)
    assert Image.open("fit.gif").n_frames == 31


def test_nor_does_a_captures_run(cli, cwd, scene_file):
    write_capture()
    scene = scene_file("objects: {a: {type: points}}", "scenes/a.yaml")
    assert (
        cli("fit", scene, "--set", "fit.target=capture", "-o", "run", "--steps", 2, "--count", 99).code == 0
    )
    assert cli("fit", scene, "-o", "run", "--resume", "--json").json["settings"]["target"] == "capture"
    assert not any(cwd.name.encode() in content for content in contents().values())


def test_a_message_has_the_path_as_typed(cli):
    assert cli("fit", "first", "--set", "fit.target=gone.png").err == "error: gone.png: no such file\n"


def test_a_run_that_is_given_as_its_own_target_says_how_to_resume(cli):
    before = contents(Path("first"))
    result = cli("fit", "first", "-o", "first", "--resume")
    assert result.code == 2 and "name the photo, capture or scene that it began with" in result.err
    assert contents(Path("first")) == before


def test_a_run_resumes_from_another_working_folder(cli, at_step_10, monkeypatch):
    cli(*REFIT, "-o", "whole")
    at_step_10(ctrl_c)
    cli(*REFIT, "-o", "runs/more", "--timelapse-file", "fit.gif")
    monkeypatch.chdir("runs")
    Path("photo.png").write_text("another file of that name")
    summary = renderkit.fit("../first", "more", resume=True).summary
    assert summary["settings"]["target"] == "photo.png"
    assert contents("more")["model.safetensors"] == contents("../whole")["model.safetensors"]
    assert Image.open("../fit.gif").n_frames == 31 and not Path("fit.gif").exists()


def test_a_moved_run_resumes_with_its_video(cli, at_step_10):
    at_step_10(ctrl_c)
    cli(*REFIT, "-o", "runs/more", "--timelapse-file", "runs/more/fit.gif")
    shutil.move("runs/more", "moved")
    assert cli("fit", "first", "-o", "moved", "--resume").code == 0
    assert Image.open("moved/fit.gif").n_frames == 31 and not Path("runs/more").exists()


def test_a_checkpoint_with_absolute_paths_resumes_and_loses_them(cli, cwd, at_step_10):
    """As renderkit 0.1.0 left a run: with no manifest, and a note of the path of a video with no mark."""
    at_step_10(ctrl_c)
    cli(*REFIT, "-o", "run", "--timelapse-file", "fit.gif")
    folder = RunFolder(Path("run"))
    checkpoint = folder.read_checkpoint()
    options = checkpoint.options | {"fit.target": str(cwd / "photo.png"), "fit.mask": str(cwd / "mask.png")}
    folder.write_checkpoint(replace(checkpoint, options=options, timelapse=None, relative_paths=None))
    Path("run/.manifest.json").unlink()
    Path("run/.timelapse/video").write_text(str(cwd / "fit.gif"))
    Image.new("P", (4, 4)).save("fit.gif")
    assert cli("fit", "first", "-o", "run", "--resume").code == 0
    assert Image.open("fit.gif").n_frames == 31
    assert not any(cwd.name.encode() in content for content in contents().values())


@pytest.mark.parametrize("suffix", [".png", ".tif"])
def test_names_need_not_be_utf8(cli, at_step_10, suffix):
    name = os.fsdecode(b"caf\xe9")
    Image.open("photo.png").save(name + suffix)
    shutil.copy("mask.png", f"{name}.mask.png")
    at_step_10(ctrl_c)
    flags = ("--steps", 30, "--count", 40, "--mask", f"{name}.mask.png", "--timelapse-file", f"{name}.gif")
    assert cli("fit", name + suffix, *flags).code == 130
    summary = cli("fit", name + suffix, "--resume", "--json").json
    assert (summary["steps"], summary["settings"]["target"]) == (30, name + suffix)
    assert cli("render", f"runs/{name}").code == 0
    assert Path("out.png").read_bytes() == Path("runs", name, "render.png").read_bytes()


def test_a_path_beside_the_scene_may_have_backslashes():
    scene = renderkit.load("first", overrides={"objects.picture.file": r"first\model.safetensors"})
    assert len(scene.objects["picture"].means) == 40
