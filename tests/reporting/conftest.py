import os
import shutil

import pytest
from playwright.sync_api import sync_playwright


@pytest.fixture(scope="module")
def browser():
    program = os.environ.get("XBOTTLENECK_BROWSER") or shutil.which("chromium")
    if not program:
        pytest.skip("needs chromium on the PATH, or XBOTTLENECK_BROWSER")
    with sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=program)


@pytest.fixture
def visit(browser):
    """Opens a report. No test may cause a console error, a dialog or a request."""
    context, trouble = browser.new_context(has_touch=True), []

    def visit(path, fragment=""):
        page = context.new_page()
        page.set_default_timeout(20_000)
        page.on("console", lambda message: trouble.append(message.text))
        page.on("pageerror", lambda error: trouble.append(str(error)))
        page.on("dialog", lambda dialog: trouble.append(dialog.message))
        own = (path.as_uri(), "data:", "blob:")
        page.on("request", lambda sent: sent.url.startswith(own) or trouble.append(sent.url))
        page.goto(path.as_uri() + fragment)
        return page

    yield visit
    context.close()
    assert trouble == []


@pytest.fixture
def download(tmp_path):
    def download(page, button="#download"):
        with page.expect_download() as started:
            page.click(button)
        started.value.save_as(file := tmp_path / started.value.suggested_filename)
        return file

    return download
