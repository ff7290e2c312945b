"""The code that a scan ends with: a dataset and a loader for each split.

The code runs a whole epoch, and loses the samples that the scan called errors and no others.
Every value in the code is a `repr`, so a file's name stays a string.
"""

import keyword
import re
from itertools import groupby

from robustload._datasets.notices import MAX_BAD
from robustload._faults import outcome
from robustload._scan.layouts import names
from robustload._scan.project import Project
from robustload._scan.sources.base import Source
from robustload._scan.sources.snippets import Code, call, enclosed

_LONGEST_COMMENT = 90
_IN_USE = {"robustload", "torch", "sys", "partial", "read", "listed", "classes", "loader", "v2"}


def write(project: Project, sources: list[Source]) -> str | None:
    """`None` where no split has a sample that loads."""
    code, lost = Code(project.findings.reading), project.findings.lost_rows()
    source_of = {source.parts[0].kind: source for source in sources}
    datasets: list[str] = []
    loaders: list[str] = []
    taken = set(_IN_USE)
    for split, group in groupby(project.catalog.parts, lambda opened: opened.part.split):
        parts, size = [opened for opened in group if opened.usable], project.catalog.sizes[split]
        if not parts or len(lost[split]) >= size:
            datasets.append(f"# {split!r} is left out: the findings say why.")
            continue
        source = source_of[parts[0].part.kind]
        if (single := source.single_image(parts[0], code)) is not None:
            return code.program([single])
        name = _variable(split, taken)
        made = [code.selected(source.dataset(opened, code), opened.part) for opened in parts]
        if len(made) > 1:
            code.imports.add("import torch")
            made = [enclosed("torch.utils.data.ConcatDataset([", made, "])")]
        datasets += [f"{name} = {made[0]}"] * (name != made[0])
        settings = {
            "batch_size": "32",
            "shuffle": None if names.role_of(split) in ("val", "test") else "True",
            "num_workers": "4",
            **source.loader_options(parts[0], code),
            **_limits(project, len(lost[split]), size),
        }
        loader = call("robustload.DataLoader", name, **settings)
        loaders.append(f"{f'{name}_loader' if loaders else 'loader'} = {loader}")
    if not loaders:
        return None
    return code.program([*datasets, *_comments(project, [*datasets, *loaders]), *loaders])


def _variable(split: str, taken: set[str]) -> str:
    word = re.sub(r"\W+", "_", split, flags=re.ASCII).strip("_").lower()
    name = names.role_of(split) or (word if word.isidentifier() else "dataset")
    while name in taken or keyword.iskeyword(name):
        name = word if word.isidentifier() and word not in (*taken, name) else f"{name}_"
    taken.add(name)
    return name


def _limits(project: Project, lost: int, size: int) -> dict[str, str | None]:
    """Room for the known losses, the scan's patience with a hang, and a quarantine."""
    options = project.options
    usual = int(outcome.allowance(MAX_BAD, size))
    directory = "quarantine" if options.quarantine_dir is None else str(options.quarantine_dir)
    if around := project.data_around(directory):
        directory = f"{around}-quarantine"
    return {
        "max_bad": str(min(lost + usual, size - 1)) if lost > usual else None,
        "sample_timeout": repr(options.timeout) if project.findings.has("hang") else None,
        "quarantine_dir": repr(directory),
    }


def _comments(project: Project, lines: list[str]) -> list[str]:
    labels, comments = project.findings.labels, []
    if labels is not None and not any("labels=" in line for line in lines):
        cut = labels if len(labels) <= _LONGEST_COMMENT else f"{labels[:_LONGEST_COMMENT]} ..."
        comments.append(f"# The labels are {cut}")
    if any(sample.stated_split for sample in project.catalog.samples()):
        comments.append("# A dataset here has samples of several splits. Divide it with Subset.")
    if project.findings.has("pages"):
        comments.append('# Only a TIFF\'s first page is read. Give the reader page="all" for all.')
    return comments
