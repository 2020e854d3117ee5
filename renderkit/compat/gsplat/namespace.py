"""gsplat's tree of modules, as a table: each name is ours, or a placeholder that raises when it is called.

The modules are entered in `sys.modules`, so one that only repeats other modules' names needs no file.
"""

import importlib.util
import sys
from collections.abc import Mapping
from functools import cache
from importlib.machinery import ModuleSpec
from typing import Any, NoReturn

_KERNELS = """
    fully_fused_projection fully_fused_projection_2dgs fully_fused_projection_with_ut isect_offset_encode
    isect_tiles rasterize_to_pixels rasterize_to_pixels_2dgs rasterize_to_pixels_eval3d spherical_harmonics
    RollingShutterType CameraModel RendererConfig RendererConfig_MixedBatch RendererConfig_ParallelBatch
"""
_FUNCTIONS = f"""
    {_KERNELS} proj quat_scale_to_covar_preci rasterize_to_indices_in_range rasterize_to_indices_in_range_2dgs
    world_to_cam
"""
_RASTERIZATIONS = """
    rasterization rasterization_2dgs rasterization_2dgs_inria_wrapper rasterization_inria_wrapper
    RasterizeMode RenderMode
"""
_FTHETA = "FThetaCameraDistortionParameters FThetaPolynomialType"
_COLLECTIVES = "all_gather_int32 all_gather_tensor_list all_to_all_int32 all_to_all_tensor_list"
_DEFAULT_OPS, _MCMC_OPS = "duplicate remove reset_opa split", "inject_noise_to_position relocate sample_add"

MODULES = {
    "": f"""
        {_FUNCTIONS} {_RASTERIZATIONS} accumulate accumulate_2dgs export_splats DefaultStrategy MCMCStrategy
        PngCompression SelectiveAdam Strategy __version__
    """,
    "_helper": "load_test_data",
    "compression": "PngCompression",
    "compression.png_compression": "PngCompression inverse_log_transform log_transform sort_splats",
    "compression.sort": "sort_splats",
    "cuda": "",
    "cuda._backend": "_C",
    "cuda._torch_impl": """
        accumulate _eval_sh_bases_fast _fisheye_proj _fully_fused_projection _isect_offset_encode _isect_tiles
        _ortho_proj _persp_proj _quat_scale_to_covar_preci _quat_scale_to_matrix _quat_to_rotmat
        _rasterize_to_pixels _spherical_harmonics _world_to_cam
    """,
    "cuda._torch_impl_2dgs": "accumulate_2dgs _fully_fused_projection_2dgs _rasterize_to_pixels_2dgs",
    "cuda._wrapper": f"{_FUNCTIONS} {_FTHETA} adam persp_proj UnscentedTransformParameters",
    "distributed": f"{_COLLECTIVES} cli",
    "exporter": """
        encode_morton3_vec export_splats pack_111011 pack_8888 pack_rotation pack_unorm part1by2_vec sh2rgb
        sort_centers splat2ply_bytes splat2ply_bytes_compressed splat2splat_bytes
    """,
    "optimizers": "SelectiveAdam",
    "optimizers.selective_adam": "SelectiveAdam adam",
    "profile": "profiler timeit",
    "relocation": "compute_relocation",
    "rendering": f"""
        {_KERNELS} {_RASTERIZATIONS} {_FTHETA} {_COLLECTIVES} depth_to_normal get_projection_matrix
    """,
    "strategy": "DefaultStrategy MCMCStrategy Strategy",
    "strategy.base": "Strategy",
    "strategy.default": f"{_DEFAULT_OPS} DefaultStrategy Strategy",
    "strategy.mcmc": f"{_MCMC_OPS} MCMCStrategy Strategy",
    "strategy.ops": f"""
        {_DEFAULT_OPS} {_MCMC_OPS} compute_relocation normalized_quat_to_rotmat quat_scale_to_covar_preci
        _multinomial_sample _update_param_with_optimizer
    """,
    "utils": """
        depth_to_normal depth_to_points get_projection_matrix inverse_log_transform log_transform
        normalized_quat_to_rotmat save_ply
    """,
    "version": "__version__",
}
"""The names in each module of gsplat 1.4.0 and 1.5.3, and the types that 1.6 adds. Parents come first."""

OPEN_MODULES = ("color_correct", "experimental", "losses", "scene", "stage")
"""Modules of gsplat 1.6. It has had no release to fix their names, so any public name is a placeholder."""


def populate(root: str, present: Mapping[str, Any]) -> None:
    """Gives the imported module `root` gsplat's names and submodules. `present` has those that work."""
    for path in (*MODULES, *OPEN_MODULES):
        name = f"{root}.{path}" if path else root
        if name not in sys.modules:
            sys.modules[name] = importlib.util.module_from_spec(ModuleSpec(name, None, is_package=True))
        members = vars(sys.modules[name])
        for key in MODULES.get(path, "").split():
            members.setdefault(key, present[key] if key in present else placeholder(key))
        if path in OPEN_MODULES:
            members["__getattr__"] = _any_placeholder
        if path:
            parent, _, child = name.rpartition(".")
            setattr(sys.modules[parent], child, sys.modules[name])


def alias(root: str) -> None:
    """Makes `import gsplat` and its submodules give those of `root`."""
    if (loaded := sys.modules.get("gsplat")) and not loaded.__name__.startswith("renderkit."):
        raise RuntimeError("gsplat itself is imported already; call install() before anything imports it")
    sys.modules["gsplat"] = sys.modules[root]
    sys.modules.update(
        {f"gsplat.{path}": sys.modules[f"{root}.{path}"] for path in (*MODULES, *OPEN_MODULES) if path}
    )


class Placeholder:
    """The base of each name that renderkit lacks. Those are classes, to serve in annotations too."""

    def __new__(cls, *args: Any, **kwargs: Any) -> NoReturn:
        name = next(base.__name__ for base in cls.__mro__ if Placeholder in base.__bases__)
        raise NotImplementedError(f"renderkit lacks gsplat's {name}; see its docs/porting-gsplat.md")


@cache
def placeholder(name: str) -> type:
    return type(name, (Placeholder,), {"__doc__": "A name of gsplat's that renderkit lacks."})


def _any_placeholder(name: str) -> type:
    if name.startswith("_"):
        raise AttributeError(name)
    return placeholder(name)
