"""Measures what `--geometry` costs a capture's fit, and how long its mesh takes.

python -m benchmarks.meshes CAPTURE... [--device cuda]
"""

import argparse
import tempfile
from pathlib import Path
from typing import Any

import renderkit
from benchmarks.tables import Row, format_table
from renderkit.errors import InputError

_WARM_UP_STEPS = 20


def measure(capture: Path, device: str, steps: int | None = None) -> Row:
    """Fits without and with `--geometry`, and makes a .glb of the second."""
    with tempfile.TemporaryDirectory() as folder:
        run = Path(folder, "run")
        renderkit.fit(
            capture, device=device, steps=min(steps or _WARM_UP_STEPS, _WARM_UP_STEPS), geometry=True
        )
        plain = renderkit.fit(capture, device=device, steps=steps).summary
        geometry = renderkit.fit(capture, run, device=device, steps=steps, geometry=True).summary
        mesh = renderkit.mesh(run, Path(folder, "mesh.glb"), device=device)
    return {
        "Capture": capture.name,
        "Device": mesh["device"],
        "Plain fit": _format_fit(plain),
        "`--geometry`": _format_fit(geometry),
        "`mesh`, s": f"{mesh['seconds']:.3g}",
        "Fused faces": f"{mesh['fused_faces'] / 1e6:.1f}M",
        "`depth_noise`": f"{mesh['depth_noise']:.2f}",
    }


def _format_fit(summary: dict[str, Any]) -> str:
    return f"{summary['psnr']:.2f} dB, {summary['fit_seconds']:.3g} s"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("captures", type=Path, nargs="+")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--steps", type=int)
    options = parser.parse_args()
    try:
        print(format_table([measure(path, options.device, options.steps) for path in options.captures]))
    except InputError as error:
        parser.error(str(error))


if __name__ == "__main__":
    main()
