"""`renderkit doctor`."""

import math
import platform
from typing import Any

import typer

from renderkit import __version__
from renderkit.cli.console import open_console
from renderkit.cli.errors import ExitCode
from renderkit.cli.options import DebugOption, DeviceOption, JsonOption, QuietOption
from renderkit.cli.printing import format_table
from renderkit.device_names import parse_device

EXAMPLES = ["renderkit doctor", "renderkit doctor --device cuda:1"]

_REBUILD = "rebuild on this machine with `pip install --force-reinstall --no-deps --no-cache-dir .`"


def doctor(
    device: DeviceOption = "auto",
    as_json: JsonOption = False,
    quiet: QuietOption = False,
    debug: DebugOption = False,
) -> None:
    """Say what was built, try each device, and say how to mend a mismatch."""
    with open_console(as_json, quiet, debug) as console:
        summary, text = _diagnose(device)
        console.print_result(summary, text)
    if any(entry["problem"] for entry in summary["devices"].values()):
        raise typer.Exit(ExitCode.MACHINE_FAILED)


def _diagnose(device_name: str) -> tuple[dict[str, Any], str]:
    """Tests the CPU and each GPU, or only the GPU that is named. Returns the summary and its text."""
    import torch

    from renderkit.ops.native import choose_device, kernels, why_no_cuda

    (kind, index), no_cuda = parse_device(device_name), why_no_cuda()
    indices = range(0 if no_cuda else torch.cuda.device_count())
    if kind == "cuda" and (index or 0) not in indices:
        choose_device(device_name)  # which says why there is no such GPU
    gpus = {f"cuda:{i}": torch.cuda.get_device_properties(i) for i in indices if index in (None, i)}
    threads = torch.get_num_threads() if kernels.threaded else 1
    names = {"cpu": f"{kernels.simd}, {threads} thread(s)"}
    names.update({device: f"{gpu.name}, sm_{gpu.major}{gpu.minor}" for device, gpu in gpus.items()})
    devices = {device: {"name": name, "problem": _smoke_test(device)} for device, name in names.items()}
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
    rows += [[device, f"{entry['name']}: {entry['problem'] or 'works'}"] for device, entry in devices.items()]
    if no_cuda:
        rows.append(["cuda", f"not available: {no_cuda}"])
    return summary, format_table(rows)


def _smoke_test(device: str) -> str | None:
    """Renders one Gaussian, whose sum and gradient are known. Returns what went wrong, if anything."""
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
