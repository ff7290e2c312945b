"""`robustload.scan`: the command's scan as a function, and the result that it returns."""

import html
from dataclasses import fields
from functools import cached_property
from typing import Any

from robustload._scan import text
from robustload._scan.options import PathLike, ScanOptions, check_page_file
from robustload._scan.project import Project
from robustload._scan.results import Export, ScanFinding
from robustload._scan.run import run_scan
from robustload._scan.terminal import printable


def scan(source: Any, **options: Any) -> "ScanResult":
    """Check a dataset before training. The data is only read.

    Args:
        source: A path as for `robustload scan`, a pandas DataFrame of file names and labels, or a
            dataset. Several splits are a list of paths, or a dict such as
            `{"train": train_frame, "val": val_frame}`.
        options: The command's options: `masks`, `annotations`, `format`, `root`, `image_column`,
            `label_column`, `label_separator`, `encoding`, `quarantine_dir`, `fresh`, `thorough`,
            `workers`, `ray`, `timeout`, `html` and `export`.

    Raises:
        ValueError: The source or an option cannot be used. Faults in the data are findings.
    """
    names = [field.name for field in fields(ScanOptions)]
    if unknown := sorted(options.keys() - set(names)):
        raise TypeError(f"scan has no option {unknown[0]!r}. Its options are {', '.join(names)}.")
    settings = ScanOptions(**options)
    project = run_scan(source, settings)
    if project.findings.interrupted:  # no script may go on to train with half a list of bad rows
        raise KeyboardInterrupt
    result = ScanResult(project)
    if settings.html is not None:
        result.to_html(settings.html)
    if settings.export is not None:
        project.findings.export = result.export(settings.export)
    return result


class ScanResult:
    """What `robustload.scan` found. It prints as the command does, and is a page in notebooks."""

    __module__ = "robustload"

    def __init__(self, project: Project) -> None:
        self._findings, self._project = project.findings, project

    @cached_property
    def findings(self) -> list[ScanFinding]:
        """All the findings, errors first. `pandas.DataFrame(result.findings)` makes a table."""
        return [f.record() for group in self._findings.groups().values() for f in group]

    @property
    def bad_indices(self) -> list[int]:
        """The positions of the samples with an error. Several splits count as one, end to end."""
        rows, start, indices = self._findings.lost_rows(), 0, []
        for split in self._findings.splits:
            indices += [start + row for row in sorted(rows[split.label])]
            start += split.total or 0
        return indices

    @property
    def good_indices(self) -> list[int]:
        """All the other positions, for `frame.iloc[...]` or `Subset`."""
        bad, total = set(self.bad_indices), sum(s.total or 0 for s in self._findings.splits)
        return [index for index in range(total) if index not in bad]

    @property
    def code(self) -> str | None:
        """The code that loads the data, if any can."""
        return self._findings.code

    def to_html(self, path: PathLike) -> None:
        """Write the page, as `--html` does."""
        from robustload._scan.page import render

        check_page_file(path)
        self._project.keep_outside("--html", path)
        render.write(self._findings, path)

    def export(self, dir: PathLike) -> Export:
        """Make the project again in a new or empty folder, without its errors and leaks.

        Images and masks become links, and tables and annotations filtered copies. The result
        prints what was left out and why, and has that as `left_out`.

        Raises:
            ValueError: The folder is not empty or lies in the data, or the source has no layout.
        """
        from robustload._scan.export.plan import export

        return export(self._project, dir)

    def __repr__(self) -> str:
        return "\n".join(map(printable, text.as_lines(self._findings, everything=False)))

    def _repr_html_(self) -> str:
        """The page in a frame, so that its style and script stay apart from the notebook's."""
        from robustload._scan.page import render

        page = html.escape("".join(render.pieces(self._findings)))
        return (
            f'<iframe title="robustload scan" sandbox="allow-scripts" srcdoc="{page}" '
            'style="width: 100%; height: 720px; border: 0"></iframe>'
        )
