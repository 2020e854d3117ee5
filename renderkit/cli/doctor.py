"""Say what was built, try each device, and say how to mend a mismatch."""

import argparse
import math
import platform
from typing import Any

from renderkit import __version__
from renderkit.cli.common import DONE, MACHINE_FAILED, conclude, table
from renderkit.device_names import parse_device

_REBUILD = "rebuild on this machine with `pip install --force-reinstall --no-deps --no-cache-dir .`"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """It has only the shared options."""


def run(options: argparse.Namespace) -> int:
    import torch

    from renderkit.ops.native import choose_device, kernels, why_no_cuda

    (kind, index), no_cuda = parse_device(options.device), why_no_cuda()
    indices = range(0 if no_cuda else torch.cuda.device_count())
    if kind == "cuda" and (index or 0) not in indices:
        choose_device(options.device)  # which says why there is no such GPU
    gpus = {f"cuda:{i}": torch.cuda.get_device_properties(i) for i in indices if index in (None, i)}
    threads = torch.get_num_threads() if kernels.threaded else 1
    names = {"cpu": f"{kernels.simd}, {threads} thread(s)"}
    names.update({device: f"{gpu.name}, sm_{gpu.major}{gpu.minor}" for device, gpu in gpus.items()})
    devices = {device: {"name": name, "problem": _try(device)} for device, name in names.items()}
    architectures = [f"sm_{number}" for number in kernels.cuda_architectures.split()]
    summary: dict[str, Any] = {
        "renderkit": __version__,
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        "cuda_compiler": kernels.cuda_version or None,
        "cuda_architectures": architectures,
        "cuda_unavailable": no_cuda,
        "devices": devices,
    }
    built = (
        f"CUDA {kernels.cuda_version} for {', '.join(architectures)}, and " if kernels.cuda_version else ""
    )
    rows = [[key, summary[key]] for key in ("renderkit", "python", "torch")] + [["built", f"{built}the CPU"]]
    rows += [[device, f"{about['name']}: {about['problem'] or 'works'}"] for device, about in devices.items()]
    if no_cuda:
        rows.append(["cuda", f"not available: {no_cuda}"])
    conclude(options, summary, table(rows))
    return MACHINE_FAILED if any(about["problem"] for about in devices.values()) else DONE


def _try(device: str) -> str | None:
    """Draws one Gaussian, whose sum and gradient are known. Returns what went wrong, if anything."""
    import torch

    from renderkit.ops import gaussians2d
    from renderkit.ops.native import on_device

    sigma = 3.0
    try:
        with on_device(torch.device(device)):
            means, cholesky, colors = (
                torch.tensor([row], device=device) for row in ([24.0, 24.0], [sigma, 0, sigma], [1.0])
            )
            total = gaussians2d(means, cholesky, colors.requires_grad_(), 48, 48, cutoff=7).sum()
            results = total.item(), torch.autograd.grad(total, colors)[0].item()
    except RuntimeError as error:
        reason = str(error).partition(". `")[0]
        old_driver = "driver" in reason or "toolchain" in reason
        return (
            f"{reason}; "
            + ("update the NVIDIA driver, or set CUDACXX to an older nvcc and " * old_driver)
            + _REBUILD
        )
    if all(math.isclose(result, 2 * math.pi * sigma**2, rel_tol=1e-4) for result in results):
        return None
    return f"gives wrong results; {_REBUILD}"
