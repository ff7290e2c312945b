"""A scan's link to the quarantine directory. Trouble with it costs a warning, never the scan."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from robustload._faults import store
from robustload._faults.file_state import state_of
from robustload._faults.quarantine import Entry, Quarantine
from robustload._scan.causes import CAUSES
from robustload._scan.files.cache import Cache
from robustload._scan.files.info import FileInfo, FileRef
from robustload._scan.findings import Findings
from robustload._scan.options import PathLike, ScanOptions
from robustload._scan.terminal import complain


class Records:
    """The cache of earlier scans, and the entries that tell training of bad files."""

    def __init__(self, directory: PathLike, findings: Findings, options: ScanOptions) -> None:
        self._quarantine, self._findings, self._fresh = (
            Quarantine(directory),
            findings,
            options.fresh,
        )
        self._cache = Cache(self._quarantine.directory, findings, options.thorough)
        self._complained = False
        self._entries = dict[str, tuple[bool, list[str]]]()
        with self._trying():
            for file, entry in self._quarantine.entries(findings.pass_over):
                if entry.is_outdated():
                    file.unlink(missing_ok=True)
                else:
                    self._entries[entry.path] = entry.keep_out, entry.crashed_in

    def recall(self, wanted: dict[FileRef, None]) -> Iterator[FileInfo]:
        """The records of the wanted files that are unchanged, which are taken out of `wanted`."""

        def is_wanted(info: FileInfo) -> bool:
            # A bad file's record holds only while its entry does, which knows the file's bytes.
            holds = not info.keep_out or info.path in self._entries
            return holds and FileRef(info.path, info.mask) in wanted

        with self._trying():
            for info in self._cache.recall(is_wanted, self._fresh):
                del wanted[FileRef(info.path, info.mask)]
                yield info

    def remember(self, info: FileInfo) -> None:
        with self._trying():
            self._cache.keep(info)

    def enter(self, info: FileInfo, label: str | None, label_total: int | None) -> None:
        """Write the entry that a loader would come to, so that it need not find out again."""
        kept_out, crashed_in = self._entries.get(info.path, (False, []))
        if kept_out and info.loss is None:
            self._findings.add("kept-out", info.path, "it decodes, but is in quarantine")
        if kept_out >= info.keep_out and set(crashed_in) >= set(info.crashed_in):
            return
        died = info.loss is None or any(cause in ("crash", "hang") for cause, _ in info.notes)
        message = info.loss or "; ".join(text for c, text in info.notes if c == "decoder-crash")
        reports = {self._report_file(death): death for death in info.deaths}
        now = state_of(info.path, digest=True)
        entry = Entry(
            path=info.path,
            size=info.size,
            mtime_ns=info.mtime_ns,
            kind=info.deaths[-1]["kind"] if died and info.deaths else "error",
            action="rescued" if info.loss is None else "skipped",
            message=message,
            keep_out=info.keep_out,
            crashed_in=sorted(info.crashed_in),
            label=label,
            label_total=label_total,
            report=next(map(str, reports), None),
            cause=_cause_code(info),
            scanned=True,
            digest=now.digest if now and now[:2] == (info.size, info.mtime_ns) else None,
        )
        with self._trying():
            for file, death in reports.items():
                store.write_record(file, {**death, "action": entry.action, "label": label})
            self._quarantine.add(entry)

    def close(self) -> None:
        self._cache.close()

    def _report_file(self, death: dict[str, object]) -> Path:
        moment = "".join(filter(str.isalnum, str(death["time"])[:19]))
        return self._quarantine.directory / "crashes" / f"{moment}Z-{death['pid']}-scan.json"

    @contextmanager
    def _trying(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if not self._complained:
                self._complained = True
                complain(
                    f"robustload scan: cannot write to {self._quarantine.directory} "
                    f"({error.strerror or error}). The scan goes on, but training and later scans "
                    "will not know of its findings."
                )


def _cause_code(info: FileInfo) -> str:
    """The loader's code for the fault that a file's entry is written for."""
    if info.loss is None:
        return str(info.deaths[-1]["kind"]) if info.deaths else "crash"
    name = next(cause for cause, _ in info.notes if CAUSES[cause].severity == "error")
    return "permission" if name == "inaccessible" else name
