"""Values by key in a cache's stores, each with the remarks that its decoding made."""

import json
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

from robustload._cache.forms import Form
from robustload._cache.opening import Cache
from robustload._cache.remarks import repeat

_REFUSALS = 16
"""After so many in a row, the cache counts as full until the next epoch."""
_parsed = lru_cache(1024)(json.loads)


class Entries:
    def __init__(self, cache: Cache) -> None:
        self._cache, self._stores = cache, [one for one in (cache.shared, cache.store) if one]
        self.refusals = 0
        """How many values in a row have found no room."""

    def is_full(self) -> bool:
        return self.refusals >= _REFUSALS

    def has(self, key: bytes) -> bool:
        return any(store.has(key) for store in self._stores)

    def link(self, link: bytes, key: bytes) -> bool:
        """Give an entry a further key."""
        return any(store.link(link, key) for store in self._stores)

    def get(self, key: bytes, form: Form, path: str | None = None) -> Any:
        """The value, or `None`. Its remarks are made again, about the file `path`."""
        for store in self._stores:
            if (found := store.get(key, partial(_prepare, form))) is not None:
                finish, remarks = found
                for remark in remarks:
                    repeat(remark, path)
                return finish()
        return None

    def put(
        self, key: bytes, link: bytes | None, form: Form, value: Any, remarks: Any, path: str | None
    ) -> bool:
        """`link` is a second key. The file `path` decides who may read the entry."""
        if self.is_full() or (packed := form.pack(value)) is None:
            return False
        description = json.dumps([packed[0], remarks]).encode()
        kept = self._cache.store_for(path).put(key, description, packed[1], link)
        self.refusals = 0 if kept else self.refusals + 1
        return kept


def _prepare(form: Form, text: bytes) -> tuple[memoryview, tuple[Callable[[], Any], list[Any]]]:
    description, remarks = _parsed(text)
    buffer, finish = form.blank(description)
    return buffer, (finish, remarks)
