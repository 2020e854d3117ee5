"""Comparisons with gsplat 1.5.3 itself, whose Python parts run without its kernels."""

import inspect
import pkgutil
from enum import EnumType
from importlib import import_module
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

from renderkit.compat import gsplat as ours
from renderkit.compat.gsplat.namespace import Placeholder
from renderkit.geometry.relocation import sample_rows
from renderkit.io.splats import read_splats
from tests.compat.gsplat_training import make_info, make_optimizers, make_params, snapshot

theirs = pytest.importorskip("gsplat", "1.5.3")

# Importing `_backend` would compile its kernels.
MODULES = ["gsplat", *(found.name for found in pkgutil.walk_packages(theirs.__path__, "gsplat."))]
MODULES.remove("gsplat.cuda._backend")


def parameters(function):
    return [(one.name, one.kind, one.default) for one in inspect.signature(function).parameters.values()]


@pytest.mark.parametrize("module", MODULES)
def test_each_public_name_imports_with_its_signature(module):
    mine = import_module(f"renderkit.compat.{module}")
    for name, value in vars(import_module(module)).items():
        if name.startswith("_") or not getattr(value, "__module__", "").startswith("gsplat"):
            continue
        got = getattr(mine, name)
        if name == "rasterization" or Placeholder in getattr(got, "__bases__", ()):
            continue
        assert parameters(got) == parameters(value), name
        for key, method in vars(value).items():
            if inspect.isfunction(method) and not key.startswith("__") and not isinstance(value, EnumType):
                assert parameters(getattr(got, key)) == parameters(method), (name, key)


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize(
    "options",
    [{}, {"absgrad": True, "revised_opacity": True}, {"refine_scale2d_stop_iter": 9, "prune_scale2d": 0.05}],
    ids=["plain", "absgrad", "radii"],
)
def test_default_strategy_under_one_seed(packed, options):
    def run(package):
        torch.manual_seed(0)
        params = make_params(200)
        optimizers = make_optimizers(params)
        # It never resets opacities, so a reset is due at no step that is taken.
        strategy = package.DefaultStrategy(
            refine_start_iter=2, refine_every=2, reset_every=7, grow_grad2d=1e-4, **options
        )
        state = strategy.initialize_state(scene_scale=2.0)
        for step in (0, 1, 2, 3, 4, 5, 6, 8, 9, 10, 11):
            info = make_info(
                len(params["means"]), step, cameras=1 if "prune_scale2d" in options else 2, packed=packed
            )
            strategy.step_post_backward(params, optimizers, state, step, info, packed=packed)
        assert len(params["means"]) > 200
        return snapshot(params, optimizers), state

    assert_close(run(ours), run(theirs), rtol=1e-4, atol=1e-5)


def test_mcmc_strategy_under_one_seed(monkeypatch):
    """With our sampler, and our equation 9 and no noise in place of its kernels."""

    def sample(weights, n, replacement):
        return sample_rows(weights, torch.ones_like(weights, dtype=torch.bool), n)[0]

    monkeypatch.setattr(theirs.strategy.ops, "_multinomial_sample", sample)
    monkeypatch.setattr(theirs.strategy.ops, "compute_relocation", ours.relocation.compute_relocation)

    def run(package):
        scalers = []
        monkeypatch.setattr(
            package.strategy.mcmc,
            "inject_noise_to_position",
            lambda params, optimizers, state, scaler: scalers.append(scaler),
        )
        torch.manual_seed(0)
        params = make_params(300)
        optimizers = make_optimizers(params)
        strategy = package.MCMCStrategy(refine_start_iter=2, refine_every=2, refine_stop_iter=10, cap_max=340)
        state = strategy.initialize_state()
        for step in range(12):
            params["opacities"].data -= 0.3
            strategy.step_post_backward(params, optimizers, state, step, {}, lr=1e-3 / (step + 1))
        return snapshot(params, optimizers), state, scalers

    assert_close(run(ours), run(theirs), rtol=1e-4, atol=1e-5)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("rest", [0, 3, 24])
def test_a_ply_has_the_same_bytes(cwd, rest):
    params = make_params(50, shN=(rest, 3))
    params["scales"].data[7, 1] = torch.nan
    assert ours.export_splats(**params) == theirs.export_splats(**params)
    for colors in (None, torch.full((50, 3), 0.5)):
        ours.utils.save_ply(params, "ours.ply", colors)
        theirs.utils.save_ply(params, "theirs.ply", colors)
        assert Path("ours.ply").read_bytes() == Path("theirs.ply").read_bytes()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("format", "suffix"), [("splat", ".splat"), ("ply_compressed", ".compressed.ply")])
def test_a_compact_format_has_the_same_values(cwd, format, suffix):
    def read_back(package):
        package.export_splats(**make_params(600), format=format, save_to=f"a{suffix}")
        arrays = {key: torch.tensor(array) for key, array in read_splats(Path(f"a{suffix}")).arrays().items()}
        arrays["quats"] = ours.utils.normalized_quat_to_rotmat(arrays["quats"])
        arrays["scales"] = arrays["scales"].log()
        return arrays

    got, want = read_back(ours), read_back(theirs)
    order = torch.cdist(want["means"], got["means"]).argmin(1)
    assert len(got["means"]) == len(want["means"])
    assert_close({key: array[order] for key, array in got.items()}, want, rtol=0, atol=0.04)


def test_utils():
    torch.manual_seed(0)
    depths, poses, Ks = 1 + torch.rand(2, 5, 4, 1), torch.randn(2, 4, 4), 2 + torch.rand(2, 3, 3)
    for name, arguments in [
        *(
            (name, (depths, poses, Ks, z))
            for name in ("depth_to_points", "depth_to_normal")
            for z in (True, False)
        ),
        ("normalized_quat_to_rotmat", (torch.nn.functional.normalize(poses, dim=-1),)),
        ("log_transform", (poses,)),
        ("inverse_log_transform", (poses,)),
        ("get_projection_matrix", (0.1, 20, 1.0, 0.7, "cpu")),
    ]:
        assert_close(getattr(ours.utils, name)(*arguments), getattr(theirs.utils, name)(*arguments))
