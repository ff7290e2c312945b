"""Keep PyTorch training alive and correct on messy data.

The public names resolve on first use, so importing the package loads nothing heavy.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from robustload._datasets.csv_dataset import CsvDataset as CsvDataset
    from robustload._datasets.detection import DetectionDataset as DetectionDataset
    from robustload._datasets.detection import collate_detection as collate_detection
    from robustload._datasets.image_folder import ImageFolder as ImageFolder
    from robustload._datasets.segmentation import SegmentationFolder as SegmentationFolder
    from robustload._faults.types import DecodeError as DecodeError
    from robustload._faults.types import Fault as Fault
    from robustload._faults.types import LabelError as LabelError
    from robustload._faults.types import LoadError as LoadError
    from robustload._images.masks import read_mask as read_mask
    from robustload._images.read import open_image as open_image
    from robustload._images.read import read_image as read_image
    from robustload._labels.binary import Binary as Binary
    from robustload._labels.boxes import Boxes as Boxes
    from robustload._labels.classes import Classes as Classes
    from robustload._labels.mask import Mask as Mask
    from robustload._labels.values import Values as Values
    from robustload._loader.dataloader import DataLoader as DataLoader
    from robustload._loader.infer_labels import infer_labels as infer_labels
    from robustload._loader.install import install as install
    from robustload._loader.robust_dataset import RobustDataset as RobustDataset
    from robustload._scan.api import ScanResult as ScanResult
    from robustload._scan.api import scan as scan

__version__ = "0.2.1"

_HOMES = {
    "DataLoader": "_loader.dataloader",
    "install": "_loader.install",
    "RobustDataset": "_loader.robust_dataset",
    "Fault": "_faults.types",
    "LoadError": "_faults.types",
    "DecodeError": "_faults.types",
    "LabelError": "_faults.types",
    "read_image": "_images.read",
    "open_image": "_images.read",
    "read_mask": "_images.masks",
    "Classes": "_labels.classes",
    "Mask": "_labels.mask",
    "Binary": "_labels.binary",
    "Values": "_labels.values",
    "Boxes": "_labels.boxes",
    "infer_labels": "_loader.infer_labels",
    "ImageFolder": "_datasets.image_folder",
    "CsvDataset": "_datasets.csv_dataset",
    "SegmentationFolder": "_datasets.segmentation",
    "DetectionDataset": "_datasets.detection",
    "collate_detection": "_datasets.detection",
    "scan": "_scan.api",
    "ScanResult": "_scan.api",
}

if not TYPE_CHECKING:
    __all__ = sorted(_HOMES)

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module 'robustload' has no attribute {name!r}")
        value = globals()[name] = getattr(import_module(f"robustload.{_HOMES[name]}"), name)
        return value

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]
