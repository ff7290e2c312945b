"""A map from 16-byte keys to 32-byte values, in a file that is read without a lock.

The file is a tree of pages. A page has the numbers of 64 child pages, and 16 slots for a key and
its value. A key goes into the last page on its path, and once that page is full, into the child
that the key's next byte picks. So the file grows with its content and nothing ever moves.

Keys are hashes, and callers check what a value leads to. So damage can only lose entries: a
garbled slot matches no key, and an impossible child number is written over.
"""

from collections.abc import Callable

from robustload._platform import SharedFile

PAGE = 1024
_CHILDREN, _SLOT, _KEY = 256, 48, 16
_FREE = bytes(_SLOT)


class Index:
    def __init__(self, file: SharedFile) -> None:
        self.file = file

    def get(self, key: bytes) -> bytes | None:
        """In a file that is cut off, the value may be short."""
        read, number = self.file.read, 0
        for byte in key:
            page = read(number * PAGE, PAGE)
            if (at := page.find(key, _CHILDREN)) > 0:
                return page[at + _KEY : at + _SLOT]
            at = (byte & 63) * 4
            if (child := int.from_bytes(page[at : at + 4])) <= number:
                break
            number = child
        return None

    def set(self, key: bytes, value: bytes, has_room: Callable[[], bool]) -> bool:
        """The caller holds the file's lock. `has_room` says whether a page may be added."""
        file, number = self.file, 0
        pages = -(-file.size() // PAGE)
        for byte in key if pages else ():
            page, link = file.read(number * PAGE, PAGE).ljust(PAGE, b"\0"), (byte & 63) * 4
            at, child = page.find(key, _CHILDREN), int.from_bytes(page[link : link + 4])
            if at < 0 and number < child < pages:
                number = child
            elif at > 0 or (at := _free_slot(page)):
                file.write(number * PAGE + at, key + value)
                return True
            else:
                break
        if not has_room():
            return False
        file.write(pages * PAGE, (bytes(_CHILDREN) + key + value).ljust(PAGE, b"\0"))
        if pages:  # the page is whole before anything points to it
            file.write(number * PAGE + link, pages.to_bytes(4))
        return True


def _free_slot(page: bytes) -> int:
    """0 where the page is full. A run of zeros may begin in the last bytes of a slot in use."""
    at = page.find(_FREE, _CHILDREN)
    at += (_CHILDREN - at) % _SLOT
    return at if at >= _CHILDREN and page.startswith(_FREE, at) else 0
