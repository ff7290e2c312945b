from importlib.util import find_spec

import pytest
from PIL import Image
from torchvision import transforms
from torchvision.transforms import v2

from robustload import _fuse
from robustload._cache import deferred
from robustload._fuse import compose, tables
from robustload._fuse.route import route


@pytest.fixture(params=["kernel", "no kernel"])
def fused(request, monkeypatch):
    """This process fuses as a fresh worker does, until the test ends. Gives the route."""
    _fuse.describe()
    if request.param == "no kernel":
        monkeypatch.setattr(route, "kernel", None)
    elif find_spec("numba") is None:
        pytest.skip("numba is not installed")
    else:
        assert route.kernel is not None, route.description
    for name, value in {"status": None, "is_off": False, "_uses": {}}.items():
        monkeypatch.setattr(route, name, value)
    monkeypatch.setattr(tables, "_plans", {})
    monkeypatch.setattr(tables, "_tables", {})
    monkeypatch.setattr(transforms.Compose, "__call__", transforms.Compose.__call__)
    monkeypatch.setattr(v2.Compose, "forward", v2.Compose.forward)
    monkeypatch.setattr(Image.Image, "im", Image.Image.im)
    monkeypatch.setattr(deferred, "is_on", False)
    _fuse.activate()
    yield route
    _fuse._hook.remove()
    compose._name_in_torchvision.cache_clear()
