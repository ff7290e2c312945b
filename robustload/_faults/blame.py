"""Which file to blame for a sample that raised, crashed or hung. Nothing is blamed on a guess."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple

SAMPLE_PATH_HINT = "A sample_path(index) method on the dataset would say which is the sample's own."
_ENOUGH_SAMPLES = 512


class Evidence(NamedTuple):
    """What is known about the files of one failed sample."""

    decoding: str | None = None
    """An image reader failed, or the process ended, on this file."""
    named: Sequence[str] = ()
    """The files that the exception names."""
    own: Sequence[str] = ()
    """The sample's files, by the dataset's word."""
    opened: Sequence[str] = ()
    """The files that Python saw the sample open."""
    saw_all_reads: bool = False
    """The system's count of bytes shows that no C library read another file."""

    @property
    def suspects(self) -> Sequence[str]:
        return self.named or self.own or self.opened

    @property
    def needs_others(self) -> bool:
        """The verdict depends on which files other samples read."""
        return self.decoding is None and bool(self.suspects)


class FileUse:
    """The files that other samples read, learned from some of a dataset's `length` samples."""

    def __init__(self, length: int | None) -> None:
        self.saw_all_reads = True
        self._length = length or 0
        self._by_sample: dict[object, frozenset[str]] = {}
        self._readers: Counter[str] = Counter()

    def __contains__(self, key: object) -> bool:
        return key in self._by_sample

    @property
    def is_enough(self) -> bool:
        return len(self._by_sample) >= _ENOUGH_SAMPLES

    def add(self, key: object, paths: Iterable[str], saw_all_reads: bool = True) -> None:
        if key not in self._by_sample:
            self._by_sample[key] = frozenset(paths)
            self._readers.update(self._by_sample[key])
            self.saw_all_reads &= saw_all_reads

    def is_shared(self, path: str, key: object) -> bool:
        """Whether a sample other than `key` was seen to read the file."""
        return self._readers[path] > (path in self._by_sample.get(key, ()))

    @property
    def has_shards(self) -> bool:
        """Whether a typical file holds two samples or more, so that a file which no other sample
        was seen to read is most likely shared all the same.

        Of k samples out of n, with m to a file, about k(k-1)(m-1)/2n pairs share a file.
        """
        seen = len(self._by_sample)
        if seen >= self._length - 1:
            return False
        pairs = sum(n * (n - 1) // 2 for n in self._readers.values() if n < seen)
        return pairs > 0 and 2 * self._length * pairs >= seen * (seen - 1) / 2


class Blame(NamedTuple):
    path: str | None
    candidates: tuple[str, ...] = ()

    def explain(self, message: str, evidence: Evidence) -> str:
        if not self.candidates:
            return message
        listed = ", ".join(map(repr, self.candidates))
        hint = "" if evidence.own else f" {SAMPLE_PATH_HINT}"
        return f"{message}\nNo file is blamed. Among the sample's files are {listed}.{hint}"


def blame(evidence: Evidence, others: FileUse, key: object) -> Blame:
    """A file on which an image reader failed; else the only suspect that no other sample reads."""
    if evidence.decoding is not None:
        return Blame(evidence.decoding)
    unshared = [path for path in evidence.suspects if not others.is_shared(path, key)]
    vouched = bool(evidence.named or evidence.own)
    complete = vouched or (evidence.saw_all_reads and others.saw_all_reads)
    if len(unshared) == 1 and complete and not others.has_shards:
        return Blame(unshared[0])
    return Blame(None, tuple(evidence.suspects))
