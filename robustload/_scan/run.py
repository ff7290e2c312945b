"""One scan from start to end: choose the kind of source, scan it, and sum up."""

import os
import re
from dataclasses import replace
from importlib import import_module

from robustload._faults.types import LoadError
from robustload._scan.engine import Scanner
from robustload._scan.findings import Findings
from robustload._scan.options import ScanOptions, UsageError

_FACTORY = re.compile(r"(.+\.py|\w+(\.\w+)*):\w+(\.\w+)*")
_TABLES = (".csv", ".tsv", ".txt")
_BELONGS_TO = {
    "masks": "a folder",
    "annotations": "a folder",
    "root": "a table",
    "image_column": "a table",
    "label_column": "a table",
}


def run_scan(source: str, options: ScanOptions) -> Findings:
    module, paths = _choose(source, options)
    if options.quarantine_dir is not None:
        options = replace(options, quarantine_dir=_absolute(options.quarantine_dir))
    findings = Findings("scan", paths[0])
    scanner = Scanner(findings, options)
    try:
        import_module(f"robustload._scan.sources.{module}").scan(scanner, *paths)
    except KeyboardInterrupt:
        findings.complete = False
    except LoadError as error:
        findings.complete = False
        findings.add("stopped", None, str(error))
    scanner.conclude()
    return findings


def _choose(source: str, options: ScanOptions) -> tuple[str, list[str]]:
    """The module that scans this kind of source, and its paths."""
    path = _absolute(source)
    if os.path.isdir(path):
        kind, module = (
            "a folder",
            "masks" if options.masks else "boxes" if options.annotations else "folder",
        )
    elif os.path.isfile(path):
        kind, module = ("a table", "table") if path.lower().endswith(_TABLES) else ("", "folder")
    elif _FACTORY.fullmatch(source):
        kind, module, path = "", "dataset", source
    else:
        raise UsageError(f"there is no folder or file {source}, and it is no module:factory.")
    for name, owner in _BELONGS_TO.items():
        if getattr(options, name) is not None and kind != owner:
            raise UsageError(f"--{name.replace('_', '-')} goes with {owner} as PATH.")
    if options.format and not options.annotations:
        raise UsageError("--format goes with --annotations.")
    if (partner := options.masks or options.annotations) is None:
        return module, [path]
    if not (os.path.isdir if options.masks else os.path.exists)(_absolute(partner)):
        raise UsageError(
            f"there is no {'folder' if options.masks else 'folder or file'} {partner}."
        )
    return module, [path, _absolute(partner)]


def _absolute(path: str) -> str:
    return os.path.abspath(os.path.expanduser(path))
