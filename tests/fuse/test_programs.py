"""What programs do with a `Compose`, and with its steps, works as it does without fusing."""

import copy
import io
import pickle

import pytest
import torch
from PIL import Image
from support.fuse import MEAN, STD, assert_same, contents, noise, ordinary
from torchvision import transforms
from torchvision.transforms import functional, v2

from robustload import _fuse
from robustload._fuse.pixels import Kernel

both = pytest.mark.parametrize("t", [transforms, v2], ids=["v1", "v2"])


def recipe(t):
    floats = [t.ToTensor()] if t is transforms else [t.ToImage(), t.ToDtype(torch.float32, True)]
    steps = [t.RandomResizedCrop(40), t.RandomHorizontalFlip(), *floats]
    return t.Compose([*steps, t.Normalize(list(MEAN), list(STD))])


@both
def test_known_steps_are_not_run_one_by_one(fused, t, monkeypatch):
    compose = recipe(t)
    for _ in range(2):
        compose(noise())
    monkeypatch.setattr(Image.Image, "__array_interface__", property(lambda _: 1 / 0))
    assert compose(noise()).shape == (3, 40, 40)
    assert _fuse.status() == fused.description
    with pytest.raises(ZeroDivisionError):
        ordinary(compose)(noise())


def test_the_status_says_when_nothing_could_be_fused(fused):
    assert _fuse.status() is None
    transforms.Compose([transforms.ColorJitter(0.1)])(noise())
    assert "no step or input that can be fused" in _fuse.status()


@both
def test_the_users_objects_are_not_changed(fused, t):
    compose = recipe(t)
    before = pickle.dumps(compose) if t is transforms else None
    names = [set(vars(one)) for one in (compose, *compose.transforms)]
    assert_same(compose, noise)
    assert [set(vars(one)) for one in (compose, *compose.transforms)] == names
    assert before is None or pickle.dumps(compose) == before
    assert_same(copy.deepcopy(compose), noise)


@both
def test_edits_between_calls_are_followed(fused, t):
    compose = recipe(t)
    assert_same(compose, noise)
    compose.transforms[-1].mean[0] = 0.9
    assert_same(compose, noise)
    compose.transforms[0].size = (33, 35)
    assert_same(compose, noise)
    compose.transforms.pop()
    assert_same(compose, noise)
    compose.transforms = compose.transforms[:2]
    assert_same(compose, noise)
    assert not fused.is_off


def test_a_mean_that_is_a_tensor_is_followed_when_it_is_edited_in_place(fused):
    mean = torch.tensor(MEAN)
    compose = transforms.Compose([transforms.ToTensor(), transforms.Normalize(mean, STD)])
    assert_same(compose, noise)
    mean += 1
    assert_same(compose, noise)
    assert not fused.is_off


@pytest.mark.parametrize("mean", [torch.rand(3, 16, 16), torch.rand(16, 1), [[0.5]] * 16])
def test_a_mean_for_each_pixel_is_no_table(fused, mean):
    compose = transforms.Compose([transforms.ToTensor(), transforms.Normalize(mean, 1.0)])
    assert_same(compose, lambda: noise(16, 16))
    assert not fused.is_off


def test_the_default_dtype_is_followed(fused):
    assert_same(compose := recipe(transforms), noise)
    torch.set_default_dtype(torch.float64)
    try:
        assert_same(compose, noise)
    finally:
        torch.set_default_dtype(torch.float32)
    assert not fused.is_off


def test_a_result_has_memory_of_its_own_which_can_grow(fused):
    compose = recipe(transforms)
    results = [compose(noise()) for _ in range(4)]
    assert len({one.data_ptr() for one in results}) == 4
    assert results[-1].resize_(4, 40, 40).shape == (4, 40, 40)


@both
@pytest.mark.parametrize("kind", ["step", "before", "global"])
def test_hooks_see_every_call_with_real_images(fused, t, kind):
    compose, seen = recipe(t), []

    def hook(module, inputs, output=None):
        if module is not compose:
            seen.append((type(module), contents(inputs), contents(output)))

    steps = compose.transforms[1], compose.transforms[-1]
    handles = {
        "step": lambda: [step.register_forward_hook(hook) for step in steps],
        "before": lambda: [step.register_forward_pre_hook(hook) for step in steps],
        "global": lambda: [torch.nn.modules.module.register_module_forward_hook(hook)],
    }[kind]()
    try:
        for call in (compose, ordinary(compose)):
            torch.manual_seed(0)
            for _ in range(4):
                call(noise())
    finally:
        for handle in handles:
            handle.remove()
    assert len(seen) >= 16
    assert seen[: len(seen) // 2] == seen[len(seen) // 2 :]


def noisy(tensor):
    return tensor + torch.rand(tensor.shape)


def test_a_subclass_runs_as_it_is(fused):
    class Normalize(transforms.Normalize):
        def forward(self, tensor):
            return noisy(super().forward(tensor))

    assert_same(transforms.Compose([transforms.ToTensor(), Normalize(MEAN, STD)]), noise)
    assert not fused.is_off


@pytest.mark.parametrize("what", ["instance", "class", "function", "pillow"])
def test_code_that_the_program_has_replaced_runs(fused, what, monkeypatch):
    compose = recipe(transforms)
    if what == "instance":
        compose.transforms[-1].forward = noisy
    elif what == "class":
        monkeypatch.setattr(transforms.Normalize, "forward", lambda _, tensor: noisy(tensor))
    elif what == "function":
        monkeypatch.setattr(functional, "normalize", lambda tensor, *_: noisy(tensor))
    else:
        resize = Image.Image.resize
        monkeypatch.setattr(Image.Image, "resize", lambda image, size, _: resize(image, size, 0))
    assert_same(compose, noise)
    assert not fused.is_off


def test_a_replaced_call_of_compose_stays(fused, monkeypatch):
    monkeypatch.setattr(transforms.Compose, "__call__", lambda self, image: "mine")
    _fuse.activate()
    assert recipe(transforms)(noise()) == "mine"


@both
def test_unusual_calls_are_torchvisions(fused, t):
    compose = recipe(t)
    assert_same(compose, tuple)
    assert_same(compose, lambda: (noise(), noise()))
    assert_same(compose, lambda: "no image")
    if t is transforms:
        assert compose(img=noise()).shape == (3, 40, 40)


@both
def test_an_image_that_is_not_loaded_fails_or_turns_where_it_would(fused, t):
    turned = Image.Exif()
    turned[274] = 6
    noise().save(tiff := io.BytesIO(), "TIFF", exif=turned, compression="tiff_lzw")
    noise().save(jpeg := io.BytesIO(), "JPEG")
    for data in (tiff.getvalue(), jpeg.getvalue(), jpeg.getvalue()[:-500]):
        for steps in (recipe(t).transforms, recipe(t).transforms[2:]):
            assert_same(t.Compose(steps), lambda data=data: Image.open(io.BytesIO(data)))
    assert not fused.is_off


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*torch.jit.trace", "ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize("fused", ["kernel"], indirect=True)
def test_a_compose_can_be_compiled_traced_and_mapped(fused):
    compose = v2.Compose([v2.ToDtype(torch.float32, scale=True), v2.Normalize(MEAN, STD)])
    images = torch.randint(256, (2, 3, 9, 9), dtype=torch.uint8)
    assert_same(compose, lambda: images[0])
    expected = ordinary(compose)(images)
    assert torch.equal(torch.vmap(compose)(images), expected)
    traced = torch.jit.trace(lambda image: compose(image), images[0])
    compiled = torch.compile(compose, backend="eager", fullgraph=True)
    assert torch.equal(traced(images[1]), expected[1])
    assert torch.equal(compiled(images[1]), expected[1])


def test_a_crop_beyond_pillows_limit_warns(fused, monkeypatch):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 2000)
    for crop in (transforms.CenterCrop(48), transforms.RandomCrop(48, padding=2)):
        with pytest.warns(Image.DecompressionBombWarning):
            transforms.Compose([crop])(noise())


@pytest.mark.parametrize("fused", ["kernel"], indirect=True)
@pytest.mark.parametrize("broken", ["resize", "table"])
def test_a_sample_that_differs_ends_the_fused_route(fused, broken, monkeypatch):
    run = fused.kernel.run
    if broken == "resize":
        monkeypatch.setattr(fused, "kernel", fused.kernel._replace(run=lambda *a: a[0] and run(*a)))
    else:
        monkeypatch.setattr(Kernel, "look_up", lambda *arguments: arguments[-1].zero_())
    monkeypatch.setattr("robustload._faults.trace._warned", set())
    compose = recipe(transforms)
    with pytest.warns(UserWarning, match="differed"):
        for _ in range(2):
            compose(noise())
    assert "a fused sample differed" in _fuse.status()
    assert_same(compose, noise)
