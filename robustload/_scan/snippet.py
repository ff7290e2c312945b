"""The code that a scan ends with. Every value in it is a `repr`, so a name stays a string."""

from robustload._scan.engine import Scanner

_LONGEST_COMMENT = 90


def needs(scanner: Scanner) -> dict[str, str]:
    """The reader's arguments that the data calls for, as code."""
    options = {
        "value_range": scanner.findings.value_range,
        "apply_exif_orientation": scanner.findings.has("rotated"),
    }
    return {name: repr(value) for name, value in options.items() if value}


def reader(scanner: Scanner, function: str, *fixed: str) -> str | None:
    """A call of `partial`, where the data needs more than the default reader does."""
    wanted = [f"{name}={code}" for name, code in needs(scanner).items()]
    return f"partial({', '.join([f'robustload.{function}', *fixed, *wanted])})" if wanted else None


def float_reader(scanner: Scanner) -> str | None:
    """For the datasets that read floats, and turn images upright themselves."""
    if scanner.findings.value_range is None:
        return None
    return reader(scanner, "read_image", 'mode="RGB"', "dtype=torch.float32")


def size(scanner: Scanner) -> str | None:
    """Images of several sizes do not batch as they are."""
    varied = len(scanner.findings.tallies.get("sizes", ())) > 1 or scanner.findings.has("rotated")
    return "(224, 224)" if varied else None


def call(function: str, *values: object, **options: str | None) -> str:
    """The options are code already. Those that are `None` are left out."""
    parts = [*map(repr, values), *(f"{name}={code}" for name, code in options.items() if code)]
    return f"robustload.{function}(\n" + "".join(f"    {part},\n" for part in parts) + ")"


def program(scanner: Scanner, dataset: str, *imports: str, **options: str | None) -> str:
    needed = {
        "from functools import partial": "partial(" in dataset,
        "import robustload": True,
        "import torch": "=torch." in f"{dataset} {options}",
    }
    lines = [*(line for line, wanted in needed.items() if wanted), *imports, ""]
    lines.append(f"dataset = {dataset}")
    labels = scanner.findings.labels
    if labels is not None and labels not in dataset and "labels" not in options:
        cut = labels if len(labels) <= _LONGEST_COMMENT else f"{labels[:_LONGEST_COMMENT]} ..."
        lines.append(f"# dataset.labels is {cut}")
    directory = scanner.options.quarantine_dir or "quarantine"
    settings = {"batch_size": "32", "shuffle": "True", "num_workers": "4", **options}
    loader = call("DataLoader", **settings, quarantine_dir=repr(directory))
    lines.append("loader = " + loader.replace("(\n", "(\n    dataset,\n", 1))
    return "\n".join(lines)
