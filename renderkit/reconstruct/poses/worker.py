"""Runs the pipeline in a process of its own, and relays its progress, warnings and errors.

COLMAP's mappers cannot be interrupted, abort the process on a failed check, and bring their own OpenMP.
"""

import os
import pickle
import signal
import subprocess
import sys
import threading
import warnings
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any

from renderkit.errors import InputError, MachineError
from renderkit.reconstruct.poses.footage import Footage

Progress = Callable[[float, str], object]
"""Takes the fraction that is done, from 0 to 1, and the stage's name."""

# Only multiprocessing's resource tracker outlives this signal, for long enough to remove the semaphores.
_STOP = signal.SIGTERM


def run_worker(footage: Footage, folder: Path, progress: Progress) -> dict[str, Any]:
    """Writes the capture into an empty folder, and returns its summary. Any exception ends the process."""
    command = [sys.executable, "-P", "-m", __name__]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "OPENBLAS_NUM_THREADS": "1"}
    pipe = subprocess.PIPE
    with (
        TemporaryFile() as log,
        subprocess.Popen(
            command, stdin=pipe, stdout=pipe, stderr=log, env=environment, process_group=0
        ) as worker,
    ):
        assert worker.stdin and worker.stdout
        try:
            pickle.dump((footage, folder), worker.stdin)
            worker.stdin.flush()
            while True:
                match pickle.load(worker.stdout):
                    case (float(done), str(stage)):
                        progress(done, stage)
                    case str(warning):
                        warnings.warn(warning, stacklevel=2)
                    case Exception() as error:
                        raise error
                    case summary:
                        return dict(summary)
        except (EOFError, BrokenPipeError):
            log.seek(0)
            killed = worker.wait() == -signal.SIGKILL
            last_lines = log.read().decode(errors="replace").strip().splitlines()[-1:]
            why = "it was killed, probably for lack of memory" if killed else "".join(last_lines)
            raise MachineError(f"{footage.path}: structure from motion failed: {why}") from None
        finally:
            with suppress(ProcessLookupError):
                os.killpg(worker.pid, _STOP)
            worker.kill()


def _serve() -> None:
    signal.signal(_STOP, signal.SIG_DFL)
    footage, folder = pickle.load(sys.stdin.buffer)
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    channel = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # whatever a library prints goes to the log

    def send(message: object) -> None:
        channel.write(pickle.dumps(message))
        channel.flush()

    warnings.showwarning = lambda message, *_, **__: send(str(message))
    from renderkit.reconstruct.poses.pipeline import make_capture

    try:
        send(make_capture(footage, folder, lambda done, stage: send((float(done), stage))))
    except (InputError, MachineError, OSError, MemoryError) as error:
        send(error)


def _exit_with_parent() -> None:
    os.read(0, 1)  # returns when the parent's end of the pipe is closed
    os.killpg(0, _STOP)


if __name__ == "__main__":
    _serve()
