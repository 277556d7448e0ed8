"""Drives the system's Chromium with Playwright."""

import os
import shutil
from contextlib import contextmanager
from pathlib import Path

from playwright.sync_api import sync_playwright

_QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]


@contextmanager
def chromium():
    names = os.environ.get("CHROMIUM"), "chromium", "chromium-browser", "google-chrome"
    path = next(filter(None, (shutil.which(name) for name in names if name)), None)
    if not path:
        raise RuntimeError("Chromium is missing. Install it (apt-get install chromium), or set CHROMIUM to its path.")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=path, args=_QUIET)
        yield browser
        browser.close()


@contextmanager
def opened(browser, path, width=1440, height=900, scale=1):
    """A page that must neither complain nor fetch anything while it is used."""
    page = browser.new_page(viewport={"width": width, "height": height}, device_scale_factor=scale)
    address, trouble = Path(path).resolve().as_uri(), []
    page.on("console", lambda message: message.type in ("error", "warning") and trouble.append(message.text))
    page.on("pageerror", lambda error: trouble.append(str(error)))
    page.on("dialog", lambda dialog: (trouble.append(f"dialog: {dialog.message}"), dialog.dismiss()))
    page.on("request", lambda request: request.url != address and trouble.append(f"request: {request.url}"))
    try:
        page.goto(address)
        yield page
    finally:
        page.close()
        assert trouble == []
