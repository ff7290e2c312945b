"""The kernel is compiled once and proven before use, and costs other programs nothing."""

import json
import sys
from functools import partial
from importlib.util import find_spec

import pytest
import torch
from PIL import Image
from support.fuse import noise
from support.system import start_python
from torchvision import transforms

from robustload import _fuse
from robustload._fuse import machine_code, proof
from robustload._fuse.finding import has_compose
from robustload._fuse.route import Route

needs_numba = pytest.mark.skipif(find_spec("numba") is None, reason="numba is not installed")
COMPOSE = transforms.Compose([transforms.ToTensor()])
WITH_KERNEL = "Compose is fused, with the compiled kernel."


def started(may_compile):
    (route := Route()).start(may_compile)
    return route


def output_of(code):
    out, errors = start_python("-c", code).communicate()
    assert out, errors
    return json.loads(out)


@pytest.fixture
def cache_folder(tmp_path, monkeypatch):
    monkeypatch.setattr("platformdirs.user_cache_path", lambda *_, **__: tmp_path / "cache")
    return tmp_path / "cache"


@pytest.mark.slow
@needs_numba
def test_the_kernel_is_compiled_once_and_never_by_a_worker(cache_folder, monkeypatch):
    monkeypatch.setenv("NUMBA_DISABLE_JIT", "1")  # meant for the program's own code
    assert "`robustload doctor` compiles it" in started(may_compile=False).description
    assert started(may_compile=True).description == WITH_KERNEL
    assert started(may_compile=False).description == WITH_KERNEL
    (file,) = cache_folder.iterdir()
    code = file.read_bytes()[16:]

    file.write_bytes(file.read_bytes()[:-100])
    assert started(may_compile=False).kernel is None
    monkeypatch.setattr(machine_code, "_compile", lambda *_: code)
    assert started(may_compile=True).description == WITH_KERNEL
    assert file.read_bytes()[16:] == code

    file.unlink()
    cache_folder.rmdir()
    cache_folder.touch()  # so that nothing can be written, even by root
    assert started(may_compile=True).description == WITH_KERNEL


@needs_numba
def test_a_numba_that_does_not_work_is_named(cache_folder, tmp_path, monkeypatch):
    (tmp_path / "numba.py").write_text("raise ImportError('Numba needs NumPy 1.0 or less')")
    monkeypatch.syspath_prepend(tmp_path)
    assert "Numba needs NumPy 1.0 or less" in started(may_compile=True).description


def test_without_numba_the_status_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "numba", None)
    route = started(may_compile=True)
    assert route.kernel is None and "robustload[fast]" in route.description


@needs_numba
@pytest.mark.parametrize("order", [*range(len(proof._ORDERS)), "unknown"])
def test_the_proof_finds_pillows_order_of_passes_or_refuses_the_kernel(order, monkeypatch):
    resize = Image.Image.resize
    rule = (lambda w, h, *_: h > 50 * w) if order == "unknown" else proof._ORDERS[order]

    def in_that_order(image, size, resample):
        between = (image.width, size[1]) if rule(*image.size, *size) else (size[0], image.height)
        return resize(resize(image, between, resample), size, resample)

    monkeypatch.setattr(Image.Image, "resize", in_that_order)
    route = started(may_compile=True)
    if order == "unknown":
        assert route.kernel is None and "differs from that of Pillow" in route.description
    else:
        assert route.kernel.vertical_first is rule


class Holds:
    def __init__(self, transform=None):
        self.names, self.transform = ["a"] * 10**5, transform

    def __getattr__(self, name):
        raise AssertionError(name)


class UsesGlobal:
    def __getitem__(self, index):
        return COMPOSE(noise())


class Builds:
    def __getitem__(self, index):
        return transforms.Compose([])(noise())


def closing_over(compose):
    return lambda image: compose(image)


def test_a_compose_is_found_where_datasets_keep_one():
    held = COMPOSE, {"train": [COMPOSE]}, partial(map, COMPOSE), closing_over(COMPOSE)
    assert all(has_compose(Holds(one)) for one in (*held, UsesGlobal(), Builds()))
    assert has_compose(torch.utils.data.Subset(Holds(COMPOSE), range(10**9)))
    assert not any(map(has_compose, (Holds(), Holds(closing_over(None)), range(3), torch.ones(3))))


@pytest.mark.slow
def test_only_a_program_with_a_compose_loads_anything_and_none_imports_numba():
    _fuse.describe()
    loaded = output_of("""if True:
        import json, sys
        from robustload import _fuse
        def heavy():
            return sorted({"torchvision", "llvmlite", "numba"} & sys.modules.keys())
        _fuse.prepare([1]), _fuse.activate()
        seen = [heavy()]
        from PIL import Image
        from torchvision.transforms import v2
        _fuse.prepare([1])
        seen += [heavy(), _fuse.status()]
        v2.Compose([v2.Resize(40)])(Image.new("RGB", (50, 50)))
        print(json.dumps([*seen, _fuse.status(), "numba" in sys.modules]))
    """)
    used = WITH_KERNEL if find_spec("numba") else loaded[3]
    assert loaded == [[], ["torchvision"], None, used, False]
