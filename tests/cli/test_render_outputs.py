"""Which files `render` replaces, and the names and colours of those that it writes."""

import os
from pathlib import Path

import pytest
from PIL import Image

from renderkit.io.images.formats import WRITABLE_SUFFIXES
from renderkit.io.marks import has_mark
from renderkit.io.video import VIDEO_SUFFIXES
from tests.cli.test_commands import DOT, modules_after

SPHERE = "image: {size: 32x20}\nobjects: {sphere: {type: spheres, positions: [0, 0, 0], radii: 1}}"
ORBIT = ("--orbit", 1, "--fps", 3)


def flags_for(suffix):
    if suffix == ".mp4":
        pytest.importorskip("av")
    return ORBIT if suffix in VIDEO_SUFFIXES else ()


def test_a_fitted_photo_is_not_replaced_by_its_render(cli, target):
    Image.open(target).save("p.jpg")
    before = Path("p.jpg").read_bytes()
    assert cli("fit", "p.jpg", "--steps", 2).code == 0
    outcome = cli("render", "runs/p", "-o", "p.jpg")
    assert outcome.code == 2
    assert "p.jpg: is there already, and is not an earlier render; give --overwrite" in outcome.err
    assert Path("p.jpg").read_bytes() == before
    assert cli("render", "runs/p", "-o", "p.jpg", "--overwrite").code == 0
    assert Path("p.jpg").read_bytes() != before


@pytest.mark.slow
@pytest.mark.parametrize("suffix", [*WRITABLE_SUFFIXES, *VIDEO_SUFFIXES])
def test_only_an_empty_file_or_an_earlier_render_is_replaced(cli, scene_file, suffix):
    path, depth = Path(f"a{suffix}"), Path(f"a.depth{suffix}")
    command = ("render", scene_file(SPHERE), "-o", path, "--outputs", "color,depth", *flags_for(suffix))
    path.touch(0o600)
    assert cli(*command).code == 0
    first = path.read_bytes()
    assert cli(*command, "--scale", 2).code == 0
    second = path.read_bytes()
    assert second != first and path.stat().st_mode & 0o777 == 0o600
    depth.write_text("mine")
    assert f"{depth}: is there already" in cli(*command).err
    assert (path.read_bytes(), depth.read_text()) == (second, "mine")


def test_one_foreign_frame_refuses_all_before_torch_is_imported(cli, root, scene_file):
    command = ("render", scene_file(SPHERE), "-o", "frames/%02d.png", *ORBIT)
    assert cli(*command).code == cli(*command).code == 0
    Path("frames/00.png").unlink()
    Path("frames/02.png").write_text("mine")
    assert "frames/02.png: is there already" in cli(*command).err
    assert "torch" not in modules_after(root, *map(str, command))
    assert not Path("frames/00.png").exists() and Path("frames/02.png").read_text() == "mine"


def test_a_scenes_target_is_no_earlier_render(cli, scene_file):
    assert cli("render", scene_file(DOT), "-o", "truth.png").code == 0
    before = Path("truth.png").read_bytes()
    command = ("render", scene_file(DOT + "\nfit: {target: truth.png}"), "-o", "truth.png", "--scale", 2)
    assert "would replace this input" in cli(*command).err
    assert Path("truth.png").read_bytes() == before
    assert cli(*command, "--overwrite").code == 0


def test_a_write_protected_render_is_refused(cli, scene_file):
    assert cli("render", scene_file(DOT)).code == 0
    Path("out.png").chmod(0o444)
    outcome = cli("render", "scene.yaml", "--overwrite")
    assert outcome.code == 2 and "out.png: is write-protected" in outcome.err


@pytest.mark.parametrize("suffix", [*WRITABLE_SUFFIXES, *VIDEO_SUFFIXES])
def test_a_name_need_not_be_utf8(cli, scene_file, suffix):
    name = os.fsdecode(b"caf\xe9")
    scene, path = scene_file(SPHERE, f"{name}/{name}.yaml"), Path(name, name + suffix)
    assert cli("render", scene, "-o", path, "--json", *flags_for(suffix)).json["output"] == str(path)
    assert has_mark(path, "render")
