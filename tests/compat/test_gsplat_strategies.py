import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from renderkit.compat import gsplat
from renderkit.compat.gsplat import DefaultStrategy, MCMCStrategy, v1_4
from renderkit.compat.gsplat.relocation import compute_relocation
from renderkit.compat.gsplat.strategy import ops
from tests.compat.gsplat_training import make_info, make_optimizers, make_params, snapshot
from tests.reference.gaussians3d import covariances

BINOMS = MCMCStrategy().initialize_state()["binoms"]


def start(count, device="cpu", **shapes):
    torch.manual_seed(0)
    params = make_params(count, device, **shapes)
    optimizers = make_optimizers(params)
    state = {"rows": torch.arange(1.0, count + 1, device=device), "scene_scale": 2.0}
    return params, optimizers, state, snapshot(params, optimizers)


def without_moments(rows):
    return torch.cat([rows[:, :1], 0 * rows[:, 1:]], 1)


def relocated(opacity, copies):
    """Equation 9 of 3DGS-MCMC as printed: the opacity, and the factor on the scales."""
    each = 1 - (1 - opacity) ** (1 / copies)
    terms = (
        math.comb(i - 1, k) * (-1) ** k * each ** (k + 1) / math.sqrt(k + 1)
        for i in range(1, copies + 1)
        for k in range(i)
    )
    return each, opacity / math.fsum(terms)


@given(st.lists(st.booleans(), max_size=12))
def test_duplicate_and_remove_carry_moments_and_state(flags):
    params, optimizers, state, before = start(len(flags))
    mask, rows = torch.tensor(flags, dtype=torch.bool), state["rows"]
    ops.duplicate(params, optimizers, state, mask)
    for key, array in snapshot(params, optimizers).items():
        assert torch.equal(array, torch.cat([before[key], without_moments(before[key][mask])]))
    assert torch.equal(state["rows"], torch.cat([rows, rows[mask]]))
    ops.remove(params, optimizers, state, torch.cat([mask, mask[mask]]))
    assert all(torch.equal(array, before[key][~mask]) for key, array in snapshot(params, optimizers).items())
    assert torch.equal(state["rows"], rows[~mask]) and state["scene_scale"] == 2


@pytest.mark.parametrize("revised", [False, True])
def test_split_samples_two_smaller_children(device, revised):
    params, optimizers, state, before = start(4000, device)
    mask = torch.arange(4000) % 4 > 0
    ops.split(params, optimizers, state, mask.to(device), revised)
    after, parents = snapshot(params, optimizers), mask.nonzero()[:, 0].repeat(2)
    assert torch.equal(state["rows"][1000:].cpu(), parents + 1.0)
    for key, array in after.items():
        assert torch.equal(array[:1000], before[key][~mask]) and not array[1000:, 1:].any()
    old = {key: array[parents, 0] for key, array in before.items()}
    new = {key: array[1000:, 0] for key, array in after.items()}
    assert all(torch.equal(old[key], new[key]) for key in ("quats", "sh0", "shN"))
    assert_close(new["scales"].exp(), old["scales"].exp() / 1.6, rtol=1e-5, atol=0)
    opacities = old["opacities"].sigmoid()
    assert_close(
        new["opacities"].sigmoid(), 1 - (1 - opacities).sqrt() if revised else opacities, rtol=1e-5, atol=0
    )
    factors = torch.linalg.cholesky(covariances(old["quats"], old["scales"].exp()))
    whitened = torch.linalg.solve(factors, new["means"] - old["means"])
    assert_close(whitened.T.cov(), torch.eye(3).double(), rtol=0, atol=0.08)


def test_reset_caps_the_opacities_alone(device):
    params, optimizers, state, before = start(50, device)
    ops.reset_opa(params, optimizers, state, 0.2)
    after = snapshot(params, optimizers)
    opacities = after.pop("opacities")
    assert_close(opacities[:, 0].sigmoid(), before["opacities"][:, 0].sigmoid().clamp(max=0.2))
    assert not opacities[:, 1:].any() and all(torch.equal(after[key], before[key]) for key in after)


def test_compute_relocation_is_equation_9(device):
    opacities, ratios = torch.tensor([0.01, 0.3, 0.9, 0.999, 0.5, 0.5]), [1, 2, 7, 51, 400, 0]
    scales = torch.arange(1.0, 19).view(6, 3)
    got = compute_relocation(
        opacities.to(device), scales.to(device), torch.tensor(ratios, device=device), BINOMS
    )
    want = torch.tensor([*map(relocated, opacities.tolist(), [1, 2, 7, 51, 51, 1])])
    assert_close((got[0].cpu(), got[1].cpu()), (want[:, 0], scales * want[:, 1:]))


@pytest.mark.parametrize("row", [(), (1,)], ids=["gsplat", "splatfacto"])
@pytest.mark.parametrize("grows", [False, True], ids=["relocate", "sample_add"])
def test_copies_share_their_source(device, grows, row):
    params, optimizers, state, before = start(60, device, opacities=row)
    dead = torch.zeros(60, dtype=torch.bool) if grows else torch.arange(60) % 3 == 0
    if grows:
        ops.sample_add(params, optimizers, state, 20, BINOMS)
    else:
        ops.relocate(params, optimizers, state, dead.to(device), BINOMS)
    after = snapshot(params, optimizers)
    sources = torch.cdist(after["means"][:, 0], before["means"][:, 0]).argmin(1)
    copies = sources.bincount(minlength=60)
    assert len(sources) == 60 + 20 * grows and not copies[dead].any() and copies[~dead].all()
    assert all(torch.equal(after[key][:, 0], before[key][sources, 0]) for key in ("means", "quats", "shN"))
    for index, source in enumerate(sources.tolist()):
        opacity, factor = relocated(before["opacities"][source, 0].sigmoid().item(), int(copies[source]))
        opacity = max(opacity, 0.005) if copies[source] > 1 else opacity
        assert after["opacities"][index, 0].sigmoid().item() == pytest.approx(opacity, rel=1e-4)
        assert_close(
            after["scales"][index, 0], before["scales"][source, 0] + math.log(factor), rtol=0, atol=1e-3
        )
    is_reset = torch.arange(80) >= 60 if grows else copies > 1
    assert torch.equal(state["rows"].cpu() == 0, is_reset)
    for key, array in after.items():
        assert not array[is_reset, 1:].any()
        assert torch.equal(array[~is_reset, 1:], before[key][~is_reset[:60], 1:])


def test_sources_are_sampled_by_opacity(device):
    params, optimizers, state, before = start(4, device)
    params["opacities"].data.copy_(torch.tensor([0.1, 0.2, 0.3, 0.4]).logit())
    ops.sample_add(params, optimizers, state, 10_000, BINOMS)
    shares = [(params["means"][:, 0] == x.item()).float().mean().item() for x in before["means"][:, 0, 0]]
    assert shares == pytest.approx([0.1, 0.2, 0.3, 0.4], abs=0.02)


def test_with_none_alive_nothing_is_relocated(device):
    params, optimizers, state, before = start(5, device)
    ops.relocate(params, optimizers, state, torch.ones(5, dtype=torch.bool, device=device), BINOMS)
    assert_close(snapshot(params, optimizers), before, rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_the_noise_has_the_papers_covariance_and_follows_the_seed(device, dtype):
    def moves(seed):
        params = make_params(6000, device).to(dtype)
        params["means"].data.zero_()
        params["scales"].data.uniform_(-1, 0, generator=torch.Generator(device).manual_seed(1))
        params["opacities"].data.copy_(torch.linspace(0.001, 0.1, 6000).logit())
        torch.manual_seed(seed)
        ops.inject_noise_to_position(params, {}, {}, 3.0)
        return {key: param.detach().cpu().double() for key, param in params.items()}

    moved = moves(0)
    gates = 3 * (100 * (0.005 - moved["opacities"].sigmoid())).sigmoid()
    noise = (
        torch.linalg.solve(covariances(moved["quats"], moved["scales"].exp()), moved["means"])
        / gates[:, None]
    )
    assert_close(noise.T.cov(), torch.eye(3).double(), rtol=0, atol=0.06)
    assert noise.mean(0).abs().max() < 0.05
    assert torch.equal(moves(0)["means"], moved["means"]) and not torch.equal(
        moves(1)["means"], moved["means"]
    )


@pytest.mark.parametrize("absgrad", [False, True])
@pytest.mark.parametrize("one_radius", [False, True])
@pytest.mark.parametrize("packed", [False, True])
def test_the_statistics_in_every_layout(device, packed, one_radius, absgrad):
    strategy, params = DefaultStrategy(absgrad=absgrad, refine_scale2d_stop_iter=9), make_params(40, device)
    state = strategy.initialize_state()
    for step in range(3):
        info = make_info(40, step, device, packed=packed, one_radius=one_radius)
        strategy.step_post_backward(params, {}, state, step, info, packed=packed)
    dense = [make_info(40, step) for step in range(3)]
    grads = torch.cat([info["means2d"].grad for info in dense]).double() * (1 + absgrad)
    radii = torch.cat([info["radii"] for info in dense])
    want = {
        "grad2d": (2 * (75 * grads[..., 0]).hypot(50 * grads[..., 1])).sum(0),
        "count": (radii[..., 0] > 0).sum(0),
        "radii": radii.amax((0, 2)) / 150,
    }
    assert_close({key: state[key].cpu() for key in want}, want, rtol=1e-5, atol=0, check_dtype=False)


def test_default_refines_and_resets_on_schedule(device):
    strategy = DefaultStrategy(
        refine_start_iter=2, refine_every=2, reset_every=6, pause_refine_after_reset=1, refine_stop_iter=12,
        grow_grad2d=0, prune_scale3d=9, prune_opa=1e-6,
    )  # fmt: skip
    params, optimizers, *_ = start(30, device)
    state, grew, reset = strategy.initialize_state(), [], []
    for step in range(15):
        count = len(params["means"])
        params["opacities"].data.fill_(1.0)
        strategy.step_post_backward(params, optimizers, state, step, make_info(count, step, device))
        grew += [step] * (len(params["means"]) > count)
        reset += [step] * bool(params["opacities"].max() < 0)
    assert grew == [4, 8, 10] and reset == [6]


def test_default_duplicates_splits_and_prunes_by_its_thresholds(device):
    params, optimizers, *_ = start(7, device)
    # Stays, duplicates, splits, splits for its radius, is faint, is huge, and fills the image.
    params["scales"].data.copy_(torch.tensor([0.03, 0.019, 0.021, 0.01, 0.01, 0.21, 0.01]).log()[:, None])
    params["opacities"].data.copy_(torch.tensor([0.0051, 0.5, 0.5, 0.5, 0.0049, 0.5, 0.5]).logit())
    params["sh0"].data.copy_(torch.arange(7.0)[:, None, None])
    info = make_info(7, 0, device, cameras=1)
    info["means2d"].grad[0] = torch.tensor([[1.9e-4], [2.1e-4], [2.1e-4], *[[0]] * 4]) * torch.tensor(
        [1 / 75, 0]
    )
    info["radii"][0] = torch.tensor([7, 1, 1, 8, 1, 1, 23])[:, None]
    strategy = DefaultStrategy(refine_scale2d_stop_iter=4000)
    state = strategy.initialize_state(scene_scale=2)
    strategy.step_post_backward(params, optimizers, state, 3100, info)
    assert params["sh0"][:, 0, 0].tolist() == [0, 1, 1, 2, 3, 2, 3]
    assert all(state[key].tolist() == [0] * 7 for key in ("grad2d", "count", "radii"))


def test_mcmc_grows_by_a_twentieth_to_its_cap_and_revives_the_dead(device):
    strategy = MCMCStrategy(cap_max=225, refine_start_iter=2, refine_every=2)
    params, optimizers, *_ = start(200, device)
    state, counts = strategy.initialize_state(), []
    assert params["opacities"].sigmoid().min() < 0.004
    for step in range(11):
        strategy.step_post_backward(params, optimizers, state, step, {}, lr=1e-4)
        counts.append(len(params["means"]))
    assert counts == [200] * 4 + [210] * 2 + [220] * 2 + [225] * 3
    assert params["opacities"].sigmoid().min() > 0.00499


@pytest.mark.parametrize("package", [gsplat, v1_4], ids=["1.5", "1.4"])
@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("mcmc", [False, True], ids=["default", "mcmc"])
def test_a_loop_like_splatfactos(device, package, packed, mcmc):
    """Its opacities are `(N, 1)`, it has an optimiser of other things, and it reads absgrad."""
    torch.manual_seed(0)
    params = make_params(100, device, opacities=(1,), shN=(0, 3))
    params["scales"].data += 2
    params["frozen"] = torch.nn.Parameter(torch.arange(100.0, device=device), requires_grad=False)
    viewmat = torch.eye(4, device=device)[None]
    viewmat[0, 2, 3] = 5
    trained = {key: param for key, param in params.items() if key != "frozen"}
    trained["camera_opt"] = viewmat.requires_grad_()
    optimizers = {
        key: torch.optim.Adam([param], 0.05 * (key != "camera_opt")) for key, param in trained.items()
    }
    K = torch.tensor([[[40.0, 0, 16], [0, 40, 12], [0, 0, 1]]], device=device)
    options = {"refine_start_iter": 0, "refine_every": 5}
    strategy = (
        package.MCMCStrategy(**options)
        if mcmc
        else package.DefaultStrategy(absgrad=True, refine_scale2d_stop_iter=8, **options)
    )
    state, losses = strategy.initialize_state(), []
    for step in range(15):
        image, _, info = package.rasterization(
            params["means"], params["quats"], params["scales"].exp(), params["opacities"].sigmoid()[:, 0],
            torch.cat([params["sh0"], params["shN"]], 1), viewmat, K, 32, 24, sh_degree=0, packed=packed,
            absgrad=True,
        )  # fmt: skip
        strategy.step_pre_backward(params, optimizers, state, step, info)
        losses.append((image - 0.8).abs().mean())
        losses[-1].backward()
        for optimizer in optimizers.values():
            optimizer.step()
            optimizer.zero_grad()
        strategy.step_post_backward(
            params, optimizers, state, step, info, **{"lr": 1e-5} if mcmc else {"packed": packed}
        )
    assert losses[-1] < 0.7 * losses[0]
    assert len(params["frozen"]) == len(params["means"]) > 100 and not params["frozen"].requires_grad


@pytest.mark.cuda
def test_a_step_without_refinement_does_not_wait_for_the_gpu():
    params, optimizers, *_ = start(40, "cuda")
    default, mcmc = DefaultStrategy(refine_scale2d_stop_iter=9), MCMCStrategy()
    state, mcmc_state = default.initialize_state(), mcmc.initialize_state()
    infos = [make_info(40, 0, "cuda", packed=packed) for packed in (False, True)]
    selective = gsplat.SelectiveAdam([params["means"]], 1e-15, (0.9, 0.999))
    try:
        for mode in ("default", "error"):  # the first step uploads constants
            torch.cuda.set_sync_debug_mode(mode)
            for info in infos:
                default.step_post_backward(params, optimizers, state, 1, info)
            mcmc.step_post_backward(params, optimizers, mcmc_state, 1, {}, 1e-4)
            selective.step(state["count"])
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert state["count"].max() == 8


@pytest.mark.parametrize("strategy", [DefaultStrategy(), MCMCStrategy()], ids=["default", "mcmc"])
def test_check_sanity(strategy):
    params, optimizers, *_ = start(3)
    strategy.check_sanity(params, optimizers)
    optimizers["sh0"].add_param_group({"params": torch.zeros(1)})
    with pytest.raises(AssertionError, match=r"optimizers\['sh0'\]: expected one param_group, got 2"):
        strategy.check_sanity(params, optimizers)
    del optimizers["sh0"]
    with pytest.raises(AssertionError, match="expected the keys"):
        strategy.check_sanity(params, optimizers)
    del params["sh0"], params["quats"], optimizers["quats"]
    with pytest.raises(AssertionError, match="lacks 'quats'"):
        strategy.check_sanity(params, optimizers)


def test_mistakes_are_named_and_change_nothing():
    params, optimizers, state, before = start(3)
    with pytest.raises(ValueError, match=r"mask: expected shape \(3,\)"):
        ops.remove(params, optimizers, state, torch.ones(2, dtype=torch.bool))
    with pytest.raises(AssertionError, match="lacks 'shN'"):
        ops.remove(
            params, {key: optimizers[key] for key in params if key != "shN"}, state, torch.ones(3).bool()
        )
    info = make_info(3, 0)
    with pytest.raises(ValueError, match="packed: is True"):
        DefaultStrategy().step_post_backward(params, optimizers, {}, 0, info, packed=True)
    info["means2d"] = torch.zeros(2, 3, 2)
    for absgrad, remedy in ((False, "call step_pre_backward"), (True, "absgrad=True")):
        with pytest.raises(RuntimeError, match=remedy):
            DefaultStrategy(absgrad=absgrad).step_post_backward(params, optimizers, {}, 0, info)
    info["means2d"] = torch.zeros(1, 2, 3, 2)
    info["means2d"].grad = torch.ones(1, 2, 3, 2)
    with pytest.raises(ValueError, match=r"has the batch axes \(1,\)"):
        DefaultStrategy().step_post_backward(params, optimizers, {}, 0, info)
    assert_close(snapshot(params, optimizers), before, rtol=0, atol=0)


def test_an_edit_gives_the_optimizer_a_parameter_that_a_checkpoint_replaced():
    params, optimizers, state, _ = start(6)
    params["means"] = torch.nn.Parameter(torch.ones(6, 3))
    ops.remove(params, optimizers, state, torch.arange(6) < 2)
    optimizer = optimizers["means"]
    assert not optimizer.state_dict()["state"]
    optimizer.param_groups[0]["lr"], params["means"].grad = 0.25, torch.ones(4, 3)
    optimizer.step()
    assert_close(params["means"].detach(), torch.full((4, 3), 0.75))


def test_an_edit_refuses_an_optimizer_of_several_other_parameters():
    params, optimizers, state, _ = start(6)
    optimizers["sh0"] = torch.optim.Adam([params["means"], params["quats"]])
    with pytest.raises(AssertionError, match="none of its 2 parameters"):
        ops.remove(params, optimizers, state, torch.arange(6) < 2)
    assert all(len(param) == 6 for param in params.values())


def test_the_scene_scale_may_be_a_tensor():
    def count_after_refining(scene_scale):
        params, optimizers, *_ = start(50)
        strategy = DefaultStrategy(grow_grad2d=1e-4)
        state = strategy.initialize_state(scene_scale)
        strategy.step_post_backward(params, optimizers, state, 600, make_info(50, 0))
        return len(params["means"])

    assert count_after_refining(torch.tensor(2.0)) == count_after_refining(2.0) != 50


@pytest.mark.parametrize("packed", [False, True])
def test_a_state_that_missed_an_edit_is_an_error(packed):
    params, optimizers, *_ = start(50)
    strategy = DefaultStrategy()
    state = strategy.initialize_state()
    strategy.step_post_backward(params, optimizers, state, 0, make_info(50, 0, packed=packed))
    ops.remove(params, optimizers, {}, torch.arange(50) < 10)
    with pytest.raises(ValueError, match="has 50 rows for 40 Gaussians"):
        strategy.step_post_backward(params, optimizers, state, 1, make_info(40, 0, packed=packed))
