"""The page, in a real browser."""

import base64
import io
import os
import shutil

import numpy as np
import pytest
from PIL import Image
from support.cli import cut, encoded, pixels, run, write

from robustload._scan.findings import Findings
from robustload._scan.page import render as html

MARKUP = "<img src=x onerror=\"document.title='run'\"><!--<script>"


@pytest.fixture(scope="module")
def browser():
    api = pytest.importorskip("playwright.sync_api", reason="playwright is not installed")
    names = ("chromium", "chromium-browser", "google-chrome")
    if (program := next(filter(None, map(shutil.which, names)), None)) is None:
        pytest.skip("there is no chromium on PATH")
    # No name resolves, so the browser's own services reach nothing either.
    offline = ["--host-resolver-rules=MAP * ~NOTFOUND", "--no-proxy-server"]
    with api.sync_playwright() as playwright:
        yield playwright.chromium.launch(
            executable_path=program, chromium_sandbox=os.geteuid() != 0, args=offline
        )


@pytest.fixture
def show(browser, tmp_path):
    """Opens page.html, which must ask for nothing else and log no error."""
    page, trouble = browser.new_page(offline=True), []
    address = (tmp_path / "page.html").as_uri()
    page.on("request", lambda r: r.url.startswith((address, "data:")) or trouble.append(r.url))
    page.on("console", lambda message: trouble.append(message.text))
    page.on("pageerror", lambda error: trouble.append(error))
    yield lambda: page.goto(address) and page
    page.close()
    assert trouble == []


def picture(element):
    assert element.evaluate("image => image.naturalWidth") > 0
    data = base64.b64decode(element.get_attribute("src").partition(",")[2])
    return np.asarray(Image.open(io.BytesIO(data)).convert("RGB")).astype(int)


def cells(page, column):
    return page.locator(f"#rows td:nth-child({column})").all_text_contents()


def test_the_stock_reading_is_shown_beside_ours(data, show):
    grey = np.full((24, 32), 32768, np.uint16)
    write(data, {"a/deep.png": grey, "b/cut.jpg": cut(encoded(pixels(0, (64, 64, 3)), "JPEG"))})
    run("scan", data, "--html", "page.html")
    page = show()
    deep = page.locator("figure", has_text="a/deep.png")
    assert picture(deep.get_by_alt_text("Pillow")).min() > 250
    assert abs(picture(deep.get_by_alt_text("robustload")).mean() - 128) < 2
    truncated = page.locator("figure", has_text="b/cut.jpg").first
    assert "raises" in truncated.inner_text()
    assert picture(truncated.get_by_alt_text("allow_truncated")).any()
    assert page.locator("#classes tr").count() == 2
    assert "robustload.ImageFolder(" in page.inner_text("#code")


def test_names_and_messages_stay_text_in_both_pages(data, show):
    name = os.fsdecode(MARKUP.encode() + b"\xff")
    write(data, {f"{name}/{name}.png": "</script><script>document.title='run'</script>"})
    write(data, {f"{name}/x.png": "go </script><script>alert(1)</script>"})
    for words in (["scan", data, "--quarantine-dir", "q"], ["report", "q"]):
        run(*words, "--html", "page.html")
        page = show()
        assert any(text.endswith(rf"{MARKUP}\xff.png") for text in cells(page, 2))
        assert any("</script><script>alert(1)" in text for text in cells(page, 4))
        assert MARKUP in page.text_content("#losses")
        assert page.title().startswith("robustload")
        assert (page.locator("img").count(), page.locator("script").count()) == (0, 2)


@pytest.mark.parametrize("partner", ["masks", "annotations"])
def test_labels_are_drawn_where_they_lie(tmp_path, show, partner):
    stored = np.zeros((80, 80), np.uint8)
    stored[40:, 40:] = 1
    files = {"masks/0.png": stored, "annotations/0.txt": "0 0.75 0.75 0.5 0.5"}
    write(tmp_path, {"images/0.png": np.zeros((80, 80, 3), np.uint8), **files})
    assert run("scan", "images", f"--{partner}", partner, "--html", "page.html").status == 0
    drawn = picture(show().locator("#overlays img")).max(axis=2) > 100
    assert drawn[160:, 160:].mean() > 0.02 and not drawn[:150].any() and not drawn[:, :150].any()


def test_a_table_of_50_000_is_filtered_without_being_drawn(tmp_path, show):
    findings = Findings("report", "q")
    for number in range(50_000):
        findings.add("missing" if number % 10 else "inaccessible", f"/d/{number:05}.png", "gone")
    html.write(findings, str(tmp_path / "page.html"))
    page = show()
    assert (len(cells(page, 2)), page.inner_text("#shown")) == (100, "50,000 of 50,000")
    page.click("#more")
    assert len(set(cells(page, 2))) == 200
    page.fill("#filter", "GONE 49999")
    assert cells(page, 2) == ["/d/49999.png"] and page.is_hidden("#more")
    page.get_by_role("link", name="5,000", exact=True).click()
    assert page.inner_text("#shown") == "5,000 of 50,000"
    assert set(cells(page, 1)) == {"Cannot be opened"}


def test_the_page_follows_the_colour_scheme_and_fits_a_phone(data, show):
    run("scan", write(data, {f"a/{'long' * 50}.png": "text"}), "--html", "page.html")
    page, brightness = show(), {}
    for scheme in ("light", "dark"):
        page.emulate_media(color_scheme=scheme)
        shot = Image.open(io.BytesIO(page.screenshot())).convert("L")
        brightness[scheme] = np.asarray(shot).mean()
    assert brightness["light"] > 200 and brightness["dark"] < 60
    page.set_viewport_size({"width": 390, "height": 800})
    assert page.evaluate("document.documentElement.scrollWidth") <= 390
