"""Keeps decoded images, and reads coming files ahead.

| module | job |
| --- | --- |
| `store`, `index` | Bytes by key, in files that processes share. |
| `opening` | The store that a loader's options ask for. |
| `forms` | Arrays, tensors and Pillow images, to and from such bytes. |
| `deferred` | Pixels that a Pillow image gets only when code asks for them. |
| `files` | A file's bytes, and the evidence that the file has not changed. |
| `read_ahead` | Threads that fetch files, and the measure that turns them on. |
| `remarks` | The repairs and warnings that a hit makes again. |
| `entries` | Values with their remarks, by key. |
| `encoded` | Files' bytes: kept, read ahead, or read now. |
| `access` | Who may read a directory's files, and which images may go into them. |
| `reads` | What an image reader calls. It joins all of the above. |
| `batches` | What a fetcher calls around each batch. |
"""

from typing import TYPE_CHECKING, NamedTuple

from robustload._faults import trace

if TYPE_CHECKING:
    from robustload._cache.reads import CachedReads


def in_use() -> "CachedReads | None":
    """The cache of the load that this thread is in."""
    context = trace.current.context
    return None if context is None else context.cache


def batches_ahead(batch_size: int) -> int:
    """How many batches a fetcher should know of beyond the one in hand, for reading ahead."""
    return -(-128 // max(batch_size, 1))


class CacheUse(NamedTuple):
    """What the cache did for a batch, or for an epoch."""

    hits: int = 0
    misses: int = 0
    not_kept: int = 0
    """Misses whose image found no room."""
    wants_paths: bool = False
    """The storage is slow, and the dataset does not name the files that could be read ahead."""

    def plus(self, other: "CacheUse") -> "CacheUse":
        return CacheUse(
            self.hits + other.hits,
            self.misses + other.misses,
            self.not_kept + other.not_kept,
            self.wants_paths or other.wants_paths,
        )
