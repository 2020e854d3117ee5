"""Work that the viewer need not wait for when it exits."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

_Result = TypeVar("_Result")


def run_in_daemon_thread(function: Callable[[], _Result]) -> Future[_Result]:
    """Calls the function on a daemon thread. An executor's threads would be joined at exit."""
    future: Future[_Result] = Future()

    def work() -> None:
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=work, name="renderkit-viewer", daemon=True).start()
    return future
