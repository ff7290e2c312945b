"""Make scan.png: draw a small dataset with the usual faults, scan it, and photograph the page.

Usage: python docs/scan_screenshot.py [FILE] [--dark] [--whole]   (needs playwright and chromium)
"""

import argparse
import os
import shutil
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFilter
from playwright.sync_api import sync_playwright

from robustload._cli import main as command

CLASSES = {"coast": (40, 110, 170), "desert": (205, 150, 80), "forest": (50, 130, 70)}
WIDTH, HEIGHT = 320, 280


def landscape(ground, random):
    sky = np.linspace((90, 150, 230), (255, 225, 190), HEIGHT)[:, None].repeat(WIDTH, 1)
    image = Image.fromarray(sky.astype(np.uint8))
    draw = ImageDraw.Draw(image)
    x, y = random.integers((30, 20), (240, 70))
    draw.ellipse((x, y, x + 50, y + 50), (255, 245, 200))
    columns = np.arange(0, WIDTH + 8, 8)
    for layer in range(3):
        wave = np.sin(columns / random.uniform(30, 60) + random.uniform(0, 6))
        ridge = [*zip(columns, 130 + 45 * layer + 20 * wave, strict=True)]
        shade = tuple(int(part * (1.15 - 0.25 * layer)) for part in ground)
        draw.polygon([(0, HEIGHT), *ridge, (WIDTH, HEIGHT)], shade)
    return image.filter(ImageFilter.GaussianBlur(0.8))


def write_dataset(root):
    random = np.random.default_rng(0)

    def save(name, change=lambda image: image, damage=lambda data: data, **options):
        file = root / name
        file.parent.mkdir(parents=True, exist_ok=True)
        change(landscape(CLASSES[file.parent.name], random)).save(file, **options)
        file.write_bytes(damage(file.read_bytes()))

    def deep(image):
        return Image.fromarray(np.asarray(image.convert("L")) * np.uint16(257))

    for split, counts in {"train": (60, 45, 25), "val": (12, 9, 5)}.items():
        for name, count in zip(CLASSES, counts, strict=True):
            for number in range(count):
                save(f"{split}/{name}/{number:03}.jpg")
    sideways = Image.Exif()
    sideways[274] = 6
    save("train/forest/upload.jpg", damage=lambda data: data[: len(data) * 3 // 5])
    save("train/coast/checksum.png", damage=lambda data: data[:-13] + b"\0" + data[-12:])
    save("train/desert/16-bit.png", deep)
    save("train/coast/palette.png", lambda image: image.quantize(200))
    save("train/desert/float.tif", lambda image: image.convert("F").point(lambda v: v / 255))
    save("train/forest/hole.jpg", damage=lambda data: data[:2000] + data[2600:])
    save("train/coast/phone.jpg", lambda image: image.rotate(90, expand=True), exif=sideways)
    Image.open(root / "train/coast/007.jpg").reduce(2).save(root / "val/coast/small.webp")
    shutil.copy(root / "train/desert/012.jpg", root / "val/desert/copy.jpg")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("file", nargs="?", default=Path(__file__).with_name("scan.png"))
    parser.add_argument("--dark", action="store_true")
    parser.add_argument("--whole", action="store_true", help="not only the first screen")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, sync_playwright() as playwright:
        root, file = Path(folder, "landscapes"), Path(folder, "scan.html")
        write_dataset(root)
        command(["scan", str(root), "--html", str(file)])
        file.write_text(file.read_text("utf-8").replace(folder, "/data"), "utf-8")
        browser = playwright.chromium.launch(
            executable_path=shutil.which("chromium"),
            chromium_sandbox=os.geteuid() != 0,
            args=["--host-resolver-rules=MAP * ~NOTFOUND", "--no-proxy-server"],
        )
        page = browser.new_page(
            viewport={"width": 1280, "height": 1352}, color_scheme="dark" if args.dark else "light"
        )
        page.goto(file.as_uri())
        page.screenshot(path=args.file, full_page=args.whole)


if __name__ == "__main__":
    main()
