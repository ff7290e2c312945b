"""A map from 16-byte keys to 16-byte values, in a file that is read without a lock.

The file is a tree of pages. A page has the numbers of 16 child pages, and 14 slots for a key and
its value. A key goes into the last page on its path, and once that page is full, into the child
that the key's next byte picks. So the file grows with its content and nothing ever moves.

Keys are hashes, and callers check what a value leads to. So damage can only lose entries: a
garbled slot matches no key, and an impossible child number is written over.
"""

from robustload._platform import SharedFile

PAGE = 512
_CHILDREN, _SLOT, _KEY = 64, 32, 16
_FREE = bytes(_SLOT)


class Index:
    def __init__(self, file: SharedFile) -> None:
        self.file = file

    def get(self, key: bytes) -> bytes | None:
        read, number = self.file.read, 0
        for byte in key:
            page = read(number * PAGE, PAGE)
            if (at := page.find(key, _CHILDREN)) > 0:
                return page[at + _KEY : at + _SLOT].ljust(_SLOT - _KEY, b"\0")
            at = (byte & 15) * 4
            if (child := int.from_bytes(page[at : at + 4])) <= number:
                break
            number = child
        return None

    def set(self, key: bytes, value: bytes) -> None:
        """The caller holds the file's lock. The file grows by at most one page."""
        file, number = self.file, 0
        pages = -(-file.size() // PAGE)
        new_page = (bytes(_CHILDREN) + key + value).ljust(PAGE, b"\0")
        if not pages:
            file.write(0, new_page)
            return
        for byte in key:
            page, link = file.read(number * PAGE, PAGE).ljust(PAGE, b"\0"), (byte & 15) * 4
            at, child = page.find(key, _CHILDREN), int.from_bytes(page[link : link + 4])
            if at < 0 and number < child < pages:
                number = child
                continue
            if at > 0 or (at := _free_slot(page)):
                file.write(number * PAGE + at, key + value)
            else:  # the page is whole before anything points to it
                file.write(pages * PAGE, new_page)
                file.write(number * PAGE + link, pages.to_bytes(4))
            return


def _free_slot(page: bytes) -> int:
    """0 where the page is full."""
    return next((at for at in range(_CHILDREN, PAGE, _SLOT) if page.startswith(_FREE, at)), 0)
