"""Headless Chromium, for the tests of the viewer and of exported pages."""

import shutil
from contextlib import contextmanager

import pytest


@contextmanager
def chromium(*flags):
    """A Playwright browser, which has WebGL in software if there is no GPU. Skips the test without one."""
    playwright = pytest.importorskip("playwright.sync_api")
    program = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if not program:
        pytest.skip("needs Chromium on the PATH")
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=program, args=["--enable-unsafe-swiftshader", *flags])


@pytest.fixture(scope="module")
def browser():
    """One browser for a module that has `from tests.browser import browser as browser`."""
    with chromium() as launched:
        yield launched
