"""A scan's link to the quarantine directory. Trouble with it costs a warning, never the scan."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from robustload._cli.outcome import Outcome
from robustload._cli.scan.cache import Cache
from robustload._cli.scan.seen import Item, Seen
from robustload._cli.terminal import complain
from robustload._faults import store
from robustload._faults.quarantine import Entry, Quarantine


class Records:
    def __init__(self, directory: str, outcome: Outcome, thorough: bool, fresh: bool) -> None:
        self._quarantine = Quarantine(directory)
        self._cache = Cache(self._quarantine.directory, outcome.source, thorough)
        self._outcome, self._fresh = outcome, fresh
        self._complained = False
        self._entries = dict[str, tuple[bool, list[str]]]()
        with self._trying():
            for file, entry in self._quarantine.entries(self._passed_over):
                if entry.is_outdated():
                    file.unlink(missing_ok=True)
                else:
                    self._entries[entry.path] = entry.keep_out, entry.crashed_in

    def recall(self, wanted: dict[Item, None]) -> Iterator[Seen]:
        with self._trying():
            yield from self._cache.recall({} if self._fresh else wanted, self._passed_over)

    def remember(self, seen: Seen) -> None:
        with self._trying():
            self._cache.keep(seen)

    def enter(self, seen: Seen, label: str | None, label_total: int | None) -> None:
        """Write the entry that a loader would come to, so that it need not find out again."""
        kept_out, crashed_in = self._entries.get(seen.path, (False, []))
        if kept_out and seen.loss is None:
            self._outcome.add("kept-out", seen.path, "it decodes, but is in quarantine", label)
        if kept_out >= seen.keep_out and set(crashed_in) >= set(seen.crashed_in):
            return
        died = seen.loss is None or any(cause in ("crash", "hang") for cause, _ in seen.notes)
        message = seen.loss or "; ".join(text for c, text in seen.notes if c == "decoder-crash")
        reports = {self._report_file(death): death for death in seen.deaths}
        entry = Entry(
            path=seen.path,
            size=seen.size,
            mtime_ns=seen.mtime_ns,
            kind=seen.deaths[-1]["kind"] if died and seen.deaths else "error",
            action="rescued" if seen.loss is None else "skipped",
            message=message,
            keep_out=seen.keep_out,
            crashed_in=sorted(seen.crashed_in),
            label=label,
            label_total=label_total,
            report=next(map(str, reports), None),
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

    def _passed_over(self, file: Path, why: str) -> None:
        self._outcome.add("passed-over", str(file), why)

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
