"""What a fit may do to the files in its folder."""

import errno
import json
import shutil
import signal
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import renderkit
from renderkit.errors import InputError
from renderkit.io.images.buffer import ImageBuffer
from renderkit.io.images.writer import write_image
from renderkit.io.tensors import read_tensors, write_tensors
from renderkit.train import runner
from renderkit.train.backend import Backend
from renderkit.train.run.folder import PENDING, RunFolder, fit_is_running
from tests.captures import write_capture
from tests.sample_images import photo
from tests.stored.test_version1 import STORED

pytestmark = pytest.mark.usefixtures("target", "one_thread")

FIT = ("fit", "photo.png", "--device", "cpu", "-o", "run")
OLD, NEW = (*FIT, "--count", 40, "--steps", 5), (*FIT, "--count", 60, "--steps", 30)
RESUME = (*FIT, "--resume")
CHECKPOINT = Path("run/checkpoint.safetensors")


def contents(folder="run", *, hidden=True):
    files = {path.relative_to(folder): path for path in Path(folder).rglob("*") if path.is_file()}
    return {str(name): path.read_bytes() for name, path in files.items() if hidden or str(name)[0] != "."}


def summary():
    return json.loads(Path("run/summary.json").read_text())


def ctrl_c():
    signal.raise_signal(signal.SIGINT)


@pytest.mark.parametrize(
    "flags", [("--set", "fit.optimize=nothing"), ("--type", "hashgrid", "--set", "objects.picture.levels=0")]
)
def test_a_refused_scene_costs_no_run(cli, flags):
    cli(*OLD)
    before = contents()
    assert cli(*NEW, "--overwrite", *flags).code == 2
    assert contents() == before


def test_a_scene_that_is_refused_at_its_first_step_costs_no_run(cli, monkeypatch):
    def refuse(*_):
        raise InputError("too large")

    cli(*OLD)
    before = contents()
    monkeypatch.setattr(Backend, "advance", refuse)
    assert cli(*NEW, "--overwrite").code == 2
    assert contents() == before and not Path("run", PENDING).exists()


def test_a_disk_that_fills_at_any_file_costs_no_run(cli, monkeypatch):
    cli(*OLD)
    before, touch, room = contents(hidden=False), Path.touch, [0]

    def filling(path, mode):
        room[0] -= 1
        if room[0] < 0:
            raise OSError(errno.ENOSPC, "No space left on device")
        touch(path, mode)

    monkeypatch.setattr(Path, "touch", filling)
    for files in range(20):
        room[0] = files
        if (outcome := cli(*NEW, "--overwrite")).code == 0:
            break
        assert outcome.code == 3 and "run keeps the earlier run" in outcome.err
        assert contents(hidden=False) == before
    assert files >= 9 and summary()["steps"] == 30


def test_a_kill_at_any_moment_leaves_a_whole_run_and_resumes(cli, monkeypatch):
    cli(*OLD)
    old, replace, states = contents(hidden=False), Path.replace, []

    def copying(path, to):
        states.append(contents())
        return replace(path, to)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", copying)
        patch.setattr(runner, "background_pool", lambda _: nullcontext(lambda job: job()))
        cli(*NEW, "--overwrite")
    new = contents()
    for state in states:
        shutil.rmtree("run")
        for name, content in state.items():
            Path("run", name).parent.mkdir(parents=True, exist_ok=True)
            Path("run", name).write_bytes(content)
        if f"{PENDING}/.manifest.json" not in state:
            assert contents(hidden=False) == old
        began = RunFolder(Path("run")).is_replacing or f"{PENDING}/.manifest.json" in state
        assert cli(*RESUME).code == 0
        assert contents()["model.safetensors"] == (new if began else old)["model.safetensors"]
        assert not began or contents().keys() == new.keys()


def test_an_interrupted_replacement_waits_beside_the_old_run(cli, at_step_10):
    cli(*NEW, "-o", "whole")
    cli(*OLD, "--timelapse-file", "fit.gif")
    before, video = contents(hidden=False), Path("fit.gif").read_bytes()
    at_step_10(ctrl_c)
    outcome = cli(*NEW, "--overwrite", "--timelapse-file", "fit.gif")
    assert outcome.code == 130 and "run keeps the earlier run; --resume" in outcome.err
    assert contents(hidden=False) == before and Path("fit.gif").read_bytes() == video
    assert f"--resume to go on with the fit in {PENDING}, which will replace it" in cli(*NEW).err
    assert renderkit.load(f"run/{PENDING}").size == (96, 64)
    assert cli(*RESUME).code == 0
    assert contents()["model.safetensors"] == contents("whole")["model.safetensors"]
    assert contents().keys() == contents("whole").keys() and Image.open("fit.gif").n_frames == 31


def test_resuming_a_finished_run_changes_nothing(cli):
    first = cli(*OLD, "--json").json
    with Path("run/scene.yaml").open("a") as scene:
        scene.write("# my edit\n")
    Path("holiday.gif").write_text("mine")
    Path("run").chmod(0o555)
    before, times = contents(), [path.stat().st_mtime_ns for path in (Path("run"), CHECKPOINT)]
    assert cli(*RESUME, "--json").json == first
    assert "holiday.gif: not made" in cli(*RESUME, "--timelapse-file", "holiday.gif").err
    assert contents() == before and Path("holiday.gif").read_text() == "mine"
    assert [path.stat().st_mtime_ns for path in (Path("run"), CHECKPOINT)] == times


def test_an_exact_run_resumes_as_exact(cli):
    write_image(Path("photo.png"), ImageBuffer(np.zeros((8, 8, 3), np.float32)))
    assert "exact" in cli(*OLD).out and "exact" in cli(*RESUME).out


def test_going_on_erases_no_edit(cli, at_step_10):
    at_step_10(ctrl_c)
    cli(*NEW)
    Path("run/scene.yaml").write_text("my edit")
    before = contents()
    assert "run/scene.yaml: was changed after the run wrote it" in cli(*RESUME).err
    assert contents() == before
    Path("run/scene.yaml").rename("mine.yaml")
    assert cli(*RESUME, "--json").json["steps"] == 30


def test_nor_in_a_run_with_no_manifest():
    shutil.copytree(STORED / "run", "run")
    with Path("run/scene.yaml").open("a") as scene:
        scene.write("# my edit\n")
    before = contents()
    assert renderkit.fit(STORED / "target.png", "run", resume=True).summary["steps"] == 100
    with pytest.raises(ValueError, match="was changed after the run wrote it"):
        renderkit.fit(STORED / "target.png", "run", resume=True, psnr=200)
    assert contents() == before


def test_a_resumed_timelapse_replaces_only_its_own_video(cli, at_step_10):
    cli(*OLD, "-o", "other", "--timelapse-file", "other.gif")
    at_step_10(ctrl_c)
    cli(*NEW, "--timelapse-file", "fit.gif")
    Path("fit.gif").rename("holiday.gif")
    Path("fit.gif").write_text("mine")
    other = Path("other.gif").read_bytes()
    for flags in ((), ("--timelapse-file", "other.gif"), ("-o", "fresh", "--timelapse-file", "fit.gif")):
        outcome = cli(*RESUME, *flags)
        assert outcome.code == 2 and ".gif: is there already" in outcome.err
    assert (Path("fit.gif").read_text(), Path("other.gif").read_bytes()) == ("mine", other)
    Path("holiday.gif").replace("fit.gif")
    assert cli(*RESUME).code == 0 and Image.open("fit.gif").n_frames == 31


@pytest.mark.parametrize("flags", [(), ("--overwrite",), ("--resume",)])
@pytest.mark.parametrize("name", ["scene.yaml", "summary.json", "render.png", "log.jsonl", ".live/mine"])
def test_a_users_file_under_a_runs_name_is_refused(cli, name, flags):
    Path("run", name).parent.mkdir(parents=True)
    Path("run", name).write_text("mine")
    outcome = cli(*OLD, *flags)
    assert outcome.code == 2 and "which is not part of a run" in outcome.err
    assert contents() == {name: b"mine"}
    with pytest.raises(ValueError, match="which is not part of a run"):
        renderkit.fit("photo.png", "run", overwrite=True)


def test_a_file_that_appears_during_the_fit_is_kept_and_costs_no_steps(cli, at_step_10):
    at_step_10(lambda: Path("run/render.png").write_text("mine"))
    assert cli(*NEW).code == 2 and Path("run/render.png").read_text() == "mine"
    assert RunFolder(Path("run")).read_checkpoint().finished == "steps"
    Path("run/render.png").unlink()
    assert cli(*RESUME).code == 0 and summary()["steps"] == 30


def test_overwrite_removes_the_old_runs_files_and_no_others(cli):
    write_capture()
    assert cli("fit", "capture", "-o", "run", "--steps", 2, "--count", 200).code == 0
    mine = dict.fromkeys(["timelapse.mp4", "render.exr", "splats.ply", "views/my.compare.png"], b"mine")
    for name, content in mine.items():
        Path("run", name).write_bytes(content)
    assert cli(*OLD, "--overwrite").code == cli(*OLD, "-o", "plain").code == 0
    assert contents().keys() == contents("plain").keys() | mine.keys()
    assert contents().items() >= mine.items()


def test_a_runs_files_keep_their_modes_and_a_protected_one_refuses_the_fit(cli):
    cli(*OLD)
    for path in Path("run").iterdir():
        path.chmod(0o600)
    assert cli(*NEW, "--overwrite").code == 0
    assert {path.stat().st_mode & 0o777 for path in Path("run").iterdir()} == {0o600}
    Path("run/model.safetensors").chmod(0o444)
    before = contents()
    assert "run/model.safetensors: is write-protected" in cli(*OLD, "--overwrite").err
    assert contents() == before


def test_a_link_in_a_run_costs_the_linked_file_nothing(cli, at_step_10):
    at_step_10(ctrl_c)
    cli(*NEW)
    for name in ("log.jsonl", "model.safetensors", "checkpoint.safetensors"):
        Path("run", name).rename(name)
        Path("run", name).symlink_to(f"../{name}")
    before = Path("log.jsonl").read_bytes(), Path("checkpoint.safetensors").read_bytes()
    assert cli(*RESUME).code == 0
    assert (Path("log.jsonl").read_bytes(), Path("checkpoint.safetensors").read_bytes()) == before


def test_a_run_with_no_manifest_is_replaced_whole(cli):
    shutil.copytree(STORED / "run", "run")
    assert cli(*OLD, "--overwrite").code == 0 and summary()["count"] == 40


@pytest.mark.parametrize("stored", [False, True])
def test_a_checkpoint_with_zeroed_values_is_refused(cli, stored):
    if stored:
        shutil.copytree(STORED / "run", "run")
    else:
        cli(*OLD)
    data = CHECKPOINT.read_bytes()
    start = 8 + int.from_bytes(data[:8], "little")
    CHECKPOINT.write_bytes(data[:start] + bytes(len(data) - start))
    before = contents()
    outcome = cli(*RESUME)
    assert outcome.code == 2 and f"{CHECKPOINT}: is damaged" in outcome.err
    assert contents() == before
    assert cli(*OLD, "--overwrite").code == 0


def test_one_changed_value_of_any_array_is_found(cli):
    cli(*OLD)
    state, header = read_tensors(CHECKPOINT, "checkpoint")
    for name, array in state.items():
        changed = array.copy()
        changed.reshape(-1).view(np.uint8)[-1] ^= 1
        write_tensors(CHECKPOINT, {**state, name: changed}, "checkpoint", header)
        with pytest.raises(ValueError, match="is damaged"):
            RunFolder(Path("run")).read_checkpoint()


def test_a_batch_spares_a_run_that_was_finished_after_it_began(cli, at_step_10):
    write_image(Path("q.png"), ImageBuffer(photo(seed=1)))
    at_step_10(lambda: renderkit.fit("q.png", "r/q", steps=3, count=20))
    outcome = cli("fit", "photo.png", "q.png", "-o", "r", "--steps", 20, "--count", 40)
    assert outcome.code == 2 and "r/q: already holds summary.json" in outcome.err
    assert json.loads(Path("r/q/summary.json").read_text())["steps"] == 3


def test_a_resume_spares_what_another_fit_wrote_while_it_loaded(cli, at_step_10, monkeypatch):
    at_step_10(ctrl_c)
    cli(*NEW)
    load = runner.set_up

    def overtaken(*arguments, **options):
        monkeypatch.setattr(runner, "set_up", load)
        renderkit.fit("photo.png", "run", steps=3, count=20, overwrite=True)
        return load(*arguments, **options)

    monkeypatch.setattr(runner, "set_up", overtaken)
    assert "another fit has just written there" in cli(*RESUME).err
    assert summary()["steps"] == 3


def test_a_running_fit_is_told_from_a_killed_one(cli, at_step_10):
    seen = []
    at_step_10(lambda: seen.append(fit_is_running(Path("run"))))
    cli(*NEW)
    Path("run/.live").mkdir()
    assert (seen, fit_is_running(Path("run"))) == ([True], False)
