"""Name what lies in the scanned folders and belongs to no sample."""

import os
from collections import Counter, defaultdict

from robustload._platform import quote
from robustload._scan.causes import UNCHECKED_MASKS
from robustload._scan.findings import Finding, count_of, finding
from robustload._scan.layouts import evidence, names
from robustload._scan.layouts.model import ImageList, Part
from robustload._scan.paths import USE_FACTORY, common_folder, foreign_kind, is_within, suffix
from robustload._scan.project import Project


def report_unused(project: Project) -> list[str]:
    """Add a note for each file or folder that is left out. Returns the images among them."""
    tree, findings, catalog = project.tree, project.findings, project.catalog
    parts = [opened.part for opened in catalog.parts]
    _report_lists(project, parts)
    partners = {sample.partner for sample in catalog.samples()}
    places = {p for part in parts for p in part.places if isinstance(p, str)}
    with_images = {part.source for part in parts if isinstance(part.source, str)}
    with_images |= {part.partner for part in parts if part.kind == "masks"}
    named = partners.union(item.path or "" for item in findings.items)
    unused: list[str] = []
    for root in filter(os.path.isdir, project.given):
        images = [i for i in tree.images(root) if i not in catalog.first_with and i not in partners]
        unused += images
        # Each source names what it leaves out of its own folders.
        strays = (image for image in images if not any(is_within(image, p) for p in with_images))
        for home, count in Counter(_home(image, root, places) for image in strays).items():
            findings.items.append(_left_out(project, parts, home, count))
        _report_others(project, root, [other for other in tree.others(root) if other not in named])
    return [image for image in unused if image not in findings.masks]


def _report_lists(project: Project, parts: list[Part]) -> None:
    """Compare the lists of images, where they give the splits, with their folders."""
    lists_of = defaultdict[str, list[ImageList]](list)
    for part in parts:
        if part.listed is not None:
            lists_of[part.source].append(part.listed)
    for folder, lists in lists_of.items():
        images = project.tree.images(folder) if os.path.isdir(folder) else []
        for listed in lists:
            present = set(map(listed.key_of, images))
            for number, key in (line for line in listed.lines.items() if line[1] not in present):
                name = os.path.basename(key)
                message = f"{listed.file}, line {number}: it lists {name}, which is absent"
                project.findings.add("missing", key if listed.folder else listed.file, message)
        if count := sum(all(image not in listed for listed in lists) for image in images):
            files = " or ".join(os.path.basename(listed.file) for listed in lists)
            message = f"it has {count_of(count, 'image')} not in {files}"
            project.findings.add("left-out", folder, message)


def _home(image: str, root: str, places: set[str]) -> str:
    """The outermost folder around an image that holds nothing of the dataset, or the image."""
    home = image
    while (parent := os.path.dirname(home)) != root:
        if any(is_within(place, parent) for place in places):
            break
        home = parent
    return home


def _left_out(project: Project, parts: list[Part], home: str, count: int) -> Finding:
    """The finding for a stray image or folder. Masks beside boxes get the command for them."""
    if not os.path.isdir(home):
        return finding("left-out", home, "the layout has no place for it")
    why = f"the layout has no place for its {count_of(count, 'image')}"
    sources = [part.source for part in parts if isinstance(part.source, str)]
    if sources and names.holds_labels(home) and evidence.labels_in(project.tree, home) == "masks":
        around = max((common_folder([home, source]) for source in sources), key=len)
        beside = [source for source in sources if is_within(source, around)]
        # `masks/train` and `masks/val` go with `images`, and `val_masks` with `val`.
        role = names.role_of(home)
        images = [folder for folder in beside if role and names.role_of(folder) == role] or beside
        if (folder := common_folder(images)) and folder != around:
            command = f"robustload scan {quote(folder)} --masks {quote(home)}"
            return Finding(UNCHECKED_MASKS, home, f"{why}. To check them as masks: {command}")
    return finding("left-out", home, why)


def _report_others(project: Project, root: str, others: list[str]) -> None:
    """A project is full of settings and notes, so only a plain folder's files are each named."""
    findings, catalog = project.findings, project.catalog
    kinds = Counter(filter(None, map(foreign_kind, others)))
    mostly_foreign = kinds.total() >= len(catalog.first_with)
    for kind, count in kinds.items() if mostly_foreign else ():
        findings.add("unchecked", root, f"it holds {count_of(count, f'{kind} file')}")
    plain = all(opened.part.kind in ("classes", "images") for opened in catalog.parts)
    for path in others:
        if foreign := foreign_kind(path):
            if not mostly_foreign:
                findings.add("left-out", path, f"a scan cannot read {foreign} files. {USE_FACTORY}")
        elif plain and suffix(path) in (".csv", ".tsv"):
            hint = f"If it has the labels: robustload scan {quote(path)}"
            findings.add("left-out", path, f"it has no image's extension. {hint}")
        elif plain:
            findings.add("left-out", path, "it has no image's extension")
