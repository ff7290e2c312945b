"""The files that the manual's examples read."""

import tarfile
from pathlib import Path

import numpy as np
from PIL import Image

ERROR_PAGE = "<html>Not found</html>"


def write_images(folder, count):
    Path(folder).mkdir(parents=True)
    for number in range(count):
        Image.new("RGB", (16, 16), (number, 0, 0)).save(f"{folder}/{number}.png")


def write_example_files():
    """Into the working directory."""
    write_images("photos/cats", 40)
    Path("photos/cats/7.png").write_text(ERROR_PAGE)

    write_images("scans/pages", 4)
    data = bytearray(Path("scans/pages/2.png").read_bytes())
    data[29] ^= 1  # the header's checksum
    Path("scans/pages/2.png").write_bytes(data)

    Image.fromarray(np.full((50, 80), 32896, np.uint16)).save("16-bit.png")

    for split in ("train/cat", "train/dog", "val/dog"):
        write_images(f"pets/{split}", 1)
    Path("pets.csv").write_text("file,kind\ncat/0.png,cat\ndog/0.png,dog\n")
    Path("masks").mkdir()
    Image.new("L", (16, 16), 255).save("masks/0_mask.png")
    Path("labels").mkdir()
    Path("labels/0.txt").write_text("0 0.5 0.5 0.25 0.5\n")

    for shard in (0, 1, 3):
        write_images(f"shard{shard}", 8)
        if shard == 0:
            Path("shard0/7.png").write_text(ERROR_PAGE)
        with tarfile.open(f"{shard}.tar", "w") as tar:
            for number in range(8):
                tar.add(f"shard{shard}/{number}.png")
