"""The contract that every op keeps with PyTorch: dispatch, torch.compile, autograd, dtypes and CUDA streams.

A new op needs an entry in `OPS`. Its numerical tests go in a file of its own.
"""

import inspect
import os
import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from unittest import mock

import numpy as np
import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.autograd import forward_ad
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.utils._python_dispatch import TorchDispatchMode

from renderkit import ops
from renderkit.compat.gsplat import functional
from renderkit.ops import neighbors, registry
from renderkit.ops.native import kernels
from renderkit.ops.spheres import render_spheres
from tests import boxes
from tests.agreement import GRADIENT_TOLERANCE, OUTPUT_TOLERANCE, assert_near
from tests.compat import test_gsplat_functional
from tests.ops import (
    test_gaussians2d,
    test_gaussians3d,
    test_grouping,
    test_hashgrid,
    test_medium,
    test_mvp,
    test_neighbors,
    test_point_search,
    test_ssim,
    test_unsorted_raster,
)
from tests.random_gaussians import random_gaussians
from tests.unsorted_raster import POINTS, SPHERES

COUNT, WIDTH, HEIGHT = 30, 20, 12


@dataclass(frozen=True)
class Op:
    inputs: Callable
    """`(count, width, height)` to CPU tensors by name."""
    call: Callable
    """`(tensors, width, height)` to a sequence of outputs."""
    reference_test: Callable
    """`(device)`: one of the op's own comparisons with its reference, to run on the portable kernels."""
    variants: tuple[Callable, ...] = ()
    """Further calls, for `opcheck`, whose registered ops have other outputs or shapes."""
    sum_tolerance: float = 0
    """How much the order of a sum, as by float atomics, may change a gradient, relative to its maximum."""
    differentiable: bool = True
    capturable: bool = True
    """False if it synchronises with the host, which a CUDA graph cannot capture."""
    fullgraph: bool = True
    """False if it breaks a compiled graph."""
    replay_changes: str | None = None
    """The input to change between a CUDA graph's capture and its replay. By default it is the first."""


def uniform(**shapes):
    generator = torch.Generator().manual_seed(0)
    return {name: torch.rand(shape, generator=generator) for name, shape in shapes.items()}


def gaussians2d_inputs(count, width, height):
    tensors = uniform(means=(count, 2), cholesky=(count, 3), colors=(count, 3))
    tensors["means"] *= torch.tensor([width, height])
    tensors["cholesky"] = 0.5 + 4 * tensors["cholesky"]
    return tensors


def spheres_with_hits(tensors, width, height):
    *arrays, viewmat, K = tensors.values()
    camera = ops.Camera(viewmat, K, width, height)
    return render_spheres(arrays, camera, 0.1, 0.2, 7.0, 1e-6, n_track=3, return_hits=True)


def mixed_medium(tensors, width, height):
    medium, splats = test_medium.make_medium(tensors, width, height)
    return [*medium.march(None, splats), *splats.rasterize()]


def hashgrid_inputs(count, *_):
    x, table = test_hashgrid.random_inputs(count, channels=4)
    return {"x": x, "table": table[0]}


def hashgrid(tensors, *_, offsets=(0, 216, 1216, 1313, 1569)):
    return [ops.hashgrid(**tensors, offsets=offsets, **test_hashgrid.SETTINGS)]


def packed_searches(tensors, *_):
    points, queries = tensors.values()
    offsets, query_offsets = [10, len(points)], [4, len(queries)]
    samples = ops.farthest_points(points, 7, offsets=offsets, sample_offsets=[3, 7])
    return [
        *ops.knn(points, None, 5, offsets=offsets),
        *ops.knn(points, queries, 3, offsets=offsets, query_offsets=query_offsets),
        *ops.knn(points, points[samples], 2),
        samples,
    ]


def searches_in_any_dimension(tensors, *_):
    points, queries = neighbors.check_clouds(**tensors)
    plane = points[..., :2].contiguous()
    return [
        neighbors.nearest_neighbors(points, queries, 5),
        neighbors.nearest_neighbors(plane, plane, 3, norm=1),
        neighbors.ball_query(points, queries, 4, 0.8),
        neighbors.farthest_points_nd(points, 7),
    ]


def neighbor_distances(tensors, *_):
    points, queries = neighbors.check_clouds(**tensors)
    return [neighbors.neighbor_distances(points, queries, neighbors.ball_query(points, queries, 4, 0.8))]


def feature_clouds(count, *_):
    return uniform(points=(2, count, 5), queries=(2, 9, 5))


def unsorted_raster(kind, variant):
    return Op(
        partial(kind.random_scene, channels=4),
        kind.render,
        partial(test_unsorted_raster.test_cameras, kind=kind, model="fisheye"),
        variants=(variant,),
        replay_changes="radii",
    )


_KNN = Op(
    lambda count, *_: uniform(points=(count, 3)),
    lambda tensors, *_: ops.knn(tensors["points"], None, 5),
    test_point_search.test_neighbors_agree_with_float64,
    variants=(lambda tensors, *_: ops.knn(tensors["points"].view(2, -1, 3), None, 5),),
    differentiable=False,
)

OPS = {
    "gaussians2d": Op(
        gaussians2d_inputs,
        lambda tensors, width, height: [ops.gaussians2d(**tensors, width=width, height=height)],
        partial(test_gaussians2d.test_any_channel_count, channels=3),
    ),
    "gaussians3d": Op(
        lambda *sizes: random_gaussians(*sizes, row=(4, 3)) | {"background": torch.ones(3)},
        partial(test_gaussians3d.render, sh_degree=1),
        partial(test_gaussians3d.test_cameras_and_modes, model="fisheye", antialiased=True),
        variants=(partial(test_gaussians3d.render, sh_degree=1, antialiased=True),),
        sum_tolerance=GRADIENT_TOLERANCE,
        capturable=False,
    ),
    "gaussians3d with a capacity": Op(
        lambda *sizes: random_gaussians(*sizes, row=(25, 3)) | {"background": torch.ones(3)},
        partial(test_gaussians3d.render, sh_degree=1, capacity=50_000),
        partial(test_gaussians3d.test_sh_of_any_channel_count, degree=4, channels=7),
        variants=(partial(test_gaussians3d.render, sh_degree=4, capacity=1000),),
        sum_tolerance=GRADIENT_TOLERANCE,
    ),
    "SH and covariances": Op(
        lambda count, *_: {
            name: 0.5 + tensor
            for name, tensor in uniform(
                dirs=(count, 3), coeffs=(count, 25, 2), quats=(count, 4), scales=(count, 3)
            ).items()
        },
        lambda tensors, *_: [
            functional.spherical_harmonics(4, tensors["dirs"], tensors["coeffs"]),
            *functional.quat_scale_to_covar_preci(tensors["quats"], tensors["scales"]),
        ],
        partial(test_gsplat_functional.test_covariances_and_precisions, shape=(9,), triu=False),
    ),
    "spheres": unsorted_raster(SPHERES, spheres_with_hits),
    "points": unsorted_raster(
        POINTS, lambda *arguments: POINTS.render(*arguments, mode="norm", return_fragments=True)[1]
    ),
    "mvp": Op(
        partial(boxes.random_boxes, warp=(2, 2, 2)),
        boxes.render,
        partial(test_mvp.test_cameras, model="fisheye", warp=(2, 3, 4)),
        sum_tolerance=1e-5,
        replay_changes="inverse_scales",
    ),
    "mvp with gaussians3d": Op(
        test_medium.random_scene,
        mixed_medium,
        partial(test_medium.test_cameras, model="pinhole", density=0.3, count=25),
        sum_tolerance=GRADIENT_TOLERANCE,
        capturable=False,
        fullgraph=False,
    ),
    "hashgrid": Op(
        hashgrid_inputs,
        hashgrid,
        partial(test_hashgrid.test_against_the_reference, mode="fast_hash", dimensions=3, channels=2),
        variants=(lambda tensors, *_: hashgrid(tensors | {"table": tensors["table"].expand(2, -1, -1)}),),
        sum_tolerance=GRADIENT_TOLERANCE,
    ),
    "knn": _KNN,
    "farthest_points": replace(
        _KNN,
        call=lambda tensors, *_: [ops.farthest_points(tensors["points"], 40)],
        reference_test=partial(test_point_search.test_counts_around_block_sizes, count=2049),
        variants=(lambda tensors, *_: [ops.farthest_points(tensors["points"].view(2, -1, 3), 7)],),
    ),
    "searches with offsets": Op(
        lambda count, *_: uniform(points=(count, 3), queries=(9, 3)),
        packed_searches,
        test_point_search.test_non_finite_points_are_skipped,
        differentiable=False,
        capturable=False,
    ),
    "searches in any dimension": Op(
        feature_clouds,
        searches_in_any_dimension,
        partial(test_neighbors.test_counts_around_block_sizes, count=2049),
        differentiable=False,
    ),
    "neighbor_distances": Op(
        feature_clouds,
        neighbor_distances,
        partial(test_neighbors.test_distances_and_gradients, dims=7, norm=1),
        sum_tolerance=2e-6,
    ),
    "group": Op(
        lambda count, *_: dict(
            zip(("features", "index"), test_grouping.random_inputs(count, 8, (count, 4)), strict=True)
        ),
        lambda tensors, *_: [ops.group(**tensors)],
        partial(test_grouping.test_any_channel_count, channels=9),
        sum_tolerance=2e-6,
        capturable=False,
    ),
    "ssim": Op(
        lambda _, width, height: uniform(a=(height, width, 3), b=(height, width, 3)),
        lambda tensors, *_: [ops.ssim(**tensors)],
        partial(test_ssim.test_matches_the_reference, size=(43, 42)),
        variants=(lambda tensors, *_: [ops.ssim(tensors["a"].expand(2, -1, -1, -1), tensors["b"])],),
    ),
}


def each_op(condition=lambda op: True):
    return pytest.mark.parametrize(
        "op", [pytest.param(op, id=name) for name, op in OPS.items() if condition(op)]
    )


each_differentiable_op = each_op(lambda op: op.differentiable)


def make_inputs(op, device, count=COUNT, width=WIDTH, height=HEIGHT):
    return {name: tensor.to(device) for name, tensor in op.inputs(count, width, height).items()}


def resized_inputs(op, device, extra):
    """Larger inputs, and the width. With a camera only the image grows, as a symbolic N is slow to trace."""
    tensors = make_inputs(op, device)
    if "viewmat" not in tensors:
        tensors = make_inputs(op, device, COUNT + extra, WIDTH + extra)
    return tensors, WIDTH + extra


def as_leaves(tensors):
    """Aliases of the tensors, with their strides and alignment, of which the floats require a gradient."""
    return {name: value.detach().requires_grad_(value.is_floating_point()) for name, value in tensors.items()}


def grad_output(output):
    """Noise that is computed on the device, since a CUDA graph cannot capture an upload."""
    indices = torch.arange(1, output.numel() + 1, dtype=torch.float64, device=output.device)
    return indices.square().sin().float().view(output.shape)


def backward(outputs, leaves, grad_outputs=None, retain_graph=False):
    """The gradient of each leaf that requires one."""
    outputs = [output for output in outputs if output.requires_grad]
    leaves = {name: leaf for name, leaf in leaves.items() if leaf.requires_grad}
    if not outputs:
        return {}
    grads = torch.autograd.grad(
        outputs,
        list(leaves.values()),
        grad_outputs or [grad_output(output) for output in outputs],
        retain_graph=retain_graph,
        materialize_grads=True,
    )
    return dict(zip(leaves, grads, strict=True))


def run(call, tensors, width=WIDTH, height=HEIGHT):
    """Both passes: the outputs, and the gradients by name."""
    leaves = as_leaves(tensors)
    outputs = call(leaves, width, height)
    return [output.detach() for output in outputs], backward(outputs, leaves)


def assert_same(op, got, want):
    """Asserts that two results of `run` are bitwise equal, but for the order of the gradients' sums."""
    torch.testing.assert_close(got[0], want[0], rtol=0, atol=0)
    assert got[1].keys() == want[1].keys() and bool(want[1]) == op.differentiable
    for name, grad in got[1].items():
        # A float16 gradient may then also round the other way.
        tolerance = 2e-3 if op.sum_tolerance and grad.dtype == torch.float16 else op.sum_tolerance
        assert_near(grad, want[1][name].to(grad.dtype).cpu(), tolerance)


class DispatchRecorder(TorchDispatchMode):
    """Records the calls of renderkit's registered ops, as `(overload, arguments)`."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.namespace == "renderkit":
            self.calls.append((func, args))
        return func(*args, **kwargs or {})


def registered_calls(function):
    """Runs it through the dispatcher, which plain tensors otherwise bypass."""
    with mock.patch.object(registry, "_PLAIN_TYPES", ()), DispatchRecorder() as recorder:
        function()
    return recorder.calls


def test_every_public_op_has_an_entry():
    assert {name for name in ops.__all__ if inspect.isfunction(getattr(ops, name))} <= OPS.keys()


def test_the_entries_reach_every_registered_op():
    calls = registered_calls(lambda: [run(op.call, make_inputs(op, "cpu")) for op in OPS.values()])
    registered = {name for name in torch._C._dispatch_get_all_op_names() if name.startswith("renderkit::")}
    assert {func.name() for func, _ in calls} == registered


@pytest.mark.slow
@each_op()
def test_opcheck(device, filled_memory, op):
    leaves = as_leaves(make_inputs(op, device, count=12))
    calls = registered_calls(lambda: [call(leaves, WIDTH, HEIGHT) for call in (op.call, *op.variants)])
    assert calls
    for func, arguments in calls:
        arguments = [
            value.detach().requires_grad_(value.requires_grad) if isinstance(value, torch.Tensor) else value
            for value in arguments
        ]
        assert set(torch.library.opcheck(func, tuple(arguments)).values()) == {"SUCCESS"}


@pytest.mark.slow
@each_op(lambda op: op.fullgraph)
def test_compiles_to_one_graph_for_all_sizes(device, op):
    """Ten sizes are more than dynamo recompiles for, so it fails unless the sizes are symbolic."""
    torch.compiler.reset()
    compiled = torch.compile(lambda *arguments: op.call(*arguments), fullgraph=True, backend="aot_eager")
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        for extra in range(10):
            tensors, width = resized_inputs(op, device, extra)
            assert_same(op, run(compiled, tensors, width), run(op.call, tensors, width))


@pytest.mark.slow
@each_op()
def test_compiles_across_graph_breaks(device, op):
    def with_graph_break(tensors, *size):
        tensors = {name: tensor.clone() for name, tensor in tensors.items()}
        torch._dynamo.graph_break()
        return op.call(tensors, *size)

    torch.compiler.reset()
    compiled = torch.compile(with_graph_break, backend="aot_eager")
    for extra in range(2 if op.fullgraph else 1):  # the second size makes the shapes symbolic
        tensors, width = resized_inputs(op, device, extra)
        assert_same(op, run(compiled, tensors, width), run(op.call, tensors, width))


@pytest.mark.slow
@each_op()
def test_meta_and_fake_tensors_give_the_shapes_and_dtypes(op):
    def describe(call, tensors):
        return [(value.shape, value.dtype) for value in call(tensors, WIDTH, HEIGHT) if value is not None]

    for call in (op.call, *op.variants):
        tensors = make_inputs(op, "cpu")
        want = describe(call, tensors)
        assert describe(call, make_inputs(op, "meta")) == want
        with FakeTensorMode(allow_non_fake_inputs=True, shape_env=ShapeEnv()) as mode:
            assert describe(call, {name: mode.from_tensor(value) for name, value in tensors.items()}) == want


@each_op()
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_the_outputs_are_the_same_without_autograd(device, op, mode):
    tensors = make_inputs(op, device)
    with mode():
        got = list(op.call(as_leaves(tensors), WIDTH, HEIGHT))
    assert not any(output.requires_grad for output in got)
    for output, want in zip(got, run(op.call, tensors)[0], strict=True):
        assert_near(output, want.cpu(), OUTPUT_TOLERANCE if device == "cuda" else 0)


CONVERSIONS = {
    "float64": lambda _, tensor: tensor.double(),
    "float16": lambda _, tensor: tensor.half(),
    "transposed": lambda _, tensor: tensor.transpose(0, -1).contiguous().transpose(0, -1),
    "unaligned": lambda _, tensor: torch.cat([tensor.new_zeros(1), tensor.flatten()])[1:].view_as(tensor),
    "viewmat on the cpu": lambda name, tensor: tensor.cpu() if name == "viewmat" else tensor,
}


@each_op()
@pytest.mark.parametrize("conversion", CONVERSIONS)
def test_other_dtypes_and_layouts_are_converted_under_autocast(device, op, conversion):
    tensors = make_inputs(op, device)
    floats = {name: value.half().float() for name, value in tensors.items() if value.is_floating_point()}
    converted = {name: CONVERSIONS[conversion](name, value) for name, value in floats.items()}

    def call(*arguments):
        with torch.autocast(device):
            return op.call(*arguments)

    assert_same(op, run(call, tensors | converted, np.int64(WIDTH)), run(op.call, tensors | floats))


@each_differentiable_op
def test_gradients_of_one_input_from_one_output(device, op):
    """The kernels skip the gradients that are not needed, and the outputs that the loss does not use."""
    tensors = make_inputs(op, device)
    leaves = as_leaves(tensors)
    outputs = op.call(leaves, WIDTH, HEIGHT)
    indices = range(len(outputs))
    for used in {tuple(indices), *zip(indices)}:
        want = backward(
            outputs, leaves, [grad_output(outputs[k]) * (k in used) for k in indices], retain_graph=True
        )
        for name in want:
            leaf = as_leaves({name: tensors[name]})
            alone = op.call(tensors | leaf, WIDTH, HEIGHT)
            got = backward([alone[k] for k in used], leaf).get(name, torch.zeros_like(leaf[name]))
            assert_near(got, want[name].cpu(), GRADIENT_TOLERANCE)


@each_differentiable_op
def test_outputs_may_be_changed_in_place_and_differentiated_twice(device, op):
    tensors = make_inputs(op, device)
    want = run(lambda *arguments: [2 * output for output in op.call(*arguments)], tensors)
    assert all(grad.any() for grad in want[1].values())
    leaves = as_leaves(tensors)
    outputs = [output.mul_(2) for output in op.call(leaves, WIDTH, HEIGHT)]
    for _ in range(2):
        assert_same(op, (outputs, backward(outputs, leaves, retain_graph=True)), want)


@each_op(lambda op: op.differentiable and op is not OPS["hashgrid"])
def test_a_second_derivative_is_an_error(op):
    leaves = as_leaves(make_inputs(op, "cpu"))
    loss = op.call(leaves, WIDTH, HEIGHT)[0].sum()
    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.autograd.grad(loss, next(iter(leaves.values())), create_graph=True)


@each_differentiable_op
def test_a_traced_call_s_second_derivative_is_an_error(op):
    leaves = as_leaves(make_inputs(op, "cpu"))
    with mock.patch.object(registry, "_PLAIN_TYPES", ()):
        loss = op.call(leaves, WIDTH, HEIGHT)[0].sum()
    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.autograd.grad(loss, next(iter(leaves.values())), create_graph=True)


@each_differentiable_op
def test_a_zero_gradient_that_has_no_memory(device, op):
    leaves = as_leaves(make_inputs(op, device))
    grads = backward([output.sgn() for output in op.call(leaves, WIDTH, HEIGHT)], leaves)
    assert grads and not any(grad.any() for grad in grads.values())


@each_differentiable_op
def test_forward_mode_is_an_error_rather_than_zero(op):
    tensors = make_inputs(op, "cpu")
    for name in [name for name, tensor in tensors.items() if tensor.is_floating_point()][:2]:
        primal, tangent = tensors[name], torch.ones_like(tensors[name])

        def call(value, name=name):
            return op.call(tensors | {name: value}, WIDTH, HEIGHT)[0]

        with pytest.raises(NotImplementedError, match="no forward-mode"):
            torch.func.jvp(call, (primal,), (tangent,))
        with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="no forward-mode"):
            call(forward_ad.make_dual(primal, tangent))


def run_with_simd(root, simd, variable, code):
    """The kernels read the variable once, so this takes a new process."""
    script = f"from renderkit.ops.native import kernels; assert kernels.simd == {simd!r}\n{code}"
    subprocess.run([sys.executable, "-c", script], cwd=root, env=os.environ | {variable: "1"}, check=True)


@pytest.mark.slow
def test_the_portable_kernels_agree_with_the_references(root):
    code = "from tests.ops.test_contract import OPS\nfor op in OPS.values(): op.reference_test('cpu')"
    run_with_simd(root, "portable", "RENDERKIT_PORTABLE", code)


@pytest.mark.slow
@pytest.mark.skipif(kernels.simd != "AVX-512", reason="the other tests run this code")
def test_the_avx2_rasterizer_agrees_with_the_reference(root):
    code = "from tests.ops.test_gaussians3d import test_early_termination; test_early_termination('cpu')"
    run_with_simd(root, "AVX2", "RENDERKIT_NO_AVX512", code)


# Less and more than one block of the GPU's radix sort, which takes 2,048 keys.
cuda_counts = pytest.mark.parametrize("count", [200, 5000])
CUDA_SIZE = 200, 100


@pytest.mark.cuda
@cuda_counts
@each_op()
def test_runs_on_a_side_stream(op, count):
    tensors, stream = make_inputs(op, "cuda", count, *CUDA_SIZE), torch.cuda.Stream()
    want = run(op.call, tensors, *CUDA_SIZE)
    late = {name: torch.zeros_like(tensor) for name, tensor in tensors.items()}
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        torch.cuda._sleep(20_000_000)  # cycles, so that a kernel on any other stream would read zeros
        for name, tensor in tensors.items():
            late[name].copy_(tensor)
        got = run(op.call, late, *CUDA_SIZE)
    stream.synchronize()
    assert_same(op, got, want)


@pytest.mark.cuda
@cuda_counts
@each_op(lambda op: op.capturable)
def test_a_cuda_graph_replays_both_passes_on_new_values(op, count):
    tensors, graph = make_inputs(op, "cuda", count, *CUDA_SIZE), torch.cuda.CUDAGraph()
    before = run(op.call, tensors, *CUDA_SIZE)
    with torch.cuda.graph(graph, stream=torch.cuda.Stream()):
        got = run(op.call, tensors, *CUDA_SIZE)
    changed = tensors[op.replay_changes or next(iter(tensors))]
    changed.copy_(3 * changed.flip(0))
    graph.replay()
    assert_same(op, got, run(op.call, tensors, *CUDA_SIZE))
    assert not torch.equal(got[0][0], before[0][0])
