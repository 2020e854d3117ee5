"""Watching edited scenes and running fits, and the input errors of `renderkit view`."""

import shutil
import socket
import sys
from pathlib import Path

import pytest
import torch

import renderkit
from renderkit.errors import InputError
from renderkit.ops.native import choose_device
from renderkit.scene.build import build_scene
from renderkit.scene.module import primitive_count
from renderkit.train import trainer
from renderkit.train.config import fit_overrides
from renderkit.train.run import callbacks
from renderkit.train.run.folder import RunFolder
from renderkit.train.runner import run_fit
from renderkit.viewer.watcher import SceneWatcher
from tests.callbacks import listening

SPHERE = "objects: {ball: {type: spheres, positions: [0, 0, 0], radii: %s}}"


def fit(target, name, device, listener=None, resume=False, **options):
    overrides = fit_overrides("{}", count=120, steps=40, deterministic=True, **options)
    return run_fit(
        target,
        overrides,
        choose_device(device),
        RunFolder(Path(name)),
        extensions=listening(listener),
        resume=resume,
    )


def killed_run(target, monkeypatch, name):
    """Copies a watched run in progress. The copy has its files and not its lock, as after a kill."""
    monkeypatch.setattr(trainer, "CHUNK_SECONDS", 0)

    def copy(_):
        if not Path("original/.live/progress.json").exists():
            SceneWatcher(Path("original"), {}).request_snapshot()
        elif not Path(name).exists():
            shutil.copytree("original", name)

    fit(target, "original", "cpu", copy)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["gaussians2d", "gaussians3d", "hashgrid", "capture"])
def test_a_watched_fit_shows_its_states_and_ends_as_an_unwatched_one(target, root, device, monkeypatch, kind):
    monkeypatch.setattr(callbacks, "_WORK_PER_SNAPSHOT", 0)
    monkeypatch.setattr(trainer, "CHUNK_SECONDS", 0)
    options = {} if kind == "capture" else {"type": kind}
    target = root / "tests/stored/version1/capture" if kind == "capture" else target
    watcher, shown = SceneWatcher(Path("watched"), {}), []

    def watch(_):
        if update := watcher.poll():
            shown.append((update.progress, build_scene(update.source, torch.device(device)).render().color))
        watcher.request_snapshot()

    watched = fit(target, "watched", device, watch, **options)
    assert len(shown) >= 3 and shown[0][0].startswith("Fitting: 2%, step 1, ")
    final = watched.scene.render().color
    assert (shown[-1][1] - final).abs().mean() < (shown[0][1] - final).abs().mean()

    last = watcher.poll()
    assert (
        last.progress == "" and primitive_count(build_scene(last.source, "cpu")) == watched.summary["count"]
    )
    assert watcher.poll() is None and not Path("watched/.live").exists()
    fit(target, "plain", device, **options)
    assert Path("plain/model.safetensors").read_bytes() == Path("watched/model.safetensors").read_bytes()


def test_a_fit_that_nobody_watches_writes_nothing_for_it(target):
    present = []
    fit(target, "run", "cpu", lambda _: present.append(list(Path("run/.live").iterdir())))
    assert present and not any(present)


def test_requesting_a_snapshot_leaves_a_finished_run_alone(target):
    renderkit.fit(target, "run", count=50, steps=2)
    before = sorted(Path("run").iterdir())
    SceneWatcher(Path("run"), {}).request_snapshot()
    SceneWatcher(Path("run/scene.yaml"), {}).request_snapshot()
    assert sorted(Path("run").iterdir()) == before


def test_a_killed_fits_last_snapshot_does_not_outlive_the_next_fit(target, monkeypatch):
    killed_run(target, monkeypatch, "run")
    found = []
    fit(target, "run", "cpu", lambda _: found.append(SceneWatcher(Path("run"), {}).poll()), resume=True)
    assert found and not any(found)


def test_a_killed_fit_is_shown_as_killed_with_its_last_state(target, monkeypatch):
    killed_run(target, monkeypatch, "run")
    watcher = SceneWatcher(Path("run"), {})
    update = watcher.poll()
    assert (
        "was killed" in update.progress and "Fitting" not in update.progress and ", step " in update.progress
    )
    assert primitive_count(build_scene(update.source, "cpu")) > 0
    watcher.request_snapshot()
    assert watcher.poll() is None and not Path("run/.live/request").exists()

    Path("run/.live/progress.json").unlink()  # as if nobody had watched it
    update = watcher.poll()
    assert update.source is None and "was killed" in update.progress and watcher.poll() is None

    fit(target, "run", "cpu", resume=True)
    assert watcher.poll().progress == ""


def test_an_edit_is_reported_once_and_so_is_an_error(scene_file):
    watcher = SceneWatcher(scene_file(SPHERE % 1), {})
    assert watcher.poll() and watcher.poll() is None
    scene_file(SPHERE % "-1.0")
    with pytest.raises(InputError, match="radii"):
        watcher.poll()
    assert watcher.poll() is None
    scene_file(SPHERE % 0.125)
    assert build_scene(watcher.poll().source, "cpu").objects["ball"].radii.item() == 0.125


def test_a_change_to_an_objects_file_is_reported(scene_file):
    Path("a.xyz").write_text("0 0 0\n")
    watcher = SceneWatcher(scene_file("objects: {a: {type: points, file: a.xyz}}"), {})
    assert watcher.poll() and watcher.poll() is None
    Path("a.xyz").write_text("0 0 0\n1 1 1\n")
    assert primitive_count(build_scene(watcher.poll().source, "cpu")) == 2


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["absent.yaml"], "absent.yaml: no such file"),
        (["empty"], "empty: is a folder with no scene.yaml"),
        (["scene.yaml", "--set", "image.bakground=red"], "did you mean 'background'"),
        (["scene.yaml", "--port", "70000"], "--port: expected 0 to 65535"),
        (["scene.yaml", "--host", "a..b"], "is not an address of this machine"),
    ],
)
def test_the_command_refuses(cli, scene_file, arguments, message):
    scene_file(SPHERE % 1)
    Path("empty").mkdir()
    outcome = cli("view", *arguments)
    assert outcome.code == 2 and message in outcome.err


def test_a_port_that_was_asked_for_and_is_taken_is_refused(cli, scene_file):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        outcome = cli("view", scene_file(SPHERE % 1), "--port", taken.getsockname()[1])
    assert outcome.code == 2 and "is in use" in outcome.err


def test_without_viser_it_names_the_extra(cli, scene_file, monkeypatch):
    monkeypatch.setitem(sys.modules, "viser", None)
    outcome = cli("view", scene_file(SPHERE % 1))
    assert outcome.code == 3 and "pip install 'renderkit[view]'" in outcome.err


def test_an_edit_that_needs_a_missing_extra_leaves_the_last_scene(scene_file, monkeypatch):
    server = pytest.importorskip("renderkit.viewer.server")
    watcher = SceneWatcher(scene_file(SPHERE % 1), {})
    viewer = server.Viewer(watcher, watcher.poll(), torch.device("cpu"))
    monkeypatch.setitem(sys.modules, "laspy", None)
    Path("scan.las").write_bytes(b"LASF")
    scene_file("objects: {scan: {type: points, file: scan.las}}")
    viewer._reload()
    assert "renderkit[clouds]" in viewer.error and list(viewer.state.scene.objects) == ["ball"]
