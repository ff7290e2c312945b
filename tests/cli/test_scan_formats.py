"""What scans of earlier releases stored and printed. Some of its file names are not UTF-8."""

import json
import os
import zlib
from pathlib import Path

import numpy as np
import pytest
from support.cli import encoded, pixels, run, write

pytestmark = pytest.mark.slow

FIXTURES = Path(__file__).parents[1] / "fixtures"
CACHES = ["scan-cache-format-1.jsonl", "scan-cache-format-1-fingerprints.jsonl"]
WORDS = "scan", "data/images", "--masks", "data/masks", "--json", "--quarantine-dir", "q"


@pytest.fixture
def cache(tmp_path):
    """The cache file of a scan of files like those that the fixtures were made from."""
    stored = np.zeros((16, 16), np.uint8)
    stored[4:9, 4:9] = 255
    images = [encoded(pixels(n, (16, 16, 3))) for n in range(3)]
    names = map(os.fsdecode, (b"a", b"caf\xe9", b"cut\xe9", b"page"))
    for name, image in zip(names, [*images[:2], images[2][:400], "<html>"], strict=True):
        write(tmp_path / "data", {f"images/{name}.png": image, f"masks/{name}.png": stored})
    run(*WORDS)
    (file,) = tmp_path.glob("q/scans/*")
    return file


def store(cache, heading, records):
    texts = [json.dumps(record).encode() + b"\n" for record in records]
    cache.write_bytes(heading + b"".join(b"%08x %b" % (zlib.crc32(t), t) for t in texts))


def moved_here(fixture, folder):
    """The fixture's records, as if they were of the files in `folder`."""
    text = (FIXTURES / fixture).read_text().replace("/project", str(folder))
    records = [json.loads(line[9:]) for line in text.splitlines()[1:]]
    stats = [os.stat(record["path"]) for record in records]
    return [
        record | {"size": stat.st_size, "mtime_ns": stat.st_mtime_ns}
        for record, stat in zip(records, stats, strict=True)
    ]


@pytest.mark.parametrize("fixture", CACHES)
def test_an_older_cache_is_used_with_the_same_decoders_and_renewed_with_others(cache, fixture):
    fresh = run(*WORDS)
    heading = cache.read_bytes().splitlines(keepends=True)[0]
    records = moved_here(fixture, cache.parents[2])
    for first, read in ((heading, 0), (heading.replace(b'"numpy": "', b'"numpy": "0'), 8)):
        store(cache, first, records)
        document = run(*WORDS).json
        assert document["counts"]["read"] == read
        assert [(f["cause"], f["path"]) for f in document["findings"]] == [
            (f["cause"], f["path"]) for f in fresh.json["findings"]
        ]
        assert (document["tallies"], document["code"]) == (
            fresh.json["tallies"],
            fresh.json["code"],
        )


def test_a_cached_record_of_the_wrong_type_costs_one_more_look_at_its_file(cache):
    heading, *lines = cache.read_bytes().splitlines(keepends=True)
    first, *others = (json.loads(line[9:]) for line in lines)
    store(cache, heading, [first | {"width": "wide"}, *others])
    ran = run(*WORDS)
    assert ran.json["counts"]["read"] == 1 and "passed-over" in ran.found("")


def assert_has_its_fields(old, new):
    """Each field of an older result is in a new one, with the same type unless it is null."""
    assert None in (old, new) or type(old) is type(new)
    if isinstance(old, list) and old and new:
        assert_has_its_fields(old[0], new[0])
    elif isinstance(old, dict):
        for name in old:
            assert_has_its_fields(old[name], new[name])


@pytest.mark.parametrize("fixture", ["scan-format-1.json", "scan-format-1-splits.json"])
def test_an_older_result_opens_and_a_new_one_has_all_its_fields(cache, fixture):
    old, new = json.loads((FIXTURES / fixture).read_text()), run(*WORDS).json
    assert_has_its_fields(old, new)
    for document in (old, new):
        assert os.fsencode(document["findings"][1]["path"]).endswith(b"/data/images/cut\xe9.png")
