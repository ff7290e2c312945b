"""Streams of libraries that chain generators, in which one bad sample would end the whole chain.

A library's classes get methods that put a guard round each stage that works on samples. The methods
stay for the life of the process, and do something only while one of our loaders is fetching in that
thread: for any other reader of the stream they call the library's own.
"""

import sys
from contextlib import suppress
from functools import cache
from importlib import import_module

_ADAPTERS = {"datasets.iterable_dataset": "huggingface", "webdataset.pipeline": "webdataset"}


def adapt_libraries() -> None:
    """Give those methods to each such library that the program has imported."""
    for module in _ADAPTERS.keys() & sys.modules.keys():
        _adapt(module)


@cache
def _adapt(module: str) -> None:
    with suppress(AttributeError):  # in a version with other names, a bad sample stops the run
        import_module(f"{__name__}.{_ADAPTERS[module]}").adapt(sys.modules[module])
