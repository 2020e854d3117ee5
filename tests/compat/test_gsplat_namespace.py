"""gsplat's modules and names: what imports, what the manual says of it, 1.4's shapes, and `install`."""

import pickle
import re
import subprocess
import sys
from importlib import import_module
from importlib.util import find_spec
from inspect import signature
from pathlib import Path
from types import ModuleType
from unittest import mock

import pytest
import torch

from renderkit.compat import gsplat
from renderkit.compat.gsplat import v1_4
from renderkit.compat.gsplat.namespace import MODULES, OPEN_MODULES, Placeholder
from tests.compat.gsplat_training import make_params
from tests.docs.pages import BLOCK, ROOT, read_page

PAGE = read_page(ROOT / "docs/porting-gsplat.md")
# What trainers import: gsplat's examples, of 1.5.3 and then of 1.6, and nerfstudio's splatfacto.
IMPORTS = """
import gsplat.strategy.ops
from gsplat import export_splats, rasterization, rasterization_2dgs
from gsplat._helper import load_test_data
from gsplat.compression import PngCompression
from gsplat.distributed import cli
from gsplat.optimizers import SelectiveAdam
from gsplat.color_correct import color_correct_affine, color_correct_quadratic
from gsplat.cuda._wrapper import CameraModel
from gsplat.losses import depth_l1_loss, l1_loss, ssim_loss
from gsplat.rendering import RasterizeMode, RendererConfig_MixedBatch, RendererConfig_ParallelBatch
from gsplat.rendering import rasterization
from gsplat.strategy import DefaultStrategy, MCMCStrategy
"""


def members(root):
    """Each name's value, which is one and the same in all modules that have it."""
    found = {}
    for path, names in MODULES.items():
        module = import_module(f"{root}.{path}".rstrip("."))
        for name in names.split():
            assert found.setdefault(name, getattr(module, name)) is getattr(module, name), (path, name)
    return found


def is_placeholder(value):
    return isinstance(value, type) and issubclass(value, Placeholder)


def table(heading):
    """The names in the last column of a section's table, by the first column."""
    section = PAGE.partition(f"## {heading}\n")[2].partition("\n## ")[0]
    rows = re.findall(r"^\| (.*) \| (.*) \|$", section, re.MULTILINE)
    return {first.strip("`"): re.findall(r"`(\w+)`", last) for first, last in rows[2:]}


@pytest.fixture
def modules():
    """`sys.modules` without gsplat, for the test."""
    original = {name: module for name, module in sys.modules.items() if name.partition(".")[0] == "gsplat"}
    for name in original:
        del sys.modules[name]
    yield sys.modules
    for name in [name for name in sys.modules if name.partition(".")[0] == "gsplat"]:
        del sys.modules[name]
    sys.modules.update(original)


@pytest.mark.parametrize("root", [gsplat.__name__, v1_4.__name__])
def test_the_manual_lists_what_is_there_and_what_is_not(root):
    found, there = members(root), table("What is there")
    lacking = {name for name, value in found.items() if is_placeholder(value)}
    assert {name for names in there.values() for name in names} == found.keys() - lacking
    assert all(set(names) <= set(MODULES[path].split()) for path, names in there.items())
    listed = {name for names in table("What is not there").values() for name in names}
    assert listed == {name for name in lacking if not name.startswith("_")} | set(OPEN_MODULES)
    for name in lacking:
        with pytest.raises(NotImplementedError, match=f"renderkit lacks gsplat's {name};"):
            found[name](1, a=2)


def test_a_placeholder_serves_in_an_annotation_and_as_a_base():
    class Mine(gsplat.PngCompression):
        other: gsplat.PngCompression | None

    with pytest.raises(NotImplementedError, match="gsplat's PngCompression"):
        Mine()
    with pytest.raises(NotImplementedError, match="gsplat's l1_loss"):
        gsplat.losses.l1_loss(1, 2)
    assert not hasattr(gsplat, "rasterisation") and not hasattr(gsplat.losses, "__wrapped__")


@pytest.mark.parametrize(("version", "package"), [("1.5", gsplat), ("1.4", v1_4)])
def test_edited_imports_and_install_give_the_same(modules, version, package):
    edited, installed = {}, {}
    exec(IMPORTS.replace("gsplat", package.__name__), edited)
    assert "gsplat" not in modules
    gsplat.install("1.4")
    gsplat.install(version)
    exec(IMPORTS, installed)
    assert installed.pop("gsplat") is package and edited.pop("renderkit") and installed == edited
    assert installed["rasterization"] is package.rasterization and find_spec("gsplat")
    assert import_module("gsplat.version").__version__.startswith(version)
    assert pickle.loads(pickle.dumps(installed["MCMCStrategy"](5))) == gsplat.MCMCStrategy(5)


def test_install_refuses_another_version_and_a_late_call(modules):
    with pytest.raises(ValueError, match="version: expected one of"):
        gsplat.install("1.3")
    modules["gsplat"] = real = ModuleType("gsplat")
    with pytest.raises(RuntimeError, match="imported already"):
        gsplat.install()
    assert modules["gsplat"] is real and "gsplat.rendering" not in modules


@pytest.mark.slow
def test_the_manuals_launcher_and_a_first_import_of_a_deep_module(cwd):
    (launcher,) = (code for _, code in BLOCK.findall(PAGE) if "entrypoint" in code)
    Path("launch.py").write_text(f"import renderkit.compat.gsplat.v1_4.cuda._wrapper\n{launcher}")
    Path("nerfstudio/scripts").mkdir(parents=True)
    Path("nerfstudio/scripts/train.py").write_text(f"{IMPORTS}\ndef entrypoint(): print(gsplat.__version__)")
    done = subprocess.run([sys.executable, "launch.py"], capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("1.4.0\n", "")


@pytest.mark.parametrize("packed", [False, True])
def test_version_1_4_has_one_radius(device, packed):
    params = make_params(30, device)
    means, quats, scales = params["means"], params["quats"], 5 * params["scales"].exp()
    K = torch.tensor([[[20.0, 0, 16], [0, 40, 12], [0, 0, 1]]], device=device)
    camera = torch.eye(4, device=device)[None], K, 32, 24
    arguments = means, quats, scales, params["opacities"].sigmoid(), params["sh0"][:, 0], *camera
    new, old = (package.rasterization(*arguments, packed=packed) for package in (gsplat, v1_4))
    assert torch.equal(old[0], new[0]) and new[2]["radii"].any()
    assert torch.equal(old[2]["radii"], torch.maximum(*new[2]["radii"].unbind(-1)))

    new, old = (
        package.fully_fused_projection(means, None, quats, scales, *camera, packed=packed)
        for package in (gsplat, v1_4)
    )
    assert len(old) == (7 if packed else 5)
    torch.testing.assert_close(
        old, (*new[1:-5], torch.maximum(*new[-5].unbind(-1)), *new[-4:]), rtol=0, atol=0
    )


def test_version_1_4_has_covars_last():
    with mock.patch.object(gsplat, "rasterization", return_value=(0, 0, {"radii": torch.ones(2)})) as called:
        v1_4.rasterization(*range(24), "covars")
    assert signature(gsplat.rasterization).bind(*called.call_args.args).arguments["covars"] == "covars"


@pytest.mark.parametrize("gpus", [0, 1, 4])
def test_cli_runs_one_process(monkeypatch, recwarn, gpus):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
    calls = []
    assert gsplat.distributed.cli(lambda *arguments: calls.append(arguments), "config", verbose=True)
    assert calls == [(0, 0, 1, "config")]
    assert ["first of 4 GPUs" in str(warning.message) for warning in recwarn] == [True] * (gpus > 1)
