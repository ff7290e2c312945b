"""The layout of a folder: a project of a known convention, splits, or one plain set of images."""

import os
from collections import defaultdict
from dataclasses import replace

from robustload._scan.findings import finding
from robustload._scan.layouts import evidence, lists, names, ultralytics
from robustload._scan.layouts.model import ImageList, Kind, Layout, Part
from robustload._scan.layouts.tree import Tree
from robustload._scan.options import UsageError
from robustload._scan.paths import is_within, stem, suffix

_OTHER_TASKS = ("captions", "person_keypoints", "panoptic", "stuff", "image_info")
"""COCO ships these files beside `instances`."""


def layout_of(tree: Tree, root: str) -> Layout:
    recognisers = _ultralytics, _voc, _documents, _split_folders, _beside_labels, _wrapped
    found = next(filter(None, (recognise(tree, root) for recognise in recognisers)), None)
    layout = found or Layout([_plain(tree, root)])
    if not any(part.split for part in layout.parts):
        layout = _with_lists(tree, root, layout)
    if any(os.path.basename(file) == "README.roboflow.txt" for file in tree[root].others):
        layout.project = "a Roboflow project"
    return layout


def from_yaml(tree: Tree, file: str) -> Layout:
    """The layout that an Ultralytics YAML file states. Raises `UsageError` for any other file."""
    stated = ultralytics.read(file)
    layout, owners = Layout([], stated.project), dict[str, str]()

    def parts_at(place: str) -> list[Part]:
        if not os.path.isfile(place):
            return _named_folder(tree, place)
        return _listed(tree, lists.of_paths(place, [os.path.dirname(place), *stated.roots]))

    for split, entry, place in stated.entries:
        if place is None:
            # Roboflow writes a test split into the file whether or not there is one.
            cause = "left-out" if split == "test" else "no-split"
            why = f"it gives {entry!r} for {split}, and there is no such folder or list"
            layout.findings.append(finding(cause, file, why))
        elif (owner := owners.setdefault(place, split)) != split:
            why = f"{os.path.basename(file)} gives these images for both {owner} and {split}"
            layout.findings.append(finding("leak", place, why)._replace(twin=place))
        elif parts := parts_at(place):
            layout.parts += [replace(part, split=split, classes=stated.classes) for part in parts]
        else:
            layout.findings.append(finding("no-split", place, f"no image of {split} is there"))
    return layout


def from_list(tree: Tree, file: str, root: str | None = None) -> Layout | None:
    """The images of a plain list of paths, which start from `root` if that is known."""
    home = os.path.dirname(file)
    roots = [root] if root else [home, os.getcwd(), os.path.dirname(home)]
    if not lists.has_paths(file, roots):
        return None
    pieces = lists.of_paths(file, roots)
    if not (parts := _listed(tree, pieces)):
        raise UsageError(
            f"{file} lists images, but none is there: not {next(iter(pieces[0].lines.values()))}, "
            "for one. Give the folder that its paths start from as --root."
        )
    return Layout(parts, "a list of images")


def from_document(tree: Tree, file: str) -> Layout | None:
    """The one COCO or CVAT file, with the images that lie beside it or beside its folder."""
    folder = os.path.dirname(file)
    root = os.path.dirname(folder) if names.holds_labels(folder) else folder
    images = _images_for(tree, root, names.split_in(file))
    return Layout([Part("boxes", images, file)]) if images else None


def with_partner(tree: Tree, kind: Kind, images: str, partner: str) -> list[Part]:
    """A folder of images and its labels: one part, or one for each split that both have."""
    splits = _splits(tree, images) if os.path.isdir(partner) and partner != images else []
    partners = [_same_split(tree[partner].folders, split) for split in splits]
    if not any(partners):
        return [Part(kind, images, partner)]
    return [
        Part(kind, folder, own, os.path.basename(folder))
        if own and (tree.others(own) or tree.has_images(own))
        else Part("images", folder, split=os.path.basename(folder))
        for folder, own in zip(splits, partners, strict=True)
    ]


def _listed(tree: Tree, pieces: list[ImageList]) -> list[Part]:
    """The parts for a list of paths, if any image is there. An absent folder gives an empty one."""
    if not any(map(lists.is_found, pieces)):
        return []
    return [
        replace(part, listed=listed)
        for listed in pieces
        for part in _named_folder(tree, listed.folder) or [Part("images", listed.folder)]
    ]


def _named_folder(tree: Tree, folder: str) -> list[Part]:
    """The parts of a folder that a YAML file or a list names. YOLO's labels are tried first."""
    if not (os.path.isdir(folder) and tree.has_images(folder)):
        return []
    for name in lists.IMAGE_FOLDERS:
        before, found, after = os.path.join(folder, "").rpartition(f"{os.sep}{name}{os.sep}")
        labels = os.path.abspath(os.path.join(before, "labels", after))
        if found and os.path.isdir(labels) and ".txt" in map(suffix, tree.others(labels)):
            return [Part("boxes", folder, labels, format="yolo")]
    return _unsplit(tree, folder)


def _ultralytics(tree: Tree, root: str) -> Layout | None:
    file = ultralytics.find_yaml(tree[root].others)
    layout = from_yaml(tree, file) if file else None
    return layout if layout and layout.parts else None


def _with_lists(tree: Tree, root: str, unsplit: Layout) -> Layout:
    """Darknet's way: `train.txt` and the like list the images of each split."""
    layout = Layout([], "lists of images")
    files = [file for file in tree[root].others if suffix(file) == ".txt" and names.role_of(file)]
    for file in names.without_union([file for file in files if not names.other_words(stem(file))]):
        try:
            parts = (from_list(tree, file) or Layout([])).parts
            layout.parts += [replace(part, split=stem(file)) for part in parts]
        except UsageError as error:
            layout.findings.append(finding("no-split", file, str(error)))
    inside = all(is_within(part.source, root) for part in layout.parts)
    if inside and "train" in (names.role_of(part.split) for part in layout.parts):
        return layout
    return replace(unsplit, findings=unsplit.findings + layout.findings)


def _voc(tree: Tree, root: str) -> Layout | None:
    """Images beside labels, with the splits listed in `ImageSets`."""
    sets = _child(tree, root, "imagesets")
    layout = _beside_labels(tree, root) if sets else None
    if sets is None or layout is None or len(layout.parts) > 1:
        return layout
    (whole,) = layout.parts
    folder = _child(tree, sets, "main" if whole.kind == "boxes" else "segmentation") or sets
    # `Main` also has lists for each class, such as `cat_train.txt`.
    files = [f for f in tree[folder].others if names.role_of(f) and not names.other_words(stem(f))]
    found = map(lists.of_stems, names.without_union(files))
    parts = [replace(whole, split=stem(one.file), listed=one) for one in found if one.lines]
    return Layout(parts or [whole], "a Pascal VOC project")


def _documents(tree: Tree, root: str) -> Layout | None:
    """COCO or CVAT files, each for one split, in the root or in its folder of annotations."""
    homes = [root, *filter(names.holds_labels, tree[root].folders)]
    files = [f for home in homes for f in tree[home].others if suffix(f) in (".json", ".xml")]
    if len(files) > 64:  # these are for one image each
        return None
    by_split: dict[str, str] = {}
    for file in sorted(files, key=lambda file: stem(file).startswith(_OTHER_TASKS)):
        if names.split_in(file) not in by_split and evidence.is_document(file):
            by_split[names.split_in(file)] = file
    layout = Layout([])
    for split in names.without_union([split for split in by_split if split] or list(by_split)):
        if images := _images_for(tree, root, split):
            layout.parts.append(Part("boxes", images, by_split[split], split))
        else:
            why = "there is no folder of its images"
            layout.findings.append(finding("left-out", by_split[split], why))
    taken = {part.source for part in layout.parts}
    layout.parts += [
        Part("images", folder, split=os.path.basename(folder))
        for home in sorted({os.path.dirname(folder) for folder in taken if folder != root})
        for folder in _splits(tree, home)
        if folder not in taken
    ]
    return layout if layout.parts else None


def _images_for(tree: Tree, root: str, split: str) -> str | None:
    """The folder that the file names of one split's COCO or CVAT file start from."""
    folders = [f for f in tree.filled(root) if not names.holds_labels(f)]
    named = [f for f in folders if names.holds_images(f) and not names.role_of(f)]
    splits = [folder for home in (root, *named) for folder in _splits(tree, home)]
    if split and splits:
        return _same_split(splits, split)
    if named or (len(folders) == 1 and not tree[root].images):
        home = (named or folders)[0]
        only_default = not tree[home].images and len(tree[home].folders) == 1
        return (only_default and _child(tree, home, "default")) or home  # CVAT's unnamed subset
    return root if folders or tree[root].images else None


def _split_folders(tree: Tree, root: str) -> Layout | None:
    """A folder for each split, with its labels in it or in a folder that is named after it."""
    layout, label_folders = Layout([]), list(filter(names.holds_labels, tree[root].folders))
    splits = _splits(tree, root)
    homes = [folder for folder in label_folders if folder not in splits]
    partners = [folder for home in homes for folder in (home, *tree[home].folders)]
    for folder in splits:
        partner = _same_split(partners, folder)
        if partner and (kind := evidence.labels_in(tree, partner)):
            parts = [Part(kind, folder, partner)]
        else:
            parts = _unsplit(tree, folder)
        layout.parts += [replace(part, split=os.path.basename(folder)) for part in parts]
    return layout if layout.parts else None


def _unsplit(tree: Tree, folder: str) -> list[Part]:
    """The parts of a folder that is known to hold one split."""
    found = _documents(tree, folder) or _beside_labels(tree, folder) or _wrapped(tree, folder)
    return found.parts if found else [_plain(tree, folder)]


def _beside_labels(tree: Tree, root: str) -> Layout | None:
    """A folder of images beside a folder of labels. Boxes come before masks."""
    images = list(filter(names.holds_images, tree.filled(root)))
    for wanted in ("boxes", "masks") if images else ():
        for partner in filter(names.holds_labels, tree[root].folders):
            if (kind := evidence.labels_in(tree, partner)) == wanted and kind:
                return Layout(with_partner(tree, kind, images[0], partner))
    return None


def _wrapped(tree: Tree, root: str) -> Layout | None:
    """The layout of the only folder with images, where that folder cannot be one class."""
    filled = tree.filled(root)
    if len(filled) != 1 or tree[root].images or tree.is_closed(root):
        return None
    layout = layout_of(tree, filled[0])
    flat = layout.parts == [Part("images", filled[0])]
    return None if flat and not names.holds_images(filled[0]) else layout


def _plain(tree: Tree, root: str) -> Part:
    if kind := evidence.labels_among_images(tree, root):
        return Part(kind, root, root)
    in_folders = 2 * len(tree[root].images) < len(tree.images(root))
    return Part(evidence.folders_hold(tree, root) if in_folders else "images", root)


def _splits(tree: Tree, root: str) -> list[str]:
    """The folders in `root` that are splits. A class called `train`, or `test tube`, is none."""
    filled = tree.filled(root)
    named = list(filter(names.role_of, filled))
    plain_roles = {names.role_of(folder) for folder in named if not names.holds_labels(folder)}
    splits = [f for f in named if not (names.holds_labels(f) and names.role_of(f) in plain_roles)]
    unnamed = [f for f in filled if f not in named and not names.holds_labels(f)]
    roles = defaultdict[tuple[str, ...], set[object]](set)
    for folder in splits:
        roles[names.other_words(folder)].add(names.role_of(folder))
    several = any(len(found) > 1 for found in roles.values()) and len(splits) >= len(unnamed)
    alone = list(roles) == [()] and not unnamed
    return names.without_union(splits) if several or alone else []


def _same_split(folders: list[str], split: str) -> str | None:
    """The folder that has a split's name or, failing that, is for the same split."""
    name, role = os.path.basename(split).lower(), names.role_of(split)
    same = [folder for folder in folders if names.role_of(folder) == role]
    exact = [folder for folder in same if os.path.basename(folder).lower() == name]
    return next(iter(exact or same), None)


def _child(tree: Tree, root: str, name: str) -> str | None:
    return next((f for f in tree[root].folders if os.path.basename(f).lower() == name), None)
