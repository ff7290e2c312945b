"""Work out every file of an export. Each has the same place in it as in the scanned project."""

import os
import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from robustload._datasets.annotations.yolo_settings import NAME_LISTS
from robustload._scan.catalog import OpenPart
from robustload._scan.export import documents, writing
from robustload._scan.export.selection import left_out_for, select
from robustload._scan.export.writing import Content, Copy, Link
from robustload._scan.findings import count_of
from robustload._scan.layouts import ultralytics
from robustload._scan.listening import captured_log
from robustload._scan.options import PathLike, UsageError
from robustload._scan.paths import absolute, common_folder, is_within, stem, suffix
from robustload._scan.project import Project
from robustload._scan.results import NO_SAMPLE, Export, LeftOut

_LARGEST_EXTRA = 1 << 20
_NAME = re.compile(rb"[^\s/\\\"',;<>|]+\.\w+")


def export(project: Project, directory: PathLike) -> Export:
    directory = absolute(directory)
    writing.check_empty(directory)
    with captured_log():  # the scan has reported what the readers of annotations have to say
        plan = _Plan(project, directory)
    linked = (content.file for content in plan.files.values() if isinstance(content, Link))
    # The scanned images may be links themselves, to a place that the scan has not seen.
    behind = {os.path.dirname(os.path.realpath(file)) for file in linked if os.path.islink(file)}
    project.keep_outside("--export", directory, behind)
    project.check_unchanged()
    files = {plan.moved(path): content for path, content in plan.files.items()}
    writing.write(directory, files, map(plan.moved, plan.empty_classes))
    named = [plan.moved(path) for path in project.given if os.path.exists(plan.moved(path))]
    paths = named or list(map(plan.moved, plan.frames))
    count = sum(len(opened.samples) for opened in plan.kept)
    return Export(directory, paths, count, plan.left_out, plan.notes)


class _Plan:
    def __init__(self, project: Project, directory: str) -> None:
        self._project, self._directory = project, directory
        self._encoding = project.options.encoding
        self.kept, self.left_out, self.notes = select(project.findings, project.catalog)
        self.files: dict[str, Content] = {}
        """What the export has in the place of each of these files."""
        self.frames: list[str] = []
        """The tables that stand for DataFrames."""
        for opened in self.kept:
            self._add_samples(opened)
            self._drop_boxes(opened)
        for file in dict.fromkeys(opened.document for opened in self.kept if opened.document):
            self._add_shared_annotations(file)
        self._settings = {opened.settings for opened in self.kept if opened.settings}
        self._settings.update(p for p in project.given if suffix(p) in ultralytics.SUFFIXES)
        lists = [opened.part.listed.file for opened in self.kept if opened.part.listed]
        inside = map(os.path.dirname, [*self.files, *self._settings, *lists])
        starts = [opened.image_root for opened in self.kept if opened.image_root]
        self._root = common_folder({*inside, *starts, *project.folders})
        if not self._root:
            raise UsageError("there is no export, since the project lies on several drives.")
        self.empty_classes = self._empty_classes()
        self._add_lists()
        self._add_the_rest()

    def moved(self, path: str) -> str:
        return os.path.normpath(os.path.join(self._directory, os.path.relpath(path, self._root)))

    def _empty_classes(self) -> list[str]:
        """Without its folder in one split, a class would shift the ids of the others there."""
        parts, tree = [one for one in self.kept if one.part.kind == "classes"], self._project.tree
        names = {sample.label for opened in parts for sample in opened.samples}
        folders = [folder for opened in parts for folder in tree[opened.part.source].folders]
        empty = [f for f in folders if os.path.basename(f) in names and not self._has_files(f)]
        self.notes += [
            f"{self.moved(folder)} is empty, and is there so that the splits' class ids agree. "
            "torchvision's ImageFolder needs allow_empty=True for it."
            for folder in empty
        ]
        return empty

    def _has_files(self, place: str) -> bool:
        images = self._project.tree.images(place) if os.path.isdir(place) else [place]
        return any(image in self.files for image in images)

    def _add_samples(self, opened: OpenPart) -> None:
        part, partner_as = opened.part, Link if opened.part.kind == "masks" else Copy
        for sample in opened.samples:
            self.files[sample.image] = Link(sample.image)
            if sample.partner:
                self.files[sample.partner] = partner_as(sample.partner)
        rows = [sample.entry for sample in opened.samples]
        if opened.format == "yolo":
            self._add_backgrounds(opened)
        elif opened.frame is not None:
            name = re.sub(r"\W", "_", part.split) or "labels"
            self.frames.append(os.path.join(opened.image_root, f"{name}.csv"))
            self.files[self.frames[-1]] = documents.frame(opened.frame.iloc[rows])
        elif part.kind == "table":
            table = documents.table(part.source, opened.lines, rows, self._encoding)
            self._add_document(part.source, table, opened)

    def _drop_boxes(self, opened: OpenPart) -> None:
        kept, own = set(opened.samples), defaultdict[str, list[int]](list)
        reason, split = "A box without area, or a repeated one", opened.part.split or None
        for sample, place, message in opened.dropped_boxes:
            if sample in kept:
                self.left_out.append(LeftOut(sample.image, reason, message, split, sample.row))
                own[sample.partner].append(place)
        without = documents.voc_file if opened.format == "voc" else documents.without_lines
        for file in filter(None, own):
            self.files[file] = without(file, own[file], self._encoding)

    def _add_backgrounds(self, opened: OpenPart) -> None:
        """An empty label file says that an image is a background. Darknet needs one."""
        images, labels = opened.part.places
        bare = [sample.image for sample in opened.samples if not sample.partner]
        for image in bare:
            name = os.path.splitext(os.path.relpath(image, images))[0]
            self.files.setdefault(os.path.join(labels, f"{name}.txt"), b"")
        if bare:
            self.notes.append(
                f"An empty label file was made for {count_of(len(bare), 'background image')} "
                f"in {self._project.findings.short(images)}."
            )

    def _add_document(self, file: str, content: bytes, opened: OpenPart) -> None:
        self.files[file], name = content, os.path.basename(file)
        if os.fsencode(opened.samples[0].image) in content:
            self.notes.append(
                f"{name} has absolute paths, which still lead to the source's images."
            )

    def _add_shared_annotations(self, file: str) -> None:
        """Several parts can have their images in one COCO or CVAT file."""
        parts = [opened for opened in self.kept if opened.document == file]
        kept = defaultdict[str, set[int]](set)
        for opened in parts:
            kept[opened.part.source].update(sample.entry for sample in opened.samples)
        if parts[0].format == "cvat":
            content, orphans = documents.cvat_file(file, kept, self._encoding), 0
        else:
            dropped = {box.place for opened in parts for box in opened.dropped_boxes}
            images = set[int]().union(*kept.values())
            content, orphans = documents.coco_file(file, images, dropped, self._encoding)
        self._add_document(file, content, parts[0])
        if orphans:
            why = f"the image_id of {count_of(orphans, 'annotation')} is that of no image"
            self.left_out.append(LeftOut(file, "Annotations without an image", why))

    def _add_lists(self) -> None:
        """A list of paths gets absolute ones, or a program could follow it back to the source."""
        lines = defaultdict[str, dict[int, str]](dict)
        for opened in self.kept:
            if (listed := opened.part.listed) is not None:
                keys = {listed.key_of(sample.image) for sample in opened.samples}
                spell = self.moved if listed.folder else str
                lines[listed.file] |= {n: spell(k) for n, k in listed.lines.items() if k in keys}
        for file, kept in lines.items():
            self.files[file] = os.fsencode("".join(f"{kept[n]}\n" for n in sorted(kept)))

    def _add_the_rest(self) -> None:
        """Bring settings and notes along, and list each file that stays behind."""
        tree, roots = self._project.tree, self._project.folders
        in_samples = {f for s in self._project.catalog.samples() for f in (s.image, s.partner)}
        images = dict.fromkeys(image for root in roots for image in tree.images(root))
        others = dict.fromkeys(other for root in roots for other in tree.others(root))
        unplaced = [finding for finding in self._project.findings.items if finding.row is None]
        for finding in unplaced:
            name, path = finding.cause.name, finding.path or ""
            unseen = path not in images and path not in others and not os.path.isdir(path)
            if (
                (name == "missing" and path not in images)
                or (name == "left-out" and unseen)
                or (name == "empty-class" and path not in self.empty_classes)
            ):
                self.left_out.append(left_out_for(finding))
        found = {finding.path: finding for finding in reversed(unplaced)}
        reasons = dict.fromkeys((image for image in images if image not in in_samples), "")
        extras = [f for f in {**others, **dict.fromkeys(self._settings)} if f not in in_samples]
        reasons |= self._add_extras([f for f in extras if f not in self.files], list(images))
        for path, why in reasons.items():
            known = found.get(path)
            if known is not None and known.cause.severity != "note" and not why:
                self.left_out.append(left_out_for(known))
            else:
                self.left_out.append(LeftOut(path, NO_SAMPLE, why))

    def _add_extras(self, extras: list[str], images: list[str]) -> Iterator[tuple[str, str]]:
        """Add those of the other files that hold true in the export. Yields the rest, with why."""
        parts = self._project.catalog.parts
        labels = {
            (p.part.partner, suffix(s.partner)) for p in parts for s in p.samples if s.partner
        }
        stems = {stem(path) for path, content in self.files.items() if isinstance(content, Link)}
        gone = [image for image in images if image not in self.files]
        owners = {os.path.splitext(image)[0] for image in gone}
        names = {os.path.basename(image) for image in gone} - set(map(os.path.basename, self.files))
        for file in extras:
            if suffix(file) in ultralytics.SUFFIXES and ultralytics.find_yaml([file]):
                self.files[file] = self._project_yaml(file)
            elif file in self._settings or os.path.basename(file).lower() in NAME_LISTS:
                self.files[file] = Copy(file)
            elif suffix(file) == ".txt" and "imagesets" in map(str.lower, Path(file).parts[-3:-1]):
                self.files[file] = documents.stems(file, stems)
            elif os.path.splitext(file)[0] in owners or any(
                is_within(file, folder) and suffix(file) == ending for folder, ending in labels
            ):
                yield file, ""
            elif why := self._unfit(file, names):
                yield file, why
            else:
                self.files[file] = Copy(file)

    def _unfit(self, file: str, gone: set[str]) -> str:
        """Why a file that the scan has not read cannot be copied as it is."""
        if suffix(file) == ".cache":
            return "it is a cache of the source"
        if not os.access(file, os.R_OK) or os.path.getsize(file) > _LARGEST_EXTRA:
            return "it is over 1 MB or cannot be read"
        content = Path(file).read_bytes()
        if any(os.fsencode(folder + os.sep) in content for folder in self._project.folders):
            return "it has paths that lead to the source"
        named = gone.intersection(map(os.fsdecode, _NAME.findall(content)))
        return f"it names {min(named)}, which is left out" if named else ""

    def _project_yaml(self, file: str) -> bytes:
        entries = defaultdict[str, list[str]](list)
        for split, _, place in ultralytics.read(file).entries:
            if place and self._has_files(place):
                entries[split].append(self.moved(place))
        return documents.project_yaml(file, self._directory, entries)
