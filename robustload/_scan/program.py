"""The code that a scan ends with: a dataset and a loader for each split.

The code runs a whole epoch, and loses the samples that the scan called errors and no others.
Every value in the code is a `repr`, so a file's name stays a string.
"""

import keyword
import re
from itertools import groupby
from typing import TYPE_CHECKING

from robustload._faults import outcome
from robustload._scan.engine import Scanner
from robustload._scan.layouts import names
from robustload._scan.snippets import Code, call, enclosed

if TYPE_CHECKING:
    from robustload._scan.sources.base import Source

_DEFAULT_MAX_BAD = 0.01
_LONGEST_COMMENT = 90
_IN_USE = {"robustload", "torch", "sys", "partial", "read", "listed", "classes", "loader", "v2"}


def write(scanner: Scanner, sources: "list[Source]") -> str | None:
    """`None` where no split has a sample that loads."""
    code, lost = Code(scanner.findings.reading), scanner.findings.lost_rows()
    source_of = {source.parts[0].kind: source for source in sources}
    datasets: list[str] = []
    loaders: list[str] = []
    taken = set(_IN_USE)
    for split, group in groupby(scanner.catalog.parts, lambda samples: samples.part.split):
        parts, size = [samples for samples in group if samples.opened], scanner.catalog.sizes[split]
        if not parts or len(lost[split]) >= size:
            datasets.append(f"# {split!r} is left out: the findings say why.")
            continue
        source = source_of[parts[0].part.kind]
        if (single := source.single_image(parts[0], code)) is not None:
            return code.program([single])
        name = _variable(split, taken)
        made = [code.selected(source.dataset(samples, code), samples.part) for samples in parts]
        if len(made) > 1:
            code.imports.add("import torch")
            made = [enclosed("torch.utils.data.ConcatDataset([", made, "])")]
        datasets += [f"{name} = {made[0]}"] * (name != made[0])
        settings = {
            "batch_size": "32",
            "shuffle": None if names.role_of(split) in ("val", "test") else "True",
            "num_workers": "4",
            **source.loader_options(parts[0], code),
            **_limits(scanner, len(lost[split]), size),
        }
        loader = call("robustload.DataLoader", name, **settings)
        loaders.append(f"{f'{name}_loader' if loaders else 'loader'} = {loader}")
    if not loaders:
        return None
    return code.program([*datasets, *_comments(scanner, [*datasets, *loaders]), *loaders])


def _variable(split: str, taken: set[str]) -> str:
    word = re.sub(r"\W+", "_", split, flags=re.ASCII).strip("_").lower()
    name = names.role_of(split) or (word if word.isidentifier() else "dataset")
    while name in taken or keyword.iskeyword(name):
        name = word if word.isidentifier() and word not in (*taken, name) else f"{name}_"
    taken.add(name)
    return name


def _limits(scanner: Scanner, lost: int, size: int) -> dict[str, str | None]:
    """Room for the known losses, the scan's patience with a hang, and a quarantine."""
    options = scanner.options
    usual = int(outcome.allowance(_DEFAULT_MAX_BAD, size))
    directory = "quarantine" if options.quarantine_dir is None else str(options.quarantine_dir)
    if around := scanner.project.data_around(directory):
        directory = f"{around}-quarantine"
    return {
        "max_bad": str(min(lost + usual, size - 1)) if lost > usual else None,
        "sample_timeout": repr(options.timeout) if scanner.findings.has("hang") else None,
        "quarantine_dir": repr(directory),
    }


def _comments(scanner: Scanner, lines: list[str]) -> list[str]:
    labels, comments = scanner.findings.labels, []
    if labels is not None and not any("labels=" in line for line in lines):
        cut = labels if len(labels) <= _LONGEST_COMMENT else f"{labels[:_LONGEST_COMMENT]} ..."
        comments.append(f"# The labels are {cut}")
    if any(samples.stated_splits for samples in scanner.catalog.parts):
        comments.append("# A dataset here has samples of several splits. Divide it with Subset.")
    if scanner.findings.has("pages"):
        comments.append('# Only a TIFF\'s first page is read. Give the reader page="all" for all.')
    return comments
