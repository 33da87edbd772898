"""Render a page in headless Chromium, with name resolution restricted to the loopback address."""

import os
import shutil
import subprocess
import tempfile
from contextlib import contextmanager
from html.parser import HTMLParser

import pytest

CHROMIUM = shutil.which("chromium") or shutil.which("google-chrome")
needs_chromium = pytest.mark.skipif(not CHROMIUM, reason="needs chromium on the PATH")
DISABLED_FEATURES = ["quic", "background-networking", "component-update", "sync", "gpu"]
OFFLINE_FLAGS = [
    *(f"--disable-{feature}" for feature in DISABLED_FEATURES),
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
    "--no-proxy-server",
]


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, text):
        self.texts.append(text.strip())


def render_page(url, screenshot):
    """Save a screenshot of `url`, and return its DOM after any scripts have run."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as profile:
        command = [CHROMIUM, "--headless", "--no-first-run", f"--user-data-dir={profile}"]
        command += OFFLINE_FLAGS
        if os.geteuid() == 0:
            command.append("--no-sandbox")
        command += ["--window-size=1300,1300", "--virtual-time-budget=15000"]
        command += [f"--screenshot={screenshot}", "--dump-dom", url]
        return Page(subprocess.run(command, capture_output=True, text=True, timeout=120).stdout)


@contextmanager
def open_browser_page():
    """Yield a Playwright page in a laptop-sized window."""
    playwright_api = pytest.importorskip("playwright.sync_api")
    with playwright_api.sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=CHROMIUM, args=OFFLINE_FLAGS)
        page = browser.new_page(viewport={"width": 1440, "height": 900})
        page.set_default_timeout(120_000)
        yield page
