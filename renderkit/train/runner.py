"""One fit from beginning to end: reading, initialising or resuming, training, scoring and saving."""

import copy
import math
import time
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch

from renderkit import __version__
from renderkit.errors import InputError
from renderkit.geometry.sim3 import Float64Array
from renderkit.io.files import to_json
from renderkit.io.images.buffer import ImageBuffer
from renderkit.io.images.reader import ImageReader, read_image
from renderkit.io.marks import has_mark
from renderkit.io.threads import background_pool
from renderkit.io.writing import check_folder, write_bytes, write_text
from renderkit.ranks import Ranks
from renderkit.scene.build import load
from renderkit.scene.module import Scene, object_settings, primitive_count
from renderkit.scene.schema import LossSpec
from renderkit.scene.serialization import save_scene
from renderkit.scene.source import SCENE_FILE, Overrides, SceneSource
from renderkit.train.callbacks import Callback, HeldOutCurve, TensorBoard
from renderkit.train.config import INIT_KEY, OptionError, describe_fit, init_path
from renderkit.train.evaluate import Evaluator
from renderkit.train.losses import term_name
from renderkit.train.run import folder as files
from renderkit.train.run.callbacks import LogAndCheckpoint, Timelapse, ViewerLink
from renderkit.train.run.checkpoint import INPUT_VERSION, Checkpoint
from renderkit.train.run.curves import write_curves
from renderkit.train.run.folder import RunFolder
from renderkit.train.run.results import export_capture_results, export_image_results, warn_about_split
from renderkit.train.run.resume import check_same_fit, relative_paths, resumed_overrides, stored_options
from renderkit.train.run.stored import StoredRun
from renderkit.train.run.timelapse_file import TimelapseFile, plan_timelapse, timelapse_kind
from renderkit.train.setup import Setup, set_up
from renderkit.train.start import Extensions, make_trainer, used_hyperparameters, warm_up_kernels
from renderkit.train.strategies import strategy_values
from renderkit.train.torch_flags import torch_flags
from renderkit.train.trainer import Trainer

# The options whose defaults a resumed run keeps, though it be on another device.
_DEVICE_DEFAULTS = ("count", "steps", "max_side")
# The key of a checkpoint's settings that has the name of its strategy.
_STRATEGY_NAME = "strategy_name"
# One for each large file of a run.
_WRITERS = 6

_UNSEEN = "what it changes is probably out of view, hidden, masked or transparent"


@dataclass(frozen=True)
class FitResult:
    """What `renderkit.fit` returns."""

    scene: Scene
    summary: dict[str, Any]
    """What a run's summary.json holds."""
    g2d: bytes | None = field(default=None, repr=False)
    """With `bpp`, the bytes of image.g2d. `scene` is what they decode to."""

    @property
    def scene_to_capture(self) -> Float64Array | None:
        """The 4x4 transform from the scene's normalised coordinates to the capture's; None for an image."""
        return self.scene.scene_to_capture


def run_fit(
    target: Path | ImageBuffer,
    overrides: Overrides,
    device: torch.device,
    folder: RunFolder | None,
    *,
    resume: bool = False,
    overwrite: bool = False,
    mask: ImageBuffer | None = None,
    video: Path | None = None,
    extensions: Extensions | None = None,
    ranks: Ranks | None = None,
    read: ImageReader = read_image,
    poses: dict[str, Any] | None = None,
) -> FitResult:
    """Runs a fit that `check_fit` has passed, and saves it, even if it is interrupted.

    `ranks` train a capture together, and the first of them writes the run. `read` decodes a target image.
    `poses` is the summary of `Posing.run`.
    """
    ranks, extensions = ranks or Ranks(), extensions or Extensions()
    stamp = folder.checkpoint_stamp() if folder and resume else None
    checkpoint = folder.read_checkpoint() if folder and resume else None
    if len(set(ranks.all_gather(checkpoint and checkpoint.step))) > 1:
        raise InputError("--resume: the ranks found different checkpoints; all must see the same run folder")
    options = stored_options(checkpoint, overrides)
    if folder:
        overrides = resumed_overrides(folder, checkpoint, overrides)
    source = describe_fit(target, overrides)
    if source.spec.fit.deterministic and source.spec.fit.time:
        advice = "give --steps in place of --time"
        warnings.warn(
            f"a fit with a time limit follows the clock, so it is not deterministic; {advice}", stacklevel=2
        )
    with torch_flags(device, deterministic=source.spec.fit.deterministic), ExitStack() as stack:
        stack.enter_context(_located_errors(source))
        init = init_path(overrides[INIT_KEY]) if INIT_KEY in overrides else None
        setup = set_up(
            target, source, device, mask=mask, read=read, checkpoint=checkpoint, ranks=ranks.world_size,
            init=init, poses=poses,
        )  # fmt: skip
        if len(set(ranks.all_gather((setup.fingerprint, setup.config.count, setup.config.steps)))) > 1:
            raise InputError(f"{target}: the ranks do not all have the same capture and kind of device")
        scene_files = [
            path / SCENE_FILE if path.is_dir() else path for path in (target, init) if isinstance(path, Path)
        ]
        inputs = (*scene_files, *source.object_files(), *setup.inputs)
        if in_place := bool(folder and init and folder.holds(init)):  # replaced once the new fit has finished
            inputs, setup = setup.inputs, replace(setup, fingerprint=setup.target_fingerprint)
        run = _Run(setup, options, extensions, folder if ranks.is_main else None, checkpoint, ranks)
        if folder:
            folder.check_spares(inputs)
        if folder and checkpoint and in_place and not folder.holds_earlier_run:
            return run.extended_result(folder, checkpoint)
        if folder and checkpoint:
            check_same_fit(folder, checkpoint, setup.fingerprint, run.settings)
        if not ranks.is_main:
            folder = video = None
        if init and setup.scene and setup.data.capture and not checkpoint:
            Evaluator(setup.scene, setup.data).warn_if_misplaced(init)
            warn_about_split(StoredRun(init), setup.data.capture)
        run.start()
        kind = timelapse_kind(setup.fingerprint, run.settings)
        if folder and checkpoint and run.ended and (summary := folder.final_summary(checkpoint)):
            if video and not (video.is_file() and has_mark(video, kind)):
                warnings.warn(f"{video}: not made, as the fit had finished; give --overwrite", stacklevel=2)
            run.trainer.backend.finish()
            run.set_final_camera(run.trainer.scene, run.trainer.steps_taken)
            if setup.config.bpp:
                return FitResult(
                    load(folder.path, device=device), summary, (folder.path / files.IMAGE).read_bytes()
                )
            return FitResult(run.trainer.scene.requires_grad_(), summary)
        run.video = plan_timelapse(video, kind, folder, checkpoint, inputs, overwrite=overwrite)
        if not folder:
            return run.finish(Path(stack.enter_context(TemporaryDirectory())) if video else None, [])
        # Only now, when nothing in the input can fail the fit.
        stack.enter_context(folder.occupied(resume=resume, overwrite=overwrite))
        if resume and folder.checkpoint_stamp() != stamp:
            raise InputError(f"{folder.path}: another fit has just written there; run the command again")
        folder.check_writable(run.optional_results(), replace_run=overwrite or folder.is_replacing)
        if extensions.tensorboard:
            check_folder(folder.path / files.TENSORBOARD, folder.path / files.TENSORBOARD)
        run.relative_paths = relative_paths(folder, overrides, run.video.path if run.video else None)
        stack.enter_context(run.begun(folder))
        callbacks: list[Callback] = []
        if extensions.tensorboard:
            callbacks.append(tensorboard := TensorBoard(folder.path / files.TENSORBOARD))
            stack.callback(tensorboard.close)
        callbacks += [ViewerLink(stack.enter_context(folder.live())), LogAndCheckpoint(folder, run.save)]
        return run.finish(folder.state_folder / files.FRAMES, callbacks)


class _Run:
    """A trainer, with what its checkpoints and its summary say of the fit."""

    trainer: Trainer

    def __init__(
        self,
        setup: Setup,
        options: dict[str, Any],
        extensions: Extensions,
        folder: RunFolder | None,
        checkpoint: Checkpoint | None,
        ranks: Ranks,
    ) -> None:
        config = setup.config
        if extensions.losses and "loss" not in setup.source.spec.fit.model_fields_set:
            config = config.model_copy(update={"loss": LossSpec.model_construct()})
        self.setup, self.extensions = replace(setup, config=config), extensions
        self.folder, self.checkpoint, self.ranks = folder, checkpoint, ranks
        self.options = options | {
            f"fit.{key}": value for key in _DEVICE_DEFAULTS if (value := getattr(config, key))
        }
        self.settings = _settings(self.setup, options, extensions, ranks)
        self.relative_paths: dict[str, str] = {}
        self.video: TimelapseFile | None = None
        self.has_saved_steps = bool(checkpoint and checkpoint.state)
        self.ended = checkpoint.finished if checkpoint and checkpoint.finished != "callback" else None
        if self.ended == "psnr" and checkpoint and (config.psnr or math.inf) > checkpoint.settings["psnr"]:
            self.ended = None

    def start(self) -> None:
        """Makes the trainer, from the checkpoint if that has steps."""
        device, checkpoint = self.setup.data.device, self.checkpoint
        if device.type == "cuda":
            warm_up_kernels(self.setup, self.extensions)
            torch.cuda.current_stream(device).synchronize()
        began = time.perf_counter()
        self.trainer = make_trainer(self._with_stored_strategy(), self.extensions, self.ranks)
        self.trainer.seconds = time.perf_counter() - began
        if not (checkpoint and checkpoint.state):
            return
        tensors = {
            name: torch.from_numpy(np.ascontiguousarray(array)) for name, array in checkpoint.state.items()
        }
        state = {
            "step": checkpoint.step,
            "seconds": checkpoint.seconds,
            "log": checkpoint.log,
            "tensors": tensors,
        }
        if checkpoint.written_by_0_1 and not self.ended:
            from renderkit.train.run.v1_inputs import load_v1_state

            load_v1_state(self.trainer, state)
        else:
            self.trainer.load_state_dict(state)

    def _with_stored_strategy(self) -> Setup:
        """The setup, with the name of the strategy that a capture's 3D Gaussians were begun with.

        A checkpoint that names none is from when MCMC was the only one.
        """
        setup, checkpoint = self.setup, self.checkpoint
        types = [spec.type for spec in setup.source.spec.objects.values()]
        if not (checkpoint and checkpoint.state and setup.data.capture and types == ["gaussians3d"]):
            return setup
        if setup.scene or self.extensions.strategy:
            return setup
        values = {"name": checkpoint.settings.get(_STRATEGY_NAME, "mcmc"), **(setup.config.strategy or {})}
        return replace(setup, config=setup.config.model_copy(update={"strategy": values}))

    def extended_result(self, folder: RunFolder, checkpoint: Checkpoint) -> FitResult:
        """The result of a fit that has replaced the model that it began with, and so cannot go on."""
        settings = self.settings | {"objects": checkpoint.settings["objects"]}
        check_same_fit(folder, checkpoint, self.setup.fingerprint, settings)
        with folder.occupied(resume=True, overwrite=False) if self.folder else nullcontext():
            if not (self.ended and (summary := folder.final_summary(checkpoint))):
                raise InputError(
                    f"{folder.path}: has replaced the model that its fit began with; to go on from the "
                    f"result, give --init {folder.path} and --overwrite"
                )
            return FitResult(load(folder.path, device=self.setup.data.device), summary)

    def optional_results(self) -> list[str]:
        """The names of the files that this fit will write in its run, and that not every fit does."""
        is_float = bool((target := self.setup.data.target) and target.source.image.is_float)
        has_video, has_g2d = bool(self.video and self.video.is_result), bool(self.setup.config.bpp)
        return [files.RENDER_FLOAT] * is_float + [files.TIMELAPSE] * has_video + [files.IMAGE] * has_g2d

    @contextmanager
    def begun(self, folder: RunFolder) -> Iterator[None]:
        """Starts the run's files. A replacement that fails before it has saved a step leaves no trace."""
        try:
            if not self.checkpoint:  # so that a run that is killed early knows its settings
                folder.begin(self._make_checkpoint(self.trainer, {}))
            folder.clear_leftovers()
            folder.begin_log(self.trainer.log)
            yield
        except BaseException:
            if not self.has_saved_steps:
                folder.abandon_replacement()
            raise

    def finish(self, frames: Path | None, callbacks: list[Callback]) -> FitResult:
        """Takes the remaining steps and writes the results. `frames` is a folder for the timelapse's."""
        folder, timelapse = self.folder, Timelapse(frames) if self.video and frames else None
        observers: list[Callback] = [timelapse] if timelapse else []
        observers += [HeldOutCurve()] if folder and self.setup.data.test else []
        # The observers go first, so that a checkpoint after a caller's exception lacks none of their work.
        self.trainer.callbacks = [*observers, *self.trainer.callbacks, *callbacks]
        if self.ended:
            self.trainer.backend.finish()
        else:
            try:
                self.trainer.run()
            except KeyboardInterrupt:
                if self.trainer.stopped != "interrupted":  # a second one, which may have cut a step short
                    raise
            except Exception:
                if (
                    self.extensions.has_code
                    and self.trainer.steps_taken
                    and self.trainer.backend.is_consistent
                ):
                    self.save(self.trainer)  # so that a slip in the caller's code loses no step
                raise
            self.ended = None if self.trainer.stopped == "interrupted" else self.trainer.stopped
        self.save(self.trainer)  # first, in case scoring runs out of memory
        with folder.staged_results(finished=bool(self.ended)) if folder else nullcontext() as staging:
            fitted = copy.copy(self.trainer.scene)  # it keeps the camera of the timelapse's other frames
            result = self._evaluate_and_export(staging)
            if timelapse and self.video:
                write = partial(
                    timelapse.write,
                    policy=self.video.policy,
                    scene=fitted,
                    step=result.summary["steps"],
                )
                if staging and self.video.is_result:
                    write(staging / files.TIMELAPSE)
                elif self.ended or not (folder and folder.is_replacing):
                    write(self.video.path)
        return result

    def _final_scene(self) -> tuple[Scene, bytes | None]:
        """The fitted scene. With `bpp`, it is what the .g2d file decodes to, whose bytes come too."""
        scene, g2d = self.trainer.scene, None
        if self.setup.config.bpp:
            from renderkit.train.codec.encoder import encode_fit

            g2d = encode_fit(self.trainer).data
        return scene.requires_grad_(), g2d

    def set_final_camera(self, scene: Scene, steps: int) -> None:
        """Gives a capture's fitted scene the camera that its run stores."""
        if not (capture := self.setup.data.capture):
            return
        if self.checkpoint and self.checkpoint.written_by_0_1 and self.checkpoint.finished:
            from renderkit.train.run.v1_inputs import restore_v1_camera

            restore_v1_camera(scene, capture)
        from renderkit.train.default_camera import frame_subject  # late, so that an image's fit starts sooner

        frame_subject(scene, capture.train, capture.to_capture, steps)

    def _evaluate_and_export(self, staging: Path | None) -> FitResult:
        """Scores the scene, and writes the results to `staging`."""
        with background_pool(_WRITERS) as submit:
            if staging:
                submit(partial(write_curves, staging / files.CURVES, self.trainer.log))
            evaluator, (scene, g2d) = self.trainer.evaluator(), self._final_scene()
            summary = self._summarize(self.trainer)
            del self.trainer  # its memory, before scoring takes its own
            if g2d:
                summary = {"bpp": 8 * len(g2d) / math.prod(scene.size), "bytes": len(g2d), **summary}
            if g2d and staging:
                submit(partial(write_bytes, staging / files.IMAGE, g2d))
            self.set_final_camera(scene, summary["steps"])
            if staging:
                save_scene(scene, staging, submit)
            if evaluator.data.target:
                scores = export_image_results(evaluator, staging, submit)
            else:
                scores = export_capture_results(evaluator, staging, submit, finished=bool(self.ended))
                scores["ranks"] = self.ranks.world_size
        summary = {"version": files.FORMAT_VERSION, **scores, **summary}
        if staging:
            write_text(staging / files.SUMMARY, to_json(summary, indent=2) + "\n")
        return FitResult(scene, summary, g2d)

    def _summarize(self, trainer: Trainer) -> dict[str, Any]:
        """The summary but for its scores. It warns of what `fit.optimize` named in vain."""
        scene, problem, extra = trainer.scene, trainer.problem, trainer.backend.extra_summary()
        for name in extra.get("no_gradient", ()) if "optimize" in problem.config.model_fields_set else ():
            owner, _, key = name.removeprefix("objects.").partition(".")
            cause = scene.objects[owner].explain_zero_grad(key) if owner in list(scene.objects) else None
            warnings.warn(f"{name} got no gradient, so it was not fitted: {cause or _UNSEEN}", stacklevel=2)
        used = {**used_hyperparameters(trainer, self.setup), "objects": object_settings(scene)}
        return {
            "steps": trainer.steps_taken,
            "count": primitive_count(scene),
            "fit_seconds": trainer.seconds,
            "stopped": self.ended or "interrupted",
            "device": str(trainer.data.device),
            "renderkit": __version__,
            **extra,
            **({"poses": self.setup.poses} if self.setup.poses else {}),
            "settings": self.settings | used,
        }

    def save(self, trainer: Trainer) -> None:
        if self.folder:
            self.folder.write_checkpoint(self._make_checkpoint(trainer, trainer.backend.state_dict()))
            self.has_saved_steps = True

    def _make_checkpoint(self, trainer: Trainer, state: dict[str, torch.Tensor]) -> Checkpoint:
        """On a CPU it shares the trainer's arrays, so it is good until the next step."""
        name = strategy_values(trainer.backend.strategy).get("name")
        return Checkpoint(
            options=self.options,
            settings=self.settings | ({_STRATEGY_NAME: name} if name else {}),
            fingerprint=self.setup.fingerprint,
            step=trainer.steps_taken,
            seconds=trainer.seconds,
            finished=self.ended,
            log=trainer.log,
            state={name: tensor.cpu().numpy() for name, tensor in state.items()},
            timelapse=str(self.video.path) if self.video else None,
            timelapse_replaces=self.video.replaces if self.video else None,
            relative_paths=self.relative_paths,
            input_version=self.checkpoint.input_version if self.checkpoint else INPUT_VERSION,
        )


def _settings(setup: Setup, options: dict[str, Any], extensions: Extensions, ranks: Ranks) -> dict[str, Any]:
    """The settings that a checkpoint stores, with paths as they were typed."""
    settings = setup.config.model_dump(mode="json")
    settings["target"] = setup.source.typed_paths.get(settings["target"], settings["target"])
    settings |= {
        key.removeprefix("fit."): options[key]
        for key in ("fit.target", "fit.mask", INIT_KEY)
        if key in options
    }
    settings["loss"] |= {
        f"custom {number}: {term_name(term)}": weight
        for number, (term, weight) in enumerate(extensions.losses.items(), 1)
    }
    if strategy := extensions.strategy:
        settings["strategy"] = {
            "class": type(strategy).__name__,
            **strategy_values(strategy),
            **(settings["strategy"] or {}),
        }
    if setup.data.capture:
        settings["ranks"] = ranks.world_size
    return settings | {"objects": {name: spec.settings() for name, spec in setup.source.spec.objects.items()}}


@contextmanager
def _located_errors(source: SceneSource) -> Iterator[None]:
    """Gives an error about an option the place where the scene, or a flag, gave it."""
    try:
        yield
    except OptionError as error:
        raise source.error(("fit", *error.keys), error.problem) from None
