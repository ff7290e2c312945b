"""Tar and Parquet shards of numbered records, and ways to damage them."""

import io
import json
import os
import tarfile
from pathlib import Path

TAR_RECORD = 2048
"""The bytes that one record takes in a tar file: two members, each a header and a block."""


def record(number):
    return {"id": number, "box": [number, 10]}


def write_tars(folder, sizes, suffix="tar"):
    names, first = [], 0
    for shard, size in enumerate(sizes):
        names.append(str(folder / f"{shard:03}.{suffix}"))
        with tarfile.open(names[-1], "w:gz" if suffix == "tgz" else "w") as tar:
            for number in range(first, first := first + size):
                for field, value in (("json", record(number)), ("cls", number % 7)):
                    member, data = tarfile.TarInfo(f"{number:05}.{field}"), json.dumps(value)
                    member.size = len(data)
                    tar.addfile(member, io.BytesIO(data.encode()))
    return names


def write_parquets(folder, sizes, group=5):
    import pyarrow as pa
    import pyarrow.parquet as pq

    names, first = [], 0
    for shard, size in enumerate(sizes):
        names.append(str(folder / f"{shard:03}.parquet"))
        rows = list(map(record, range(first, first := first + size)))
        pq.write_table(pa.Table.from_pylist(rows), names[-1], row_group_size=group)
    return names


def overwrite(name, offset, data):
    with open(name, "r+b") as file:
        file.seek(offset)
        file.write(data)


def spoil_row_group(name, group):
    import pyarrow.parquet as pq

    column = pq.read_metadata(name).row_group(group).column(0)
    overwrite(name, column.dictionary_page_offset or column.data_page_offset, b"\xff" * 16)


def _blank_from(name, offset):
    overwrite(name, offset, bytes(os.path.getsize(name) - offset))


AT = 4 * TAR_RECORD
TAR_DAMAGE = {
    "missing": (os.unlink, 0),
    "empty": (lambda name: os.truncate(name, 0), 0),
    "a web page": (lambda name: Path(name).write_text("<html>Not found</html>" * 99), 0),
    "cut in a record's first file": (lambda name: os.truncate(name, AT + 515), 4),
    "cut in its second file": (lambda name: os.truncate(name, AT + 1536), 4),
    "cut in a header": (lambda name: os.truncate(name, AT + 100), 4),
    "cut between its files": (lambda name: os.truncate(name, AT + 1024), 4),
    "cut between records": (lambda name: os.truncate(name, AT), 4),
    "a spoilt header": (lambda name: overwrite(name, AT + 1024, b"spoilt" * 30), 4),
    "zeros to the end": (lambda name: _blank_from(name, AT), 4),
}
"""Each with the number of records that stay whole."""
PARQUET_DAMAGE = {
    "missing": (os.unlink, 0),
    "cut": (lambda name: os.truncate(name, os.path.getsize(name) // 2), 0),
    "a spoilt row group": (lambda name: spoil_row_group(name, 1), 5),
}
