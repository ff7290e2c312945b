"""PBM, PGM and PPM, binary and plain. Samples keep their stored values, whatever the maxval."""

import re

from robustload._images.types import Damaged, Data, Header, Incomplete

_NUMBER = re.compile(rb"(?:\s|#[^\r\n]*+)++(\d{1,18})(?!\d)")


def parse(data: Data) -> Header:
    head = data[: 1 << 14]
    variant = head[1] - ord("0")
    bitmap, samples = variant % 3 == 1, 3 if variant % 3 == 0 else 1
    at, numbers = 2, []
    for _ in range(2 if bitmap else 3):
        if not (found := _NUMBER.match(head, at)):
            raise Incomplete("truncated or damaged in its header")
        numbers.append(int(found[1]))
        at = found.end()
    width, height, maxval = [*numbers, 1][:3]
    if not 0 < maxval < 65536:
        raise Damaged("damaged: its largest value is not valid")
    depth = 1 if bitmap else 8 if maxval < 256 else 16
    header = Header("PNM", width, height, depth, "rgb" if samples == 3 else "gray", samples)
    header.maxval = maxval
    if variant <= 3:
        header.traits, header.spans = ("text",), [(at, len(data))]
        return header
    size = height * ((width * samples * depth + 7) // 8)
    # One blank ends the header, unless it was written on Windows and the length shows that.
    start = at + (2 if head[at : at + 2] == b"\r\n" and len(data) == at + 2 + size else 1)
    header.spans, header.extent = [(start, start + size)], start + size
    return header
