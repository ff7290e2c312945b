"""Name the part of a sample's loading that a call stack belongs to. Nothing here runs a dataset."""

import functools
import re
from pathlib import Path, PurePath
from typing import Literal, NamedTuple

from pyinstrument.frame import Frame

Kind = Literal["reading", "decoding", "transform", "dataset", "collation"]


class Part(NamedTuple):
    kind: Kind
    name: str = ""
    """A transform's, or that of a function that the dataset calls."""


READING, DECODING, COLLATION = Part("reading"), Part("decoding"), Part("collation")
READING_AND_DECODING = Part("decoding", "in one call")
"""Of a reader such as `cv2.imread`, which a profiler cannot see into."""

_HOME = PurePath(Path(__file__).parents[1]).as_posix() + "/"
_BUILT_IN = "<built-in>"
_MACHINERY = re.compile(r"robustload/(?!_datasets/|_images/)|.*/contextlib\.py|<frozen ")
_PLUMBING = re.compile(
    r"robustload/|.*/(contextlib|torch/nn/modules/module|monai/transforms/(transform|compose)"
    r"|datasets/formatting/formatting)\.py"
)
_GIVES_SAMPLES = ("__getitem__", "__getitems__", "__iter__", "__next__")
_TRANSFORMS = ("__call__", "forward")
_CONTAINER = re.compile(
    r"\w*Compose\w*|\w*Sequential|StandardTransform|Random(Apply|Choice|Order)|(One|Some)Of|OneOrOther"
)
_READS = re.compile(
    r"open|l?stat|fstat|read(into|all|lines?|_bytes|_text|_file|_content|_direct)?|_?safe_read"
    r"|pread|fromfile|recv(_into)?|urlopen|listdir|scandir"
)
_DECODER_FILES = re.compile(
    r"robustload/_images/|.*/(PIL/(ImageFile|\w+ImagePlugin)\.py|torchvision/io/|imageio/|tifffile/"
    r"|imagecodecs/|pillow_heif/|torchcodec/|pydicom/|nibabel/|soundfile|json/|gzip\.py)"
)
_DECODES = re.compile(r"imdecode|decompress|decode_(image|jpeg|png|webp|gif|avif|heic)")


class _Call(NamedTuple):
    function: str
    owner: str
    """The class of the call's `self`, or `""`."""
    file: str
    """With forward slashes. Our own files start with `robustload/`."""


@functools.cache
def part_of(stack: tuple[str, ...], transforms: frozenset[str]) -> Part | None:
    """`stack` is pyinstrument's, outermost call first, and `transforms` names the plain functions
    that are known to be transforms. `None` is the loader's own work, or its waiting."""
    calls = _inside_the_dataset([_call(text) for text in stack])
    if not calls:
        return None
    owner = _owner(calls, transforms)
    # The innermost call decides, since Pillow decodes only when a transform asks for the pixels.
    for call in reversed(calls):
        if (found := _input_part(call, owner)) is not None:
            return found
    return owner


def _inside_the_dataset(calls: list[_Call]) -> list[_Call]:
    for depth in range(1, len(calls)):
        file = calls[depth].file
        is_foreign = file != _BUILT_IN and not _MACHINERY.match(file)
        if is_foreign and calls[depth - 1].file.startswith("robustload/_fetch/"):
            return calls[depth:]
    return []


def _owner(calls: list[_Call], transforms: frozenset[str]) -> Part:
    """The outermost call that is neither a dataset's own nor one that passes the sample on."""
    giving = [depth for depth, call in enumerate(calls) if call.function in _GIVES_SAMPLES]
    datasets = {calls[depth].owner for depth in giving} - {""}
    # Inside a transform, `__getitem__` is an array's or a dict's, and no dataset's.
    end = next((n for n, call in enumerate(calls) if call.function in _TRANSFORMS), len(calls))
    container, first = "", max((depth for depth in giving if depth < end), default=0)
    for call in calls[first + 1 :]:
        is_comprehension = call.function.endswith(("comp>", "<genexpr>"))
        if _CONTAINER.fullmatch(call.owner):
            container = call.owner
        elif call.owner in datasets or is_comprehension or _PLUMBING.match(call.file):
            continue
        elif call.file == _BUILT_IN and (container or "pybind11" in call.function):
            break
        elif call.owner and (container or call.function in _TRANSFORMS):
            return Part("transform", call.owner)
        elif container or call.function in transforms:
            return Part("transform", call.function)
        else:
            function = call.function.replace("_VariableFunctionsClass", "torch")
            return Part("dataset", f"{call.owner}.{function}".lstrip("."))
    return Part("transform", container) if container else Part("dataset")


def _input_part(call: _Call, owner: Part) -> Part | None:
    function = call.function.rpartition(".")[2]
    if "/PIL/Image.py" in call.file:
        is_loading = function == "open" or (function == "convert" and owner.kind != "transform")
        return DECODING if is_loading else None
    if function == "_call_imread" or (call.file, function) == (_BUILT_IN, "imread"):
        return READING_AND_DECODING
    is_decoder = bool(_DECODER_FILES.match(call.file))
    if _READS.fullmatch(function) and (not is_decoder or function == "read_file"):
        return READING
    return DECODING if is_decoder or _DECODES.fullmatch(function) else None


@functools.cache
def _call(text: str) -> _Call:
    frame = Frame(text, time=1)
    file = (frame.file_path or "").replace("\\", "/").replace(_HOME, "robustload/")
    return _Call(frame.function, frame.class_name or "", file)
