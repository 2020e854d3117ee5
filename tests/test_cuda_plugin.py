import pytest

from tests import cuda_plugin

TESTS = """
import pytest

@pytest.mark.parametrize("name", ["cuda"])
def test_on_cpu(name): pass

@pytest.mark.cuda
def test_on_gpu(): pass

@pytest.mark.cuda
def test_too_large(): pytest.skip("needs more memory")
"""


@pytest.fixture
def run(pytester, monkeypatch):
    def run(*arguments, has_gpu):
        monkeypatch.setattr(cuda_plugin, "why_no_cuda", lambda: None if has_gpu else "torch sees no GPU")
        return pytester.runpytest_inprocess(pytester.makepyfile(TESTS), *arguments, plugins=[cuda_plugin])

    return run


def test_cuda_tests_skip_without_a_gpu(run):
    run(has_gpu=False).assert_outcomes(passed=1, skipped=2)


def test_require_cuda_refuses_a_machine_without_a_gpu(run):
    result = run("--require-cuda", has_gpu=False)
    assert result.ret == pytest.ExitCode.USAGE_ERROR and "torch sees no GPU" in result.stderr.str()


def test_require_cuda_passes_once_a_cuda_test_has_run(run):
    assert run("--require-cuda", has_gpu=True).ret == pytest.ExitCode.OK


def test_require_cuda_fails_if_every_cuda_test_is_skipped_or_deselected(run):
    result = run("--require-cuda", "-k", "not test_on_gpu", has_gpu=True)
    assert result.ret == pytest.ExitCode.NO_TESTS_COLLECTED and "no test ran" in result.stdout.str()
