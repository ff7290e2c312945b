"""The page's controls in Firefox, driven by Mozilla's own client. Chromium has the other tests."""

import gc
import shlex
import shutil

import pytest
from support.cli import run
from support.projects import project

pytestmark = pytest.mark.slow

# No name resolves, and the browser's own services are off.
OFFLINE = {
    "network.dns.disabled": True,
    "network.proxy.type": 0,
    "network.captive-portal-service.enabled": False,
    "network.connectivity-service.enabled": False,
    "toolkit.telemetry.enabled": False,
    "datareporting.policy.dataSubmissionEnabled": False,
    "app.update.disabledForTesting": True,
}


@pytest.fixture
def firefox(tmp_path):
    driver = pytest.importorskip("marionette_driver.marionette")
    if (program := shutil.which("firefox-esr") or shutil.which("firefox")) is None:
        pytest.skip("there is no firefox on PATH")
    log = str(tmp_path / "firefox.log")
    browser = driver.Marionette(bin=program, port=0, headless=True, gecko_log=log, prefs=OFFLINE)
    try:
        browser.start_session()
        yield browser
    finally:
        browser.cleanup()
        browser.instance = None  # its profile cannot remove itself once Python is exiting
        gc.collect()


def test_a_pair_is_enlarged_its_path_copied_and_the_table_filtered(tmp_path, firefox):
    from marionette_driver import Wait
    from marionette_driver.keys import Keys

    def find(selector):
        return firefox.find_elements("css selector", selector)

    root = project(tmp_path / "my pets", "Ultralytics")
    run("scan", root, "--html", "page.html")
    firefox.set_window_rect(width=500, height=900)
    firefox.navigate((tmp_path / "page.html").as_uri())
    find(".pair .zoom")[0].click()
    assert [image.get_property("naturalWidth") for image in find("dialog img")] == [512, 512]
    assert firefox.execute_script(
        "const box = document.querySelector('dialog');"
        "return box.scrollWidth <= box.clientWidth && box.scrollHeight <= box.clientHeight"
        " && document.documentElement.scrollWidth <= innerWidth"
    )
    find("dialog .copy")[1].click()
    Wait(firefox, timeout=30).until(lambda _: find("[data-state=copied]"))
    find("dialog > button")[0].click()
    (field,) = find("#filter")
    field.send_keys(Keys.CONTROL, "v")
    assert shlex.split(field.get_property("value")) == [str(root / "images/val/leak.jpg")]
    field.clear()
    field.send_keys("cut.txt")
    assert [cell.text for cell in find("#rows td:first-child")] == ["Truncated"]
