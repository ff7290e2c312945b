"""The pieces of the code that a scan suggests: calls, readers and helpers, with their imports."""

import textwrap

from robustload._scan.findings import Reading
from robustload._scan.layouts.lists import ENCODING
from robustload._scan.layouts.model import Part

_WIDTH = 76
"""Of a call that stays on one line, with room for the name that it is assigned to."""

_LISTED = '''\
def listed(dataset, file, folder=None, written=None):
    """The samples whose images `file` lists: by stem, or by a path with `written` for `folder`."""
    lines = Path(file).read_text({encoding!r}).replace("\\\\", "/").splitlines()
    wanted = {{line.strip().strip('"') for line in lines}}
    if folder:
        paths = [path for path in map(Path, wanted) if path.is_relative_to(written)]
        wanted = {{os.path.abspath(Path(folder, path.relative_to(written))) for path in paths}}
    files = map(dataset.sample_path, range(len(dataset)))
    images = (Path(own if isinstance(own, str) else own[0]) for own in files)
    keys = (os.path.abspath(image) if folder else image.stem for image in images)
    return torch.utils.data.Subset(dataset, [i for i, key in enumerate(keys) if key in wanted])'''


def call(function: str, /, *values: str, **options: str | None) -> str:
    """A call whose arguments are code already. Options that are `None` are left out."""
    named = [f"{name}={code}" for name, code in options.items() if code]
    return enclosed(f"{function}(", [*values, *named], ")")


def enclosed(opening: str, parts: list[str], closing: str) -> str:
    """The parts between two brackets: on the same line, on one of their own, or on one each."""
    inside = ", ".join(parts)
    if len(inside) > _WIDTH + 16 or "\n" in inside:
        inside = ",\n".join(parts)
    if len(opening + inside) > _WIDTH or "\n" in inside:
        inside = "\n" + textwrap.indent(inside + "," * ("\n" in inside), "    ") + "\n"
    return opening + inside + closing


class Code:
    """Collects what the suggested code needs above its datasets."""

    def __init__(self, reading: Reading) -> None:
        self.reading = reading
        self.size = "(224, 224)" if reading.sizes_differ else None
        """Images of several sizes do not batch as they are."""
        self.imports = {"import robustload"}
        self._definitions: dict[str, None] = {}

    def define(self, definition: str) -> None:
        self._definitions[definition] = None

    def program(self, lines: list[str]) -> str:
        imports = sorted(self.imports, key=lambda line: (line.startswith("from"), line))
        return "\n\n".join(["\n".join(imports), *self._definitions, "\n".join(lines)])

    def arguments(self) -> dict[str, str]:
        """The arguments of `read_image` that the images call for."""
        options = {
            "value_range": self.reading.value_range,
            "apply_exif_orientation": self.reading.rotated,
        }
        return {name: repr(value) for name, value in options.items() if value}

    def reader(self, function: str, **fixed: str) -> str | None:
        """A reader, where the images need more than the default reader does."""
        if self.reading.needs_function:
            self._define_read()
            return "read"
        if not self.reading.rotated:
            return None
        self.imports.add("from functools import partial")
        return call("partial", f"robustload.{function}", **fixed, apply_exif_orientation="True")

    def float_reader(self) -> str | None:
        """A reader for the datasets that read floats, and turn images upright themselves."""
        return self.reader("read_image") if self.reading.needs_function else None

    @property
    def value_range(self) -> str | None:
        """The argument for a dataset, unless its reader has the range."""
        return None if self.reading.needs_function else self.arguments().get("value_range")

    def selected(self, dataset: str, part: Part) -> str:
        """The dataset, or those of its samples that the part's list names."""
        if part.listed is None:
            return dataset
        self.imports |= {"from pathlib import Path", "import os", "import torch"}
        self.define(_LISTED.format(encoding=ENCODING))
        place = [part.listed.folder, part.listed.written] if part.listed.folder else []
        return call("listed", dataset, *map(repr, [part.listed.file, *place]))

    def _define_read(self) -> None:
        reading, lines = self.reading, []
        self.imports.add("import torch")
        options = {"dtype": "torch.float32", "size": "size", **self.arguments()}
        if reading.mixed:
            unsigned = "(torch.uint8, torch.uint16, torch.uint32, torch.uint64)"
            lines += [
                "# The range is that of the float and signed images. The others have their own.",
                f"ranged = path.lower().endswith({reading.suffixes!r})"
                if reading.suffixes
                else f"stored = robustload.read_image(path, dtype=None)\n"
                f"ranged = stored.dtype not in {unsigned}",
            ]
            options["value_range"] += " if ranged else None"
        mode = None if reading.bands else '"RGB"'
        lines.append(f"image = {call('robustload.read_image', 'path', mode=mode, **options)}")
        if reading.bands:
            problem = f"{{path}} has {{len(image)}} channels, not {reading.bands}"
            lines += [f"if len(image) != {reading.bands}:", f'    raise ValueError(f"{problem}")']
        body = textwrap.indent("\n".join([*lines, "return image"]), "    ")
        self.define(f"def read(path, size=None):\n{body}")
