"""`renderkit.evaluate`: scores a run or a splat file on a capture."""

import os
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch

from renderkit.errors import InputError
from renderkit.io.images.writer import write_image
from renderkit.io.threads import background_pool
from renderkit.io.writing import RENDER_KIND, OutputPolicy
from renderkit.ops.native import choose_device
from renderkit.scene.module import Scene
from renderkit.scene.source import CAMERAS_FILE, SceneSource, overrides_from_values
from renderkit.train.config import fit_overrides
from renderkit.train.evaluate import Comparison, Evaluator
from renderkit.train.run.folder import VIEW_SUFFIX
from renderkit.train.run.posing import posed_capture
from renderkit.train.run.preflight import check_eval
from renderkit.train.run.results import scored_sources, stored_corrections, view_stems, warn_about_split
from renderkit.train.run.stored import StoredRun
from renderkit.train.setup import set_up_capture
from renderkit.train.torch_flags import torch_flags


def evaluate(
    model: str | os.PathLike[str] | Scene,
    capture: str | os.PathLike[str],
    output: str | os.PathLike[str] | None = None,
    *,
    holdout: int | None = None,
    max_side: int | None = None,
    refine: str | Sequence[str] | None = None,
    overwrite: bool = False,
    device: str | torch.device = "auto",
    overrides: Mapping[str, Any] | None = None,
) -> dict[str, Any]:
    """Scores a model on a capture's held-out photos, as `renderkit eval` does, with its options.

    Args:
        model: a run, any file that `load` opens, or a scene; in the capture's coordinates.
        output: a folder for each photo beside its render. With none, nothing is written.

    Returns:
        The mean `psnr` and `ssim`, and `views`: the `name`, `psnr` and `ssim` of each.
    """
    options = overrides_from_values(overrides) | fit_overrides(
        "{}", holdout=holdout, max_side=max_side, refine=refine
    )
    folder = None if output is None else Path(output)
    with TemporaryDirectory() as scratch:
        path = Path(scratch, "scene.safetensors") if isinstance(model, Scene) else Path(model)
        if isinstance(model, Scene):
            model.save(path)
        posed = posed_capture(path, Path(capture))
        source = check_eval(path, posed, folder, options)
        return score_model(source, path, posed, folder, overwrite, choose_device(device))


def score_model(
    source: SceneSource,
    model: Path,
    capture: Path,
    output: Path | None,
    overwrite: bool,
    device: torch.device,
) -> dict[str, Any]:
    """Scores a scene that `check_eval` has described, and writes the comparisons to any `output` folder."""
    threads = torch.get_num_threads()
    with torch_flags(device), background_pool(threads, backlog=threads) as submit:
        setup = set_up_capture(capture, source, device, priors=False)
        assert setup.scene
        evaluator, deltas = Evaluator(setup.scene, setup.data, refine=setup.config.refine or ()), None
        evaluator.warn_if_misplaced(model)
        scored, stored = scored_sources(evaluator), StoredRun(model)
        warn_about_split(stored, loaded := setup.data.require_capture())
        refined, exposures = stored.settings.get("refine") or (), None
        has_gains = any("gain" in record for record in stored.cameras.values())
        corrections = stored_corrections(stored, scored, loaded) if refined or has_gains else None
        if corrections and has_gains and "exposure" not in (*refined, *evaluator.refine):
            exposures = [delta.exposure for delta in corrections if delta.exposure is not None]
            corrections = [delta._replace(exposure=None) for delta in corrections]
        if refined and not evaluator.refine:
            deltas = corrections
            if not deltas:
                problem = (
                    "is damaged, or lacks the run's corrections for these photos; --refine finds new ones"
                )
                raise InputError(f"{stored.path / CAMERAS_FILE}: {problem}")
        policy = OutputPolicy(RENDER_KIND, overwrite, (*setup.inputs, *source.object_files()))
        paths = [output / f"{stem}{VIEW_SUFFIX}" for stem in view_stems(scored)] if output else []
        for path in paths:
            policy.check(path)

        def on_view(index: int, comparison: Comparison) -> None:
            if paths:
                submit(partial(write_image, paths[index], comparison.side_by_side(), policy))

        scores = evaluator.evaluate(on_view, deltas, exposures)
    for index, (record, view) in enumerate(zip(scores["views"], scored, strict=True)):
        record.update({"face": view.source.face} if view.source.face else {})
        record.update({"image": str(paths[index])} if paths else {})
    refined = evaluator.refine or refined or None
    used = {"holdout": setup.config.holdout, "max_side": setup.config.max_side, "refine": refined}
    return {**scores, "held_out": len(setup.data.test), "device": str(device), "settings": used}
