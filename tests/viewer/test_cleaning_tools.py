"""The viewer's crop box, export and photo cameras, with a mock browser."""

import shlex
from pathlib import Path
from unittest.mock import MagicMock

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import renderkit
from renderkit.geometry.camera_math import look_along
from renderkit.scene.camera_matrices import spec_intrinsics, spec_viewmat
from renderkit.scene.module import get_camera
from renderkit.scene.source import parse_overrides
from renderkit.viewer.export import SUFFIXES, Exporter, SplatFilter
from renderkit.viewer.transform import BrowserPose, ViewerTransform
from renderkit.viewer.watcher import SceneWatcher
from tests.reconstruct import fitted_run

cleaning = pytest.importorskip("renderkit.viewer.cleaning")
server = pytest.importorskip("renderkit.viewer.server")

DUST = {"type": "gaussians3d", "random": {"count": 30}}
POINTS = st.lists(st.floats(-0.3, 0.3), min_size=3, max_size=3).map(np.array)


def state_of(path, assignments=()):
    watcher = SceneWatcher(Path(path), parse_overrides(assignments))
    return server.Viewer(watcher, watcher.poll(), torch.device("cpu"), assignments).state


def mock_tools(state):
    client = MagicMock()
    for name, position in {"checkbox": 1, "text": 1, "slider": 4}.items():
        getattr(client.gui, f"add_{name}").side_effect = lambda *a, at=position, **_: MagicMock(value=a[at])
    pool = MagicMock()
    pool.apply_async.return_value.ready.return_value = False
    return cleaning.CleaningTools(client, state.exporter, pool, lambda: None, state.splats, state.transform)


@given(st.floats(10, 120), POINTS, POINTS)
def test_the_browser_draws_a_point_where_the_image_has_it(fov, pan, point):
    camera = {"position": [10, 20, 30], "look_at": [9, 19, 28], "up": [1, 2, 0], "fov": fov}
    scene = renderkit.load({"camera": camera, "objects": {"a": DUST}}, device="cpu")
    transform, pose = ViewerTransform.from_camera(get_camera(scene)), BrowserPose(pan + 2, pan)
    spec, point = transform.camera(pose), point + transform.pivot
    x, y, z, _ = spec_viewmat(spec) @ [*point, 1]
    u, v, w, _ = look_along(pose.position, pan - pose.position, (0, 0, 1)) @ [
        *transform.to_browser.apply(point),
        1,
    ]
    focal = spec_intrinsics(spec, (2, 2))[1, 1]
    np.testing.assert_allclose(
        np.divide([u, v], w * np.tan(transform.browser_fov / 2)), focal * np.divide([x, y], z), atol=1e-3
    )


def test_each_photo_gives_its_own_camera(cwd):
    state = state_of(fitted_run.write_run(cwd / "run", fitted_run.good_parts()))
    assert [photo.held_out for photo in state.photos].count(True) == 2
    for index, viewmat in enumerate(fitted_run.VIEWMATS):
        transform = state.transform_at(index)
        spec = transform.camera(transform.home)
        np.testing.assert_allclose(spec_viewmat(spec), viewmat, atol=1e-4)
        np.testing.assert_allclose(spec_intrinsics(spec, fitted_run.SIZE), fitted_run.K, atol=1e-2)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("suffix", SUFFIXES)
def test_the_command_writes_what_the_download_holds(cli, cwd, suffix):
    renderkit.load({"objects": {"a": DUST}}).save("-a $b's.ply")
    exporter = Exporter(Path("-a $b's.ply"), ["objects.model.colors=[2, 0.5, 0]"], "cpu")
    splat_filter = SplatFilter((-0.5, -1e-7, -9.0, 9.0, 9.0, 123456.789), 0.25)
    name, content, report = exporter.export(splat_filter, suffix)
    assert [path.name for path in cwd.iterdir()] == ["-a $b's.ply"]
    assert report.startswith(f"{name}: ") and "outside --crop" in report
    assert cli(*shlex.split(exporter.command(splat_filter, suffix))[1:], "--device", "cpu").code == 0
    assert Path(name).read_bytes() == content


def test_a_download_reports_what_its_format_loses(scene_file):
    path = scene_file("objects: {a: {type: gaussians3d, means: [0, 0, 0], colors: 1.5}}")
    for _ in range(2):
        assert "clips colours" in Exporter(path, (), "cpu").export(SplatFilter(), ".splat").report


def test_a_browser_cannot_name_a_path_or_break_the_filter(scene_file):
    state = state_of(scene_file("objects: {a: {type: gaussians3d, random: {count: 30}}}"))
    tools = mock_tools(state)
    tools._suffix.value, tools._opacity.value, tools._crop.value = "/../../a.ply", float("nan"), True
    tools._fields[0].value, tools._fields[1].value = "inf, 5, 0", "0 -5 1"
    tools._request_download()
    tools.update(state.splats, state.transform)
    assert tools.pool.apply_async.call_args.args[1] == (SplatFilter((0, -5, 0, 1e18, 5, 1)), ".html")
    for unfinished in ("-", "1, 2", "nan, 0, 0"):
        tools._fields[0].value = unfinished
        tools.update(state.splats, state.transform)
        assert tools.filter.crop == (0, -5, 0, 1e18, 5, 1)


def test_objects_with_different_transforms_get_no_box(scene_file):
    blocks = "a: {type: gaussians3d, means: [0, 0, 0]}, b: {type: gaussians3d, means: [0, 0, 1], up: z}"
    state = state_of(scene_file(f"objects: {{{blocks}}}"))
    tools = mock_tools(state)
    tools._crop.value = True
    tools.update(state.splats, state.transform)
    assert (tools._crop.visible, tools.filter, tools.filtered) == (False, SplatFilter(), None)
