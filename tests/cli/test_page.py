"""The page, in a real browser."""

import base64
import io
import json
import os
import shlex
import shutil
import signal
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image
from support.cli import Computed, Pairs, Troubled, cut, encoded, pixels, run, turned, write
from support.projects import jpeg, project

import robustload
from robustload._demo import data as demo
from robustload._scan.findings import Findings
from robustload._scan.page import render as html

pytestmark = pytest.mark.slow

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


@pytest.fixture(params=[1280, 390], ids=["desktop", "phone"])
def view(show, request):
    """Opens page.html at each width, at which nothing may reach past the screen's edge."""

    def opened():
        page = show()
        page.set_viewport_size({"width": request.param, "height": 800})
        assert page.evaluate("document.documentElement.scrollWidth") <= request.param
        return page

    return opened


def clipboard(page, button):
    """What a click on the button copies, as pasting it into a text area shows."""
    button.click()
    page.wait_for_selector("[data-state=copied]")
    page.evaluate("document.body.append(document.createElement('textarea'))")
    area = page.locator("textarea").last
    area.press("ControlOrMeta+v")
    return area.input_value()


def is_red(drawn):
    return (drawn[..., 0] > 200) & (drawn[..., 1:].max(axis=2) < 90)


def test_a_flagged_box_is_drawn_first_and_marked_and_can_be_enlarged(tmp_path, view):
    files = {f"images/{n:02}.png": np.full((80, 80, 3), n, np.uint8) for n in range(30)}
    files |= {f"labels/{n:02}.txt": "0 0.25 0.25 0.3 0.3" for n in range(30)}
    files["labels/17.txt"] += "\n1 0.9 0.75 0.6 0.2"
    files["labels/23.txt"] += "\n1 0.75 0.75 -0.2 0.2"
    write(tmp_path / "data", {**files, "labels/classes.txt": "cat\n猫"})
    run("scan", "data", "--html", "page.html")
    page = view()
    figures = page.locator("#overlays figure")
    assert page.locator("#overlays .flagged").count() == 2 and figures.count() == 14
    for figure, name, badge in zip(figures.all(), ("23", "17"), ("error", "warning"), strict=False):
        assert (
            f"{name}.png" in figure.inner_text()
            and figure.locator(".badge").text_content() == badge
        )
        assert figure.locator(".legend li").all_text_contents() == ["#2 猫: flagged", "cat"]
        red = is_red(picture(figure.locator("img")))
        assert red[400:, 370:].sum() > 1000 and not red[:385].any()
    assert not is_red(picture(figures.nth(2).locator("img"))).any()
    assert is_red(picture(page.locator(".cause", has_text="Bad label").locator("img"))).any()

    small = figures.first.locator("img").bounding_box()["height"]
    figures.first.get_by_title("Enlarge").click()
    assert page.locator("dialog img").bounding_box()["height"] > 1.3 * small
    assert "猫: flagged" in page.inner_text("dialog") and "23.png" in page.inner_text("dialog")
    page.keyboard.press("Escape")
    assert page.is_hidden("dialog")


def voc_objects(*boxes):
    tags = ("xmin", "ymin", "xmax", "ymax")
    corners = ["".join(f"<{t}>{v}</{t}>" for t, v in zip(tags, b, strict=True)) for _, *b in boxes]
    pairs = zip(boxes, corners, strict=True)
    objects = (f"<object><name>{b[0]}</name><bndbox>{c}</bndbox></object>" for b, c in pairs)
    return f"<annotation>{''.join(objects)}</annotation>"


def coco_boxes(*boxes):
    records = [(0, 1, [8, 8, 24, 24]), *((1, *box) for box in boxes)]
    return json.dumps(
        {
            "images": [{"id": n, "file_name": f"{n}.png"} for n in range(2)],
            "categories": [{"id": 1, "name": "cat"}],
            "annotations": [{"image_id": i, "category_id": c, "bbox": b} for i, c, b in records],
        }
    )


# Image 1 has a sound box at the top left, a bad one at the bottom right, and one with no place.
BAD_BOXES = {
    "yolo": {
        "classes.txt": "cat",
        "0.txt": "0 .25 .25 .3 .3",
        "1.txt": "7 .75 .75 .3 .3\n0 .25 .25 .3 .3\n0 oops 1 1 1",
    },
    "voc": {
        "0.xml": voc_objects(("cat", 8, 8, 32, 32)),
        "1.xml": voc_objects(("", 48, 48, 72, 72), ("cat", 8, 8, 32, 32), ("cat", "oops", 1, 2, 3)),
    },
    "coco": {"all.json": coco_boxes((7, [48, 48, 24, 24]), (1, [8, 8, 24, 24]), (1, ["oops"]))},
}


@pytest.mark.parametrize("format", BAD_BOXES)
def test_a_bad_box_is_marked_or_quoted_beside_the_sound_ones(tmp_path, show, format):
    write(tmp_path / "images", {f"{n}.png": np.full((80, 80, 3), n, np.uint8) for n in range(2)})
    write(tmp_path / "labels", BAD_BOXES[format])
    ran = run("scan", "images", "--annotations", "labels", "--json", "--html", "page.html")
    assert [finding["cause"] for finding in ran.json["findings"]] == ["label"]
    page = show()
    flagged, sound = (picture(image) for image in page.locator("#overlays img").all())
    assert np.abs(flagged[:300, :300] - sound[:300, :300]).mean() < 2 < sound[:300, :300].mean()
    assert is_red(flagged[350:, 350:]).sum() > 1000 and not is_red(flagged[:340]).any()
    for place in ("#overlays .flagged", ".cause"):
        assert "oops" in page.locator(f"{place} .quote").last.inner_text()


def test_masks_are_drawn_as_training_gets_them_and_small_ids_in_colour(tmp_path, view):
    photo, stored = np.zeros((40, 80, 3), np.uint8), np.zeros((40, 80), np.uint8)
    stored[:20, :40] = 1
    masks = {"as stored": stored, "upright": np.rot90(stored, -1), "short": stored[:10] * 2}
    write(tmp_path, {f"data/masks/{name}.png": mask for name, mask in masks.items()})
    write(tmp_path, {f"data/images/{name}.jpg": turned(photo) for name in masks})
    write(tmp_path, {"data/masks/lone.png": stored})
    run("scan", "data", "--html", "page.html")
    page, dataset = view(), robustload.SegmentationFolder("data/images", "data/masks")
    for name, index in {"as stored": 0, "upright": 2}.items():
        figure = page.locator("#overlays figure", has_text=f"{name}.jpg")
        tinted = picture(figure.locator("img")).max(axis=2) > 80
        assert np.array_equal(tinted[4::8, 4::8], dataset[index][1].numpy() == 1)
        assert figure.locator(".legend li").all_text_contents() == ["value 0", "value 1"]
    assert "short.jpg" in page.locator("#overlays figure.flagged").first.inner_text()
    for title in ("Bad label", "Without a partner"):
        drawn = picture(page.locator(".cause", has_text=title).locator("img"))
        assert (np.ptp(drawn, axis=2) > 80).mean() > 0.05


def test_every_leak_is_a_pair_with_its_splits_and_one_control_copies_the_list(tmp_path, view):
    files = {f"train/cat/{n}.jpg": jpeg(n) for n in range(15)}
    files |= {f"val/cat/copy {n}.jpg": jpeg(n, (128, 96) if n else (64, 48)) for n in range(15)}
    root = write(tmp_path / "data", files)
    run("scan", root, "--html", "page.html")
    page = view()
    page.get_by_text("Show 9 more pairs").click()
    pairs = page.locator("main .pair").all()
    assert len(pairs) == 15 and "The same bytes" in pairs[-1].inner_text()
    for pair in pairs:
        kept, removed = pair.locator(".side").all()
        number = os.path.basename(kept.locator("code").inner_text())
        assert removed.locator("code").inner_text() == str(root / f"val/cat/copy {number}")
        assert "Keep · in train" in kept.inner_text() and "Remove · in val" in removed.inner_text()
    left, right = (image.bounding_box() for image in pairs[-1].locator("img").all())
    assert left["y"] == right["y"] and left["width"] > min(page.viewport_size["width"] / 2.6, 280)
    listed = clipboard(page, page.get_by_role("button", name="Copy the list"))
    assert sorted(shlex.split(listed)) == sorted(map(str, root.glob("val/cat/*")))


def test_a_file_that_training_needs_is_never_in_the_list_to_remove(tmp_path, show):
    root = project(tmp_path / "pets", "Ultralytics, with lists")
    write(root, {"val.txt": (root / "val.txt").read_text() + "./images/p1.jpg\n"})
    (root / "images/p2.jpg").unlink()
    (root / "images/p2.jpg").symlink_to("p6.jpg")
    run("scan", root, "--html", "page.html")
    page = show()
    assert page.locator(".pair", has_text="Remove the entry").count() == 2
    listed = clipboard(page, page.get_by_role("button", name="Copy the list"))
    assert shlex.split(listed) == [str(root / "images/leak.jpg")]


def test_an_enlarged_pair_fits_and_each_picture_has_its_own_path(tmp_path, view):
    root = project(tmp_path / "pets", "class folders")
    run("scan", root, "--html", "page.html")
    page = view()
    small = [picture(image) for image in page.locator(".pair img").all()]
    page.locator(".pair .zoom").first.click()
    names = ("train/cat/p0.jpg", "validation/cat/leak.jpg")
    for side, name, shown in zip(page.locator("dialog .side").all(), names, small, strict=True):
        assert side.locator("code").inner_text() == str(root / name)
        assert shlex.split(json.loads(side.locator(".copy").get_attribute("data-copy"))) == [
            str(root / name)
        ]
        assert np.array_equal(picture(side.locator("img")), shown)
    assert fits(page)
    page.keyboard.press("Escape")
    page.locator(".panel .zoom").first.click()
    assert page.locator("dialog img").count() == 1 and fits(page)


def fits(page):
    """The enlarged view is whole on the screen, with nothing to scroll."""
    return page.locator("dialog").evaluate(
        "box => box.scrollWidth <= box.clientWidth && box.scrollHeight <= box.clientHeight"
        " && box.getBoundingClientRect().right <= innerWidth"
    )


def test_a_sample_is_found_by_its_image_and_by_its_label_file(tmp_path, show):
    root = project(tmp_path / "pets", "Ultralytics", **{"labels/train/p1.txt": "0 0.5"})
    run("scan", root, "--html", "page.html")
    page = show()
    for cause, stem in {"Bad label": "p1", "Truncated": "cut"}.items():
        for name in (f"{stem}.jpg", f"{stem}.txt"):
            page.fill("#filter", f"{name} error")
            assert cells(page, 1) == [cause]


@pytest.mark.parametrize("name", [b"it's a $HOME `x` !.png", b"caf\xe9 \\n\n'7.png"])
def test_a_copied_path_works_in_a_shell(data, show, name):
    run("scan", write(data, {f"a/{os.fsdecode(name)}": "found"}), "--html", "page.html")
    page = show()
    for place in (".cause", "#rows"):
        word = clipboard(page, page.locator(f"{place} .copy"))
        assert subprocess.check_output(["bash", "-c", f"cat {word}"]) == b"found"
        page.reload()


def test_each_card_is_true_of_its_files(data, show):
    hole = cut(encoded(pixels(9, (64, 96, 3)), "JPEG")) + b"\xff\xd9"
    (write(data, {"a/hole.jpg": hole}) / "a/link.png").symlink_to("../gone.png")
    run("scan", data, "--html", "page.html")
    page = show()
    assert "links to ../gone.png" in page.locator(".cause", has_text="Broken link").inner_text()
    misread = page.locator(".cause", has_text="Misread")
    assert "read_image" not in misread.inner_text()
    assert misread.get_by_title("Show them in the table").inner_text() == "1"
    robustload.scan(Troubled(), html="page.html")
    crash = show().locator(".cause", has_text="SIGSEGV").inner_text()
    assert "ctypes.string_at(0)" in crash and "stack" not in crash


NAMES = [
    "全角\u3000空白",
    "Screenshot 9.41.00\u202fAM",
    "می\u200cخوریم",
    "cafe\u0301  two",
    "th\xe9",
]


def test_a_file_is_shown_as_it_is_named_and_can_be_found_and_copied(data, view):
    write(
        data, {f"猫/{name}.png": "text" for name in NAMES} | {"a/cut.png": cut(encoded(pixels(0)))}
    )
    document = run("scan", data, "--json", "--html", "page.html").json
    page, paths = view(), [str(data / "猫" / f"{name}.png") for name in NAMES]
    assert set(paths) <= set(cells(page, 2)) and "猫" in page.inner_text("#classes")
    searches = {paths[0]: 0, "9.41.00 AM": 1, "caf\xe9": 3, "THE\u0301.png": 4}
    for typed, number in searches.items():
        page.fill("#filter", typed)
        assert cells(page, 2) == [paths[number]]
    assert clipboard(page, page.locator("#rows .copy")) == paths[4]
    for typed, count in {"not an image": 5, "not-an-image": 5, str(data / "a"): 1}.items():
        page.fill("#filter", f"{typed} error")
        assert len(cells(page, 2)) == count
    assert page.locator("#rows td:nth-child(4)").bounding_box()["width"] > 300
    card = page.locator(".cause", has_text="Truncated")
    assert clipboard(page, card.locator(".copy")) == str(data / "a" / "cut.png")
    assert page.locator("#code").bounding_box()["y"] < card.bounding_box()["y"]
    assert clipboard(page, page.locator("#code .copy")) == document["code"]
    assert all(name in run("scan", data).out for name in NAMES)


def test_the_filter_and_the_table_agree_after_back(data, view):
    write(data, {"a/one.png": "text", "a/two.png": "text", "b/cut.png": cut(encoded(pixels(0)))})
    run("scan", data, "--html", "page.html")
    page = view()

    def state():
        return page.input_value("#filter"), [os.path.basename(path) for path in cells(page, 2)]

    page.fill("#filter", "two.png")
    page.locator(".cause", has_text="Truncated").get_by_role("link").click()
    assert state() == ("", ["cut.png"])
    page.go_back()
    assert state() == ("two.png", ["two.png"]) and page.input_value("#cause") == ""
    page.goto("data:text/html,elsewhere")
    page.go_back()
    assert state() == ("two.png", ["two.png"])


def test_cards_and_charts_say_what_they_leave_out(tmp_path, view):
    files = {f"c{n:02}/{k}.png": pixels(9 * n + k) for n in range(20) for k in range(2 + (n < 19))}
    write(tmp_path / "data", files | {f"c00/bad{n}.png": "text" for n in range(6)})
    run("scan", "data", "--html", "page.html")
    page = view()
    assert page.locator(".cause figure").count() == 3
    page.get_by_role("link", name="And 3 more").click()
    assert page.inner_text("#shown") == "6 of 6" and "6 of 9 (66.7%)" in page.inner_text("#losses")
    assert page.locator("#classes th").last.inner_text() == "c19"
    assert "And 8 more" in page.inner_text("#classes")


def test_an_interrupted_scan_does_not_say_that_nothing_is_wrong(data, view, monkeypatch):
    run("scan", data, "--html", "page.html")
    assert "Nothing is wrong" in view().inner_text("body")
    monkeypatch.setattr(
        "robustload._scan.files.probe.look_at", lambda *_, **__: signal.default_int_handler(2, None)
    )
    assert run("scan", data, "--html", "page.html").status == 130
    words = view().inner_text("body")
    assert "Nothing is wrong" not in words and "cut short" in words and "0 of 6 files" in words


@pytest.fixture(scope="module")
def demo_quarantine(tmp_path_factory):
    """What one epoch of the demo's dataset leaves."""
    folder = tmp_path_factory.mktemp("demo")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "path", list(sys.path))
        demo.write_images(folder / "images")
        dataset = demo.write_dataset_code(folder).Shapes(folder / "images")
        list(robustload.DataLoader(dataset, 32, num_workers=1, quarantine_dir=folder / "q"))
    return folder / "q"


def test_the_demo_s_report_has_the_dataset_s_line_and_the_losses(demo_quarantine, view):
    text = run("report", demo_quarantine, "--html", "page.html").out
    for words in (text, view().inner_text("main")):
        assert "in __getitem__: image = read_image(" in words and "1 of 160 (0.6%)" in words


def test_a_report_without_a_line_or_classes_says_what_would_give_them(tmp_path, view):
    crash = {"format": 1, "path": None, "traceback": "", "signal": "SIGKILL"}
    entry = {"format": 1, "path": "/x.png", "size": 1, "mtime_ns": 1, "kind": "error"}
    entry |= {"action": "skipped", "message": "KeyError"}
    write(tmp_path, {"q/crashes/c.json": json.dumps(crash), "q/entries/e.json": json.dumps(entry)})
    run("report", "q", "--html", "page.html")
    page = view()
    assert "__getitem__" in page.inner_text("#crashes") and "`targets`" in page.inner_text(
        "#losses"
    )


def test_a_report_shows_the_samples_with_no_file_and_their_candidates(tmp_path, view):
    for dataset in (Pairs(tmp_path / "pairs"), Computed()):
        list(robustload.DataLoader(dataset, 4, shuffle=True, max_bad=None, quarantine_dir="q"))
    run("report", "q", "--html", "page.html")
    page = view()
    files = page.locator("#samples .file code").all_text_contents()
    assert files == [str(tmp_path / "pairs" / name) for name in ("3.a", "3.b")]
    assert "sample_path(index)" in page.inner_text("#samples")
    assert "sample 9 of Computed: KeyError: '<b>no such row</b>'" in page.inner_text("#rows")


def test_a_notebook_shows_the_working_page(data, tmp_path, show):
    result = robustload.scan(write(data, {"a/one.png": "text", "a/two.png": "text"}))
    (tmp_path / "page.html").write_text(result._repr_html_(), "utf-8")
    page = show()
    frame = page.frame_locator("iframe")
    frame.get_by_role("link", name="2", exact=True).click()
    frame.locator("#filter").fill("two.png")
    assert frame.locator("#shown").inner_text() == "1 of 2"
