"""From what the user named (paths, tables or datasets) to one `Layout`."""

import os
import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from itertools import groupby
from typing import Any

from robustload._scan.layouts import evidence, folders, names, ultralytics
from robustload._scan.layouts.model import Layout, Part
from robustload._scan.layouts.tree import Tree
from robustload._scan.options import ScanOptions, UsageError
from robustload._scan.paths import USE_FACTORY, absolute, foreign_kind, shared_parts, stem, suffix

_FACTORY = re.compile(r"(.+\.py|\w+(\.\w+)*):\w+(\.\w+)*")
_TABLES = (".csv", ".tsv", ".txt")
_FOR_TABLES = ("root", "image_column", "label_column", "label_separator")


def is_path(source: object) -> bool:
    return isinstance(source, str | os.PathLike)


def is_frame(source: object) -> bool:
    """A DataFrame of pandas, Polars or the like."""
    return any(kind.__name__ == "DataFrame" for kind in type(source).__mro__)


def named_sources(source: Any) -> list[tuple[str, Any]]:
    """Each source with the split's name that the caller gave it, if any.

    A list or a dict of anything but paths, DataFrames and datasets is itself a dataset.
    """

    def is_source(thing: object) -> bool:
        is_dataset = any(kind.__name__ == "Dataset" for kind in type(thing).__mro__)
        return is_path(thing) or is_frame(thing) or is_dataset

    if isinstance(source, Mapping) and source and all(map(is_source, source.values())):
        return [(str(split), one) for split, one in source.items()]
    if isinstance(source, list | tuple) and source and all(map(is_source, source)):
        return [("", one) for one in source]
    return [("", source)]


def choose_layout(sources: list[tuple[str, Any]], options: ScanOptions, tree: Tree) -> Layout:
    """The parts of all the sources, the training split first. Each source is a split of its own."""
    whole = Layout([])
    for number, (split, source) in enumerate(sources, 1):
        layout = _layout_of(source, options, tree, alone=len(sources) == 1)
        implied = _split_of(source, number, sources) if len(sources) > 1 else ""
        whole.parts += [replace(p, split=split or p.split or implied) for p in layout.parts]
        whole.findings += layout.findings
        whole.project = whole.project or layout.project
    if not any(part.kind == "table" for part in whole.parts):
        unused = _FOR_TABLES[1:] if any(part.listed for part in whole.parts) else _FOR_TABLES
        for name in (name for name in unused if getattr(options, name) is not None):
            raise UsageError(f"--{name.replace('_', '-')} goes with a table as PATH.")
    parts = sorted(_with_small_classes(whole.parts, tree), key=lambda p: names.rank_of(p.split))
    return replace(whole, parts=_with_distinct_splits(parts))


def _with_distinct_splits(parts: list[Part]) -> list[Part]:
    """Parts of one kind under one split's name are one dataset. Any other gets another name."""
    taken, renamed = Counter[str](), []
    for (split, _), group in groupby(parts, lambda part: (part.split, part.kind)):
        taken[split] += 1
        name = split if taken[split] == 1 else f"{split} {taken[split]}"
        renamed += [replace(part, split=name) for part in group]
    return renamed


def _with_small_classes(parts: list[Part], tree: Tree) -> list[Part]:
    """Folders of one image each are classes after all, where another split has those classes."""

    def folders_in(part: Part) -> set[str]:
        return set(map(os.path.basename, tree[part.source].folders))

    classes = {name for part in parts if part.kind == "classes" for name in folders_in(part)}

    def has_classes(part: Part) -> bool:
        unlabelled = part.kind in ("images", "cases") and os.path.isdir(part.source)
        return unlabelled and not tree[part.source].images and bool(folders_in(part) & classes)

    return [replace(part, kind="classes") if has_classes(part) else part for part in parts]


def _split_of(source: Any, number: int, sources: list[tuple[str, Any]]) -> str:
    """A name for one of several sources, from the part of its path that the others do not share."""
    if not is_path(source):
        return f"data{number}"
    split_paths = [absolute(one).split(os.sep) for _, one in sources if is_path(one)]
    path = absolute(source).split(os.sep)
    own = path[shared_parts(split_paths) :] or path[-1:]
    if not os.path.isdir(source):
        own[-1] = names.split_in(name := own[-1].rpartition(":")[2]) or stem(name)
    return next(filter(names.role_of, reversed(own)), "/".join(own))


def _layout_of(source: Any, options: ScanOptions, tree: Tree, alone: bool) -> Layout:
    path = absolute(source) if is_path(source) else ""
    if options.masks is not None or options.annotations is not None:
        if not (alone and os.path.isdir(path)):
            flag = "--annotations" if options.masks is None else "--masks"
            raise UsageError(f"{flag} goes with a folder as PATH, and with one PATH only.")
        return _with_partner(path, options, tree)
    if not path:
        return Layout([Part("table" if is_frame(source) else "dataset", source)])
    if os.path.isdir(path):
        _require_images(path, tree)
        return folders.layout_of(tree, path)
    if os.path.isfile(path):
        return _of_file(path, options, tree)
    if isinstance(source, str) and _FACTORY.fullmatch(source):
        return Layout([Part("dataset", source)])
    raise UsageError(f"there is no folder or file {source}, and it is no module:factory.")


def _with_partner(images: str, options: ScanOptions, tree: Tree) -> Layout:
    if options.masks is not None:
        if not os.path.isdir(masks := absolute(options.masks)):
            raise UsageError(f"there is no folder {options.masks}.")
        _require_images(images, tree)
        return Layout(folders.with_partner(tree, "masks", images, masks))
    if not os.path.exists(annotations := absolute(options.annotations or "")):
        raise UsageError(f"there is no folder or file {options.annotations}.")
    parts = folders.with_partner(tree, "boxes", images, annotations)
    return Layout([replace(part, format=options.format) for part in parts])


def _require_images(root: str, tree: Tree) -> None:
    if tree.has_images(root) or tree.is_closed(root) or ultralytics.find_yaml(tree[root].others):
        return
    kinds = " and ".join(sorted(set(filter(None, map(foreign_kind, tree.others(root))))))
    other = f"It holds {kinds} files, which a scan cannot read itself." if kinds else ""
    words = f"there is no file with an image's extension in {root}.", other, USE_FACTORY
    raise UsageError(" ".join(filter(None, words)))


def _of_file(path: str, options: ScanOptions, tree: Tree) -> Layout:
    root = None if options.root is None else absolute(options.root)
    if suffix(path) == ".txt" and (listed := folders.from_list(tree, path, root)):
        return listed
    if suffix(path) in _TABLES:
        return Layout([Part("table", path)])
    if suffix(path) in ultralytics.SUFFIXES:
        if not (layout := folders.from_yaml(tree, path)).parts:
            problems = "; ".join(finding.message for finding in layout.findings)
            raise UsageError(f"{path} leads to no images: {problems}. Correct its `path`.")
        return layout
    if suffix(path) in (".json", ".xml"):
        if evidence.is_document(path) and (found := folders.from_document(tree, path)):
            return found
        raise UsageError(f"name the images of {path}: robustload scan IMAGES --annotations PATH.")
    if kind := foreign_kind(path):
        raise UsageError(f"a scan cannot read {kind} files such as {path} itself. {USE_FACTORY}")
    return Layout([Part("images", path)])
