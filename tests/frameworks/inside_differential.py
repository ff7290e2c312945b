"""Drawn pipelines and datasets with planted faults, against a clean run under torch.

Every delivered sample equals the clean run's sample of that id, or the run stops. Set
`ROBUSTLOAD_DRAWS` for more than the usual number of each kind.
"""

import errno
import itertools
import logging
import os
import random
from collections import Counter

import datasets
import pytest
import torch
import webdataset as wds
from support import shards

from robustload import DataLoader

DRAWS = int(os.environ.get("ROBUSTLOAD_DRAWS", "24"))
SIZES = [12] * 6
ROWS = sum(SIZES)


@pytest.fixture(autouse=True)
def _quiet(monkeypatch, caplog):
    monkeypatch.setattr(datasets.config, "SLEEP_TIME_ON_THREADS_SHUTDOWN", 0, raising=False)
    caplog.set_level(logging.ERROR, "robustload")


class Faults:
    """Raises for some ids at one step of a pipeline: always, or for those in `once` only once."""

    def __init__(self, step=None, always=(), once=()):
        self.step, self.always, self.once = step, set(always), dict.fromkeys(once, True)

    def at(self, step, number):
        if step == self.step and number in self.always:
            raise ValueError(f"bad row {number}")
        if step == self.step and self.once.get(number):
            self.once[number] = False
            raise OSError(errno.EIO, "a passing error")

    @classmethod
    def drawn(cls, rng, steps):
        numbers = rng.sample(range(ROWS), 4)
        return rng.choice(steps), numbers[: rng.randint(1, 3)], numbers[3:] * (rng.random() < 0.3)


def edit(row, check):
    row["box"][1] += row["box"][0] + 1
    check(int(row["id"]))
    return row


def edit_all(rows, check):
    for number, box in zip(rows["id"], rows["box"], strict=True):
        edit({"id": number, "box": box}, check)
    return rows


def plus(row, number):
    return {**row, "box": [row["box"][0], row["box"][1] * 100 + number]}


def counting(check):
    counter = itertools.count()
    return lambda row: edit(plus(row, next(counter)), check)


def from_first(rows, indices, check):
    edit_all(rows, check)
    return {"box": [[a, b * 100 + indices[0] + n] for n, (a, b) in enumerate(rows["box"])]}


def relative(rows, check):
    return {"box": [[a, b + sum(rows["id"])] for a, b in edit_all(rows, check)["box"]]}


def evens(rows, check):
    edit_all(rows, check)
    kept = [n for n, number in enumerate(rows["id"]) if number % 5]
    return {name: [column[n] for n in kept] for name, column in rows.items()}


def beside(stream, step):
    other = datasets.Dataset.from_dict({f"c{step}": range(ROWS)}).to_iterable_dataset()
    stream = stream.select_columns(["id", "box"]).cast(FEATURES)
    both = datasets.concatenate_datasets([stream, other], axis=1)
    return both.filter(lambda row: row.get("id") is not None)


async def later(row, check):
    return edit(row, check)


class Numbered(torch.utils.data.IterableDataset):
    def __init__(self, stream, keep=1):
        self.stream, self.keep = stream, keep

    def __iter__(self):
        return (plus(row, n) for n, row in enumerate(self.stream) if n % self.keep == 0)


FEATURES = datasets.Features(id=datasets.Value("int64"), box=datasets.List(datasets.Value("int64")))
# A step is given the stream, a function that may raise for an id, its number, and a size.
HUGGING_FACE = {
    "edit": lambda s, check, *_: s.map(lambda row: edit(row, check)),
    "edit batches": lambda s, check, _, n: s.map(
        lambda rows: edit_all(rows, check), batched=True, batch_size=n
    ),
    "edit async": lambda s, check, *_: s.map(later, fn_kwargs={"check": check}),
    "edit with index": lambda s, check, *_: s.map(
        lambda row, index: edit(plus(row, index), check), with_indices=True
    ),
    "edit from the first index": lambda s, check, _, n: s.map(
        lambda *both: from_first(*both, check), with_indices=True, batched=True, batch_size=n
    ),
    "edit by the batch": lambda s, check, _, n: s.map(
        lambda rows: relative(rows, check), batched=True, batch_size=n
    ),
    "edit and thin": lambda s, check, _, n: s.map(
        lambda rows: evens(rows, check), batched=True, batch_size=n
    ),
    "edit and count": lambda s, check, *_: s.map(counting(check)),
    "edit in a filter": lambda s, check, *_: s.filter(lambda row: edit(row, check)["id"] % 4),
    "add_column": lambda s, _, step, __: s.add_column(f"a{step}", range(ROWS)),
    "beside": lambda s, _, step, __: beside(s, step),
    "select_columns": lambda s, *_: s.select_columns(["id", "box"]),
    "shuffle": lambda s, _, step, n: s.shuffle(seed=step, buffer_size=2 * n),
    "shuffle plainly": lambda s, _, step, n: s.shuffle(
        seed=step, buffer_size=n, max_buffer_input_shards=1
    ),
    "skip": lambda s, _, __, n: s.skip(n),
    "take": lambda s, _, __, n: s.take(ROWS - 3 * n),
}


def each(change):
    return lambda source: (change(row, n) for n, row in enumerate(source))


WEBDATASET = {
    "edit": lambda s, check, *_: s.map(lambda row: edit(row, check)),
    "edit a field": lambda s, check, *_: s.map_dict(
        box=lambda box: edit({"id": box[0], "box": box}, check)["box"]
    ),
    "edit and count": lambda s, check, *_: s.map(counting(check)),
    "edit in select": lambda s, check, *_: s.select(lambda row: edit(row, check)["id"] % 4),
    "shuffle": lambda s, _, step, n: s.shuffle(2 * n, initial=n, seed=step),
    "detshuffle": lambda s, _, step, n: s.compose(wds.detshuffle(2 * n, n, step)),
    "slice": lambda s, _, __, n: s.slice(n, None),
    "number": lambda s, *_: s.compose(each(plus)),
    "batches and back": lambda s, _, __, n: s.listed(n).unlisted(),
}


def plain(rows):
    return [{name: row[name] for name in row if not name.startswith("__")} for row in rows]


class Streams:
    def __init__(self, library, folder):
        self.library, self.steps = library, HUGGING_FACE if library == "datasets" else WEBDATASET
        write = shards.write_parquets if library == "datasets" else shards.write_tars
        self.names = write(folder, SIZES)
        if library == "datasets":
            options = {"split": "train", "streaming": True, "cache_dir": folder / "cache"}
            self.rows = datasets.load_dataset("parquet", data_files=self.names, **options)

    def draw(self, rng):
        """The names of some steps, and a function that builds them with given faults."""
        names = rng.choices(list(self.steps), k=rng.randint(1, 4))
        names.insert(rng.randint(0, len(names)), "edit")
        if self.library == "datasets":  # `shuffle` runs what comes before it in several threads
            last = max((n for n, name in enumerate(names) if "count" in name), default=len(names))
            names[last:] = [
                name.replace("shuffle", "shuffle plainly") if name == "shuffle" else name
                for name in names[last:]
            ]
        sizes, keep = [rng.randint(2, 9) for _ in names], rng.choice([0, 0, 0, 0, 1, 2])

        def build(faults):
            stream = self._source()
            for step, (name, size) in enumerate(zip(names, sizes, strict=True)):

                def check(number, step=step):
                    faults.at(step, number)

                stream = self.steps[name](stream, check, step, size)
            return Numbered(stream, keep) if keep else stream

        return [*names, *[f"wrapped {keep}"] * bool(keep)], build

    def _source(self):
        if self.library == "datasets":
            return self.rows
        source = wds.WebDataset(self.names, shardshuffle=len(SIZES), seed=1, empty_check=False)
        return source.decode().map(lambda sample: sample["json"])


def run(loader, into):
    """Whether it came to its end. What was delivered before a stop must be right too."""
    try:
        for batch in loader:
            into += batch
    except Exception as error:
        assert "robustload" in str(error), error
        return False
    return True


def assert_like_clean(got, clean, context):
    right = {row["id"]: row for row in clean}
    assert [row for row in got if row != right.get(row["id"])] == [], context


@pytest.mark.parametrize("library", ["datasets", "webdataset"])
def test_a_drawn_pipeline_gives_a_clean_runs_samples_or_stops(library, tmp_path):
    streams, ends = Streams(library, tmp_path), Counter()
    for seed in range(DRAWS):
        rng = random.Random(seed)
        names, build = streams.draw(rng)
        planted = Faults.drawn(rng, [n for n, name in enumerate(names) if "edit" in name])
        options = {"batch_size": rng.choice([1, 4, 7]), "collate_fn": plain}
        options["num_workers"] = 2 * (seed % 10 == 0)
        context = seed, names, planted, options
        clean = list(torch.utils.data.DataLoader(build(Faults()), **options))
        assert list(DataLoader(build(Faults()), **options)) == clean, context
        clean, got = list(itertools.chain(*clean)), []
        loader = DataLoader(build(Faults(*planted)), **options)
        finished = run(loader, got)
        assert_like_clean(got, clean, context)
        if finished:
            missing = Counter(row["id"] for row in clean) - Counter(row["id"] for row in got)
            assert missing.keys() <= {*planted[1], *planted[2]}, context
            assert missing.total() <= loader.fault_counts.get("skipped", 0), context
            ends["went on without a sample"] += bool(missing)
        else:
            doubtful = ("count", "by the batch", "filter", "select", "thin", "back", "wrapped 2")
            assert any(word in name for name in names for word in doubtful), context
    assert ends["went on without a sample"] > DRAWS / 3


@pytest.mark.parametrize("library", ["datasets", "webdataset"])
def test_a_drawn_pipeline_resumes_with_the_batches_of_an_unbroken_run(library, tmp_path):
    streams, resumed_at = Streams(library, tmp_path), 0
    damage = shards.PARQUET_DAMAGE["a spoilt row group"], shards.TAR_DAMAGE["cut in a header"]
    for seed in range(DRAWS):
        if seed == DRAWS // 2:
            damage[library == "webdataset"][0](streams.names[2])
        rng = random.Random(-seed)
        names, build = streams.draw(rng)
        planted = Faults.drawn(rng, [n for n, name in enumerate(names) if "edit" in name])[:2]
        options = {"batch_size": rng.choice([1, 4, 7]), "collate_fn": plain, "max_bad": None}
        options |= {
            "num_workers": 2 * (seed % 10 == 0),
            "on_error": rng.choice(["skip", "replace"]),
        }
        unbroken, whole, states = DataLoader(build(Faults(*planted)), **options), [], []
        try:
            for batch in unbroken:
                whole.append(batch)
                states.append(unbroken.state_dict())
        except Exception as error:
            assert "other partners" in str(error), (seed, names)
            continue
        for done in rng.sample(range(len(whole)), min(len(whole), 2)):
            resumed = DataLoader(build(Faults(*planted)), **options)
            resumed.load_state_dict(states[done])
            assert list(resumed) == whole[done + 1 :], (seed, names, planted, options, done)
            resumed_at += 1
    assert resumed_at > DRAWS


class Annotated(torch.utils.data.Dataset):
    """With `in_place` it converts its own boxes, which is right once for each under torch."""

    def __init__(self, faults, in_place):
        self.rows, self.faults = list(map(shards.record, range(ROWS))), faults
        self.in_place = in_place

    def __len__(self):
        return ROWS

    def __getitem__(self, index):
        row = self.rows[index] if self.in_place else shards.record(index)
        self.faults.at(0, index)
        edit(row, lambda number: self.faults.at(1, number))
        return {"id": index, "box": list(row["box"])}


class InBatches(Annotated):
    def __getitems__(self, indices):
        return [self[index] for index in indices]


def transformed(faults, in_place):
    inner = Annotated(faults, in_place)

    def transform(rows):
        edit_all(rows, lambda number: None)
        extra = [inner[number]["box"] for number in rows["id"]]
        return {**rows, "extra": extra}

    return datasets.Dataset.from_list(list(map(shards.record, range(ROWS)))).with_transform(
        transform
    )


def shifted(rows):
    return [edit(row, lambda number: None) for row in rows]


@pytest.mark.parametrize("kind", [Annotated, InBatches, transformed])
def test_a_drawn_map_style_dataset_gives_a_clean_runs_samples_or_stops(kind):
    finished = 0
    for seed in range(DRAWS // 2):
        rng = random.Random(seed)
        planted, in_place = Faults.drawn(rng, [0, 1]), rng.random() < 0.5
        options = {"batch_size": rng.choice([1, 4, 7]), "collate_fn": rng.choice([list, shifted])}
        options |= {"shuffle": rng.random() < 0.7, "num_workers": 2 * (seed % 5 == 0)}
        mode = rng.choice(["auto", "skip", "replace"])
        context = seed, planted, in_place, options, mode
        clean = torch.utils.data.DataLoader(kind(Faults(), in_place), **options)
        clean, got = list(itertools.chain(*clean)), []
        torch.manual_seed(seed)
        ended = run(DataLoader(kind(Faults(*planted), in_place), on_error=mode, **options), got)
        assert_like_clean(got, clean, context)
        if ended:
            assert set(range(ROWS)) - {row["id"] for row in got} <= {*planted[1], *planted[2]}, (
                context
            )
        assert ended or in_place or (mode == "auto" and not options["shuffle"]), context
        finished += ended
    assert finished > DRAWS / 4
