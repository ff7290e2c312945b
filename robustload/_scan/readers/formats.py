"""Which formats each decoder really reads here, found by giving it a small file of each."""

import os
import tempfile
from collections import defaultdict
from contextlib import suppress
from importlib import import_module
from typing import Any

import numpy as np

from robustload._images import chain, decoders
from robustload._scan.readers import stock, trial

_COLOR = (200, 120, 40)
_TIMEOUT = 30.0
_SAMPLES: dict[str, tuple[str, dict[str, Any]]] = {
    "JPEG": ("jpg", {}),
    "PNG": ("png", {}),
    "16-bit PNG": ("png", {}),
    "TIFF": ("tif", {}),
    "LZW TIFF": ("tif", {"compression": "tiff_lzw"}),
    "WEBP": ("webp", {}),
    "GIF": ("gif", {}),
    "BMP": ("bmp", {}),
    "PNM": ("ppm", {}),
    "JPEG2000": ("jp2", {}),
    "JXL": ("jxl", {}),
    "AVIF": ("avif", {}),
    "HEIC": ("heic", {}),
}


def examine() -> dict[str, Any]:
    """`decoders` and `stock_readers`, each with its formats by result, and the `unread` formats."""
    with tempfile.TemporaryDirectory(prefix="robustload-") as folder:
        samples = _write_samples(folder)
        formats = defaultdict[str, list[str]](list)
        for format, path in samples.items():
            suited = [reader.name for reader in stock.READERS if reader.suits(format.split()[-1])]
            for name in (*chain.decoders_for(path), *suited):
                formats[name].append(format)
        jobs = {name: [samples[format] for format in formats[name]] for name in formats}
        verdicts = trial.try_all(jobs, _TIMEOUT)

    def results(name: str) -> dict[str, list[str]]:
        found = defaultdict[str, list[str]](list)
        for format, verdict in zip(formats[name], verdicts.get(name, ()), strict=True):
            wrong = verdict.means is not None and not _is_right(format, verdict.means)
            found["misreads" if wrong else verdict.result].append(format)
        return dict(found)

    ours = {name: results(name) for name in decoders.NAMES}
    read = {format for found in ours.values() for format in found.get("reads", ())}
    return {
        "decoders": ours,
        "stock_readers": {reader.name: results(reader.name) for reader in stock.READERS},
        "unread": [format for format in _SAMPLES if format not in read],
    }


def _is_right(format: str, means: list[float]) -> bool:
    color = _COLOR[:1] if format.startswith("16-bit") else _COLOR
    return len(means) >= len(color) and bool(
        np.allclose(means[: len(color)], np.array(color) / 255, atol=0.03)
    )


def _write_samples(folder: str) -> dict[str, str]:
    """A format that nothing here can write is left out."""
    from PIL import Image

    samples = {}
    for number, (format, (suffix, options)) in enumerate(_SAMPLES.items()):
        deep = format.startswith("16-bit")
        image = Image.new("I;16" if deep else "RGB", (64, 64), _COLOR[0] * 257 if deep else _COLOR)
        path = os.path.join(folder, f"{number}.{suffix}")
        with suppress(ImportError, OSError, ValueError, KeyError, RuntimeError):
            if format == "HEIC":
                import_module("pillow_heif").from_pillow(image).save(path)
            elif format == "JXL":
                import_module("imagecodecs").imwrite(path, np.asarray(image))
            else:
                image.save(path, **options)
            samples[format] = path
    return samples
