"""A quarantined file stays out of later runs, however a dataset reads it."""

import os
from pathlib import Path

import cv2
import imageio.v3
import numpy as np
import pytest
from PIL import Image
from torch.utils.data import Subset
from torchvision import io

import robustload
from robustload._faults.quarantine import Entry, Quarantine

pytestmark = pytest.mark.slow

READS = {
    "Pillow": lambda path: Image.open(path).load(),
    "Pillow, by keyword": lambda path: Image.open(fp=path).load(),
    "torchvision": io.read_image,
    "torchvision, a Path": lambda path: io.decode_image(Path(path)),
    "torchvision, in two steps": lambda path: io.decode_image(io.read_file(path)),
    "OpenCV": lambda path: cv2.imread(path),
    "OpenCV, a relative path": lambda path: cv2.imread(os.path.relpath(path)),
    "OpenCV, a roundabout path": lambda path: cv2.imread(path.replace("/images", "/./images")),
    "OpenCV, from bytes": lambda path: cv2.imdecode(np.fromfile(path, np.uint8), 1),
    "Pillow, by an alias": Image.open,
    "imageio": imageio.v3.imread,
    "robustload": robustload.read_image,
    "open": lambda path: Path(path).read_bytes(),
}


@pytest.fixture
def files(tmp_path):
    """Sound files, so that one which is read in spite of its entry arrives."""
    (tmp_path / "images").mkdir()
    paths = [str(tmp_path / "images" / f"{number}.png") for number in range(12)]
    for path in paths:
        Image.new("L", (4, 4)).save(path)
    status = os.stat(paths[5])
    entry = Entry(paths[5], status.st_size, status.st_mtime_ns, "error", "skipped", "bad", True)
    Quarantine(tmp_path / "q").add(entry)
    return paths


def check(dataset, files, workers):
    folder = Path(files[0]).parents[1] / "q"
    loader = robustload.DataLoader(dataset, 4, num_workers=workers, quarantine_dir=folder)
    assert [n for _, batch in loader for n in batch.tolist()] == [n for n in range(12) if n != 5]
    (fault,) = loader.faults
    assert os.path.samefile(fault.path, files[5])
    assert "in quarantine" in fault.message


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("read", [name for name in READS if name != "open"])
def test_a_dataset_that_names_no_files_does_not_get_to_read_it(read, workers, files):
    class Own:
        def __len__(self):
            return len(files)

        def __getitem__(self, index):
            READS[read](files[index])
            return 0, index

    check(Own(), files, workers)


@pytest.mark.parametrize("suffix", [".png", ""])
@pytest.mark.parametrize("reader", [None, os.path.getsize])
def test_a_table_leaves_it_out_even_with_a_reader_that_opens_nothing(reader, suffix, files):
    table = Path(files[0]).parents[1] / "table.csv"
    table.write_text("file,label\n" + "".join(f"images/{n}{suffix},{n}\n" for n in range(12)))
    check(Subset(robustload.CsvDataset(table, reader=reader), range(12)), files, 0)


def test_a_subclass_of_the_table_that_reads_in_its_own_way_leaves_it_out(files):
    class Native(robustload.CsvDataset):
        def __getitem__(self, index):
            return os.path.getsize(self.sample_path(index)), index

    table = Path(files[0]).parents[1] / "table.csv"
    table.write_text("file,label\n" + "".join(f"images/{n}.png,{n}\n" for n in range(12)))
    check(Native(table), files, 0)
