"""One scan from start to end: recognise the layout, open it, read its files, and sum up."""

import os
from collections import Counter, defaultdict
from importlib import import_module
from typing import Any

from robustload._faults.types import LoadError
from robustload._scan.catalog import Catalog
from robustload._scan.causes import BROKEN_LINK, SEVERITIES, without_loss
from robustload._scan.export.writing import check_empty
from robustload._scan.files.check import check_files
from robustload._scan.findings import Finding, Findings, Loss, count_of
from robustload._scan.layouts.choose import choose_layout, is_path, named_sources
from robustload._scan.layouts.model import Layout, Part
from robustload._scan.options import ScanOptions, check_page_file
from robustload._scan.paths import absolute, common_folder
from robustload._scan.project import Project
from robustload._scan.sources import program
from robustload._scan.sources.base import Source
from robustload._scan.unused import report_unused

_SOURCES = {
    "classes": "folders.ClassFolders",
    "images": "folders.PlainImages",
    "cases": "folders.SampleFolders",
    "table": "table.Tables",
    "masks": "masks.MaskPairs",
    "boxes": "boxes.BoxAnnotations",
    "dataset": "dataset.UserDatasets",
}
"""Imported on use: a rescan of a folder must not wait for torch."""


def run_scan(source: Any, options: ScanOptions) -> Project:
    """Scan a path, a DataFrame, a dataset or several of those.

    After Ctrl-C, the findings so far are returned as incomplete.
    """
    check_page_file(options.html)
    if options.export is not None:
        check_empty(absolute(options.export))
    named = named_sources(source)
    findings = Findings("scan", ", ".join(_title(one) for _, one in named))
    findings.counts = dict.fromkeys(("files", "read", "unchanged"), 0)
    project = Project(findings, options)
    try:
        _scan(project, named)
    except KeyboardInterrupt:
        findings.complete, findings.interrupted = False, True
    except LoadError as error:
        findings.complete = False
        findings.add("stopped", None, str(error))
    if not findings.complete:
        findings.items = project.catalog.placed(findings.items)
    findings.items = list(map(_with_link, findings.items))
    _sum_up(findings, project.catalog)
    return project


def _scan(project: Project, named: list[tuple[str, Any]]) -> None:
    findings = project.findings
    layout = choose_layout(named, project.options, project.tree)
    findings.items += layout.findings
    _fence_off(project, [absolute(one) for _, one in named if is_path(one)], layout.parts)

    kinds = dict.fromkeys(part.kind for part in layout.parts)
    sources = [_source(kind, project, layout) for kind in kinds]
    opened = {id(one.part): one for source in sources for one in source.opened}
    catalog = project.catalog = Catalog([opened[id(part)] for part in layout.parts])
    findings.layout = ": ".join(filter(None, [layout.project, "; ".join(map(str, sources))]))
    image_folders = set(map(os.path.dirname, catalog.first_with))
    project.protect(image_folders)
    findings.root = findings.root or common_folder(image_folders)

    check_files(project, report_unused(project), [source.see for source in sources])
    findings.items = catalog.placed(findings.items)
    for source in sources:
        source.check()
    project.watch(box.sample.partner for one in catalog.parts for box in one.dropped_boxes)
    _compare_classes(findings, catalog)
    findings.code = program.write(project, sources)


def _fence_off(project: Project, paths: list[str], parts: list[Part]) -> None:
    """Note where the data lies, before anything is written."""
    project.given = list(filter(os.path.exists, paths))
    places = [place for part in parts for place in part.places if _is_place(place)]
    project.watch(filter(os.path.isfile, places))
    places = project.given + places
    project.folders = list(dict.fromkeys(filter(os.path.isdir, places)))
    inner = (path for root in project.folders for path, _ in project.tree.below(root))
    project.protect([*places, *filter(os.path.islink, inner)])
    folders = (path if os.path.isdir(path) else os.path.dirname(path) for path in places)
    project.findings.root = common_folder(folders)


def _title(source: Any) -> str:
    if not is_path(source):
        return type(source).__name__
    return absolute(source) if os.path.exists(absolute(source)) else os.fspath(source)


def _is_place(thing: object) -> bool:
    return isinstance(thing, str) and os.path.isabs(thing) and os.path.exists(thing)


def _source(kind: str, project: Project, layout: Layout) -> Source:
    module, _, name = _SOURCES[kind].partition(".")
    source: type[Source] = getattr(import_module(f"robustload._scan.sources.{module}"), name)
    return source(project, [part for part in layout.parts if part.kind == kind])


def _compare_classes(findings: Findings, catalog: Catalog) -> None:
    """Name each class that one labelled split has and another lacks."""
    counts, parts = defaultdict[str, Counter[str]](Counter), {}
    for opened in (opened for opened in catalog.parts if opened.classes):
        counts[opened.part.split].update(opened.classes)
        parts[opened.part.split] = opened.part
    empty = {(f.split, f.label) for f in findings.items if f.cause.name == "empty-class"}
    for name in dict.fromkeys(name for found in counts.values() for name in found):
        having = [f"{split} has {found[name]:,}" for split, found in counts.items() if found[name]]
        for split, part in parts.items():
            if not counts[split][name] and (split, name) not in empty:
                place = part.listed.file if part.listed else part.partner or part.source
                message = f"{split} has nothing of the class {name}; {', '.join(having)}"
                path = place if _is_place(place) else None
                findings.add("missing-class", path, message, label=name, split=split)


def _with_link(finding: Finding) -> Finding:
    """A file that is called missing may be in plain sight, as a link that leads nowhere."""
    cause, path = finding.cause, finding.path or ""
    if cause.name != "missing" or not os.path.islink(path) or os.path.exists(path):
        return finding
    cause = BROKEN_LINK if finding.is_error else without_loss(BROKEN_LINK, "no sample is lost")
    message = f"it links to {os.readlink(path)}, which does not exist"
    return finding._replace(cause=cause, message=message)


def _sum_up(findings: Findings, catalog: Catalog) -> None:
    counts, rows = findings.counts, findings.lost_rows()
    findings.splits = [Loss(name, len(rows[name]), size) for name, size in catalog.sizes.items()]
    lost = {(f.split, f.row): f.label for f in findings.items if f.is_error and f.row is not None}
    findings.count_losses(Counter(filter(None, lost.values())), findings.tallies.get("classes", {}))
    if any(opened.part.kind not in ("classes", "images", "cases") for opened in catalog.parts):
        counts["samples"] = catalog.sizes.total()
    found = Counter(finding.cause.severity for finding in findings.items)
    counts.update({f"{name}s": found[name] for name in SEVERITIES})
    files, done = count_of(counts["files"], "file"), counts["read"] + counts["unchanged"]
    if done < counts["files"]:
        files = f"{done:,} of {files}"
    if counts["unchanged"]:
        files += f" ({counts['unchanged']:,} unchanged since the last scan)"
    phrases = [files] if counts["files"] else []
    if "samples" in counts:
        phrases.append(count_of(counts["samples"], "sample"))
    findings.summary = ", ".join([*phrases, *(count_of(found[name], name) for name in SEVERITIES)])
