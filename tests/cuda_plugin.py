"""The `cuda` marker, the `device` fixture and `--require-cuda`."""

import pytest

from renderkit.ops.native import why_no_cuda

ON_GPU = ("device", "cuda")


def pytest_addoption(parser):
    parser.addoption("--require-cuda", action="store_true", help="fail unless tests run on a GPU")


def pytest_configure(config):
    config.addinivalue_line("markers", "cuda: runs on the GPU, and is skipped without one")
    if config.getoption("require_cuda"):
        if reason := why_no_cuda():
            raise pytest.UsageError(f"--require-cuda: {reason}")
        config.pluginmanager.register(RequireCuda())


@pytest.fixture(params=["cpu"] if why_no_cuda() else ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def device(request):
    """Runs the test on every device present."""
    return request.param


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda"):
        if reason := why_no_cuda():
            pytest.skip(reason)
        item.user_properties.append(ON_GPU)  # a report's keywords also hold the ids of its parameters


class RequireCuda:
    """Fails a run in which every CUDA test was skipped or deselected."""

    ran = False

    def pytest_runtest_logreport(self, report):
        self.ran |= report.when == "call" and not report.skipped and ON_GPU in report.user_properties

    def pytest_sessionfinish(self, session):
        if not self.ran and session.exitstatus == pytest.ExitCode.OK:
            session.exitstatus = pytest.ExitCode.NO_TESTS_COLLECTED

    def pytest_terminal_summary(self, terminalreporter):
        if not self.ran:
            terminalreporter.write_line("--require-cuda: no test ran on the GPU", red=True)
