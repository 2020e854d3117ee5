"""The work of `renderkit render`: a plan for each scene, then the renders, and what is said of each."""

import warnings
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from renderkit.cli.console import Console
from renderkit.cli.errors import ExitCode, explain_exception
from renderkit.cli.printing import print_error
from renderkit.cli.startup import load_torch
from renderkit.errors import InputError
from renderkit.ranks import Ranks
from renderkit.rendering.cameras import read_cameras
from renderkit.rendering.config import NAME_PLACEHOLDER, RenderConfig
from renderkit.rendering.inputs import RenderInputs
from renderkit.rendering.plan import RenderPlan, outline, output_path, plan_render, scene_names
from renderkit.scene.source import Overrides, SceneSource, read_source

if TYPE_CHECKING:
    import torch


class _Batch:
    """The summaries of a command's scenes, of which a bad one does not cost the others their renders."""

    def __init__(self, scenes: list[Path], console: Console) -> None:
        self.console, self.is_single = console, len(scenes) == 1
        self.summaries: dict[Path, dict[str, Any]] = {scene: {} for scene in scenes}

    @contextmanager
    def working_on(self, scene: Path) -> Iterator[None]:
        """Among several scenes, names this one in its messages, and records its bad input as its result."""
        if self.is_single:
            yield
            return

        def named(message: object) -> str:
            return str(message) if str(message).startswith(str(scene)) else f"{scene}: {message}"

        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: self.console.warning(named(message))
            try:
                yield
            except (InputError, OSError) as error:
                code, message = explain_exception(error)
                if code != ExitCode.BAD_INPUT:
                    raise
                print_error(named(message))
                self.summaries[scene] = {"error": message}

    def finish(self) -> ExitCode:
        renders = [{"scene": str(scene), **summary} for scene, summary in self.summaries.items()]
        if Ranks.from_env().is_main:
            self.console.print_result(renders[0] if self.is_single else {"renders": renders})
        return ExitCode.BAD_INPUT if any("error" in summary for summary in renders) else ExitCode.OK


def render_batch(
    scenes: list[Path],
    output: str | None,
    config: RenderConfig,
    overrides: Overrides,
    device_name: str,
    console: Console,
) -> ExitCode:
    """Renders each scene, and prints the summaries. All are checked before torch is imported."""
    batch, ranks = _Batch(scenes, console), Ranks.from_env()
    console.quiet |= not ranks.is_main
    files = {
        scene: output_path(output, name, config, several=not batch.is_single)
        for scene, name in scene_names(scenes).items()
    }
    cameras, sources, plans = read_cameras(config), {}, {}
    inputs = RenderInputs(cameras, files.values(), overwrite=config.overwrite)
    inputs.paths += scenes
    for scene in files:
        with batch.working_on(scene):
            sources[scene] = read_source(scene, overrides)
            inputs.add_source(sources[scene])
    for scene, source in sources.items():
        with batch.working_on(scene):
            plans[scene] = plan_render(outline(source), files[scene], config, cameras, inputs)
    for path, count in Counter(plan.transforms for plan in plans.values() if plan.transforms).items():
        if count > 1:
            example = f"out/{NAME_PLACEHOLDER}/%04d.png"
            raise InputError(f"{path}: {count} scenes would share it; give each a folder, as in {example}")
    if plans:
        load_torch(device_name)
        with ranks.process_group(device_name) as device:
            for scene, plan in plans.items():
                with batch.working_on(scene):
                    batch.summaries[scene] = _render(sources[scene], plan, device, ranks, console)
    return batch.finish()


def _render(
    source: SceneSource, plan: RenderPlan, device: "torch.device", ranks: Ranks, console: Console
) -> dict[str, Any]:
    """Renders one scene, and returns its summary."""
    from renderkit.rendering.writers import write_render
    from renderkit.scene.build import build_scene

    scene = build_scene(source, device)
    if plan.timeline:
        from renderkit.cli.progress import show_progress  # late, so that a still is done sooner

        with show_progress(plan.output.name, console.quiet) as report:
            summary = write_render(scene, plan, ranks, report)
    else:
        summary = write_render(scene, plan, ranks, lambda done, status: None)
    files = ", ".join(map(str, filter(None, [*plan.files.values(), plan.transforms])))
    length = f"{plan.timeline.frames:,} frame{'s' * (plan.timeline.frames != 1)} of " if plan.timeline else ""
    console.info("{}: {}{}x{} on {}".format(files, length, *summary["size"], device))
    return summary
