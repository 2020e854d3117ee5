"""Watching edited scenes and running fits, and the input errors of `renderkit view`."""

import shutil
import socket
import sys
from pathlib import Path

import pytest
import torch

import renderkit
from renderkit.errors import InputError
from renderkit.fitting import live, loop
from renderkit.fitting.job import fit_overrides
from renderkit.fitting.run_folder import RunFolder
from renderkit.fitting.runner import run_fit
from renderkit.ops.native import choose_device
from renderkit.scene.build import build_scene
from renderkit.scene.module import count_of
from renderkit.viewer.feed import Feed

BALL = "objects: {ball: {type: spheres, positions: [0, 0, 0], radii: %s}}"


def fit(target, name, device, listener=None, resume=False, **options):
    overrides = fit_overrides("{}", count=120, steps=40, deterministic=True, **options)
    return run_fit(
        target, overrides, choose_device(device), RunFolder(Path(name)), listener=listener, resume=resume
    )


def killed_run(target, monkeypatch, name):
    """Copies a watched run in progress. The copy has its files and not its lock, as after a kill."""
    monkeypatch.setattr(loop, "BURST_SECONDS", 0)

    def copy(_):
        if not Path("original/.live/progress.json").exists():
            Feed(Path("original"), {}).ask()
        elif not Path(name).exists():
            shutil.copytree("original", name)

    fit(target, "original", "cpu", copy)


@pytest.mark.parametrize("kind", ["gaussians2d", "gaussians3d", "hashgrid", "capture"])
def test_a_watched_fit_shows_its_states_and_ends_as_an_unwatched_one(target, root, device, monkeypatch, kind):
    monkeypatch.setattr(live, "_WORK_PER_ANSWER", 0)
    monkeypatch.setattr(loop, "BURST_SECONDS", 0)
    options = {} if kind == "capture" else {"type": kind}
    target = root / "tests/stored/version1/capture" if kind == "capture" else target
    feed, shown = Feed(Path("watched"), {}), []

    def watch(_):
        if news := feed.news():
            shown.append((news.progress, build_scene(news.source, torch.device(device)).render().color))
        feed.ask()

    watched = fit(target, "watched", device, watch, **options)
    assert len(shown) >= 3 and shown[0][0].startswith("Fitting: 2%, step 1, ")
    final = watched.scene.render().color
    assert (shown[-1][1] - final).abs().mean() < (shown[0][1] - final).abs().mean()

    last = feed.news()
    assert last.progress == "" and count_of(build_scene(last.source, "cpu")) == watched.summary["count"]
    assert feed.news() is None and not Path("watched/.live").exists()
    fit(target, "plain", device, **options)
    assert Path("plain/model.safetensors").read_bytes() == Path("watched/model.safetensors").read_bytes()


def test_a_fit_that_nobody_watches_writes_nothing_for_it(target):
    present = []
    fit(target, "run", "cpu", lambda _: present.append(list(Path("run/.live").iterdir())))
    assert present and not any(present)


def test_asking_leaves_a_finished_run_alone(target):
    renderkit.fit(target, "run", count=50, steps=2)
    before = sorted(Path("run").iterdir())
    Feed(Path("run"), {}).ask()
    Feed(Path("run/scene.yaml"), {}).ask()
    assert sorted(Path("run").iterdir()) == before


def test_a_killed_fits_last_answer_does_not_outlive_the_next_fit(target, monkeypatch):
    killed_run(target, monkeypatch, "run")
    found = []
    fit(target, "run", "cpu", lambda _: found.append(Feed(Path("run"), {}).news()), resume=True)
    assert found and not any(found)


def test_a_killed_fit_is_shown_as_killed_with_its_last_state(target, monkeypatch):
    killed_run(target, monkeypatch, "run")
    feed = Feed(Path("run"), {})
    news = feed.news()
    assert "was killed" in news.progress and "Fitting" not in news.progress and ", step " in news.progress
    assert count_of(build_scene(news.source, "cpu")) > 0
    feed.ask()
    assert feed.news() is None and not Path("run/.live/request").exists()

    Path("run/.live/progress.json").unlink()  # as if nobody had watched it
    news = feed.news()
    assert news.source is None and "was killed" in news.progress and feed.news() is None

    fit(target, "run", "cpu", resume=True)
    assert feed.news().progress == ""


def test_an_edit_is_news_once_and_so_is_a_fault(scene_file):
    feed = Feed(scene_file(BALL % 1), {})
    assert feed.news() and feed.news() is None
    scene_file(BALL % "-1.0")
    with pytest.raises(InputError, match="radii"):
        feed.news()
    assert feed.news() is None
    scene_file(BALL % 0.125)
    assert build_scene(feed.news().source, "cpu").objects["ball"].radii.item() == 0.125


def test_a_change_to_an_objects_file_is_news(scene_file):
    Path("a.xyz").write_text("0 0 0\n")
    feed = Feed(scene_file("objects: {a: {type: points, file: a.xyz}}"), {})
    assert feed.news() and feed.news() is None
    Path("a.xyz").write_text("0 0 0\n1 1 1\n")
    assert count_of(build_scene(feed.news().source, "cpu")) == 2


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
    scene_file(BALL % 1)
    Path("empty").mkdir()
    outcome = cli("view", *arguments)
    assert outcome.code == 2 and message in outcome.err


def test_a_port_that_was_asked_for_and_is_taken_is_refused(cli, scene_file):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        outcome = cli("view", scene_file(BALL % 1), "--port", taken.getsockname()[1])
    assert outcome.code == 2 and "is in use" in outcome.err


def test_without_viser_it_names_the_extra(cli, scene_file, monkeypatch):
    monkeypatch.setitem(sys.modules, "viser", None)
    outcome = cli("view", scene_file(BALL % 1))
    assert outcome.code == 3 and "pip install 'renderkit[view]'" in outcome.err


def test_an_edit_that_needs_a_missing_extra_leaves_the_last_scene(scene_file, monkeypatch):
    server = pytest.importorskip("renderkit.viewer.server")
    feed = Feed(scene_file(BALL % 1), {})
    viewer = server.Viewer(feed, feed.news(), torch.device("cpu"))
    monkeypatch.setitem(sys.modules, "laspy", None)
    Path("scan.las").write_bytes(b"LASF")
    scene_file("objects: {scan: {type: points, file: scan.las}}")
    viewer._reload()
    assert "renderkit[clouds]" in viewer.problem and list(viewer.showing.scene.objects) == ["ball"]
