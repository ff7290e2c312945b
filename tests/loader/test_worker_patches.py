import functools

import numpy as np
from PIL import Image
from torchvision import datasets, transforms

from robustload import DataLoader


def test_a_16_bit_folder_is_mended_though_worker_init_fn_wraps_convert(tmp_path):
    def wrap(_):
        convert = Image.Image.convert
        Image.Image.convert = functools.wraps(convert)(lambda *args: convert(*args))

    (tmp_path / "class").mkdir()
    Image.fromarray(np.full((4, 4), 30000, np.uint16)).save(tmp_path / "class" / "deep.png")
    dataset = datasets.ImageFolder(tmp_path, transforms.PILToTensor())
    loader = DataLoader(dataset, num_workers=1, worker_init_fn=wrap)
    ((image, _),) = loader
    assert image.unique().tolist() == [117]
    assert loader.fault_counts == {"repaired": 1}
