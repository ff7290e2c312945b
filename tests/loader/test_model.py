"""Random programs, each compared with torch's loader and with a run that was not broken off.

`pytest tests/loader/test_model.py --model-cases 3000` runs many more of them.
"""

import io
import itertools
import random
from contextlib import nullcontext
from dataclasses import dataclass, field

import numpy as np
import pytest
import torch
from support import loader as support
from support.loader import Trouble, assert_same, seed_all
from torch.utils import data

import robustload
from robustload._loader import setting

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:This DataLoader will create")]

EPOCHS = 2
PASSING = ["eio", "segv", "kill"]
LASTING = ["exception", "none", "segv", "undecodable"]


class Samples:
    """Each sample draws from the global generators before its fault strikes."""

    def __init__(self, case, troubles):
        self.length, self.troubles, self.case = case.length, troubles, case

    def sample(self, index):
        value = support.noise()
        for trouble in self.troubles:
            if trouble.strikes(index):
                if trouble.fault == "undecodable":
                    robustload.read_image(trouble.folder / f"{index}.png")
                return support.FAULTS[trouble.fault]()
        return torch.full((3,), value), index


class Map(Samples, data.Dataset):
    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return self.sample(int(index))


class Batched(Map):
    def __getitems__(self, indices):
        return [self[index] for index in indices]


class WithGenerator(Map):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.steps = {"train": [(np.random.default_rng(0),)]}

    def __getitem__(self, index):
        extra, sample = self.steps["train"][0][0].random(), super().__getitem__(index)
        return sample and (sample[0] + extra, sample[1])


class Generated(Samples, data.IterableDataset):
    def share(self):
        mine = range(self.case.rank, self.length, self.case.ranks)
        return [mine[position] for position in support.shard(len(mine))]

    def __iter__(self):
        for index in self.share():
            yield self.sample(index)


class Mapped(Generated):
    def __iter__(self):
        return map(self.sample, self.share())


class Parts(data.Sampler):
    """Shuffles each half when it comes to it."""

    def __init__(self, length):
        self.halves = range(length // 2), range(length // 2, length)

    def __iter__(self):
        for half in self.halves:
            yield from data.SubsetRandomSampler(half)


SAMPLERS = {
    "sequential": lambda case: {},
    "shuffled": lambda case: {"shuffle": True},
    "generator": lambda case: {"shuffle": True, "generator": torch.Generator().manual_seed(5)},
    "weighted": lambda case: {"sampler": data.WeightedRandomSampler([1] * case.length, 17)},
    "parts": lambda case: {"sampler": Parts(case.length)},
    "batch sampler": lambda case: {
        "batch_sampler": [
            list(range(n, min(n + 3, case.length))) for n in range(0, case.length, 3)
        ],
        "batch_size": 1,
        "drop_last": False,
    },
    "list": lambda case: {"sampler": list(range(case.length))[::-1]},
    "ordered shares": lambda case: {
        "sampler": data.DistributedSampler(range(case.length), case.ranks, case.rank, shuffle=False)
    },
    "distributed": lambda case: {
        "sampler": data.DistributedSampler(range(case.length), case.ranks, case.rank)
    },
}
SHARED_OUT = ["distributed", "ordered shares"]
FIXED = ["sequential", "batch sampler", "list", "ordered shares"]


@dataclass
class Case:
    kind: type
    length: int
    sampler: str
    ranks: int
    rank: int
    arguments: dict
    options: dict
    stop: int
    passing: list = field(default_factory=list)
    lasting: list = field(default_factory=list)

    @classmethod
    def draw(cls, seed):
        chance = random.Random(seed)
        kind = chance.choice([Map, Map, Batched, WithGenerator, Generated, Mapped])
        stream, ranks = issubclass(kind, Generated), chance.choice([1, 1, 2])
        workers = chance.choice([0, 0, "isolate", 1, 2, 3])
        arguments = {"batch_size": chance.randint(1, 5), "drop_last": chance.random() < 0.3}
        if workers not in (0, "isolate"):
            arguments |= {
                "num_workers": workers,
                "persistent_workers": chance.random() < 0.4,
                "prefetch_factor": chance.randint(1, 3),
                "in_order": chance.random() < 0.85,
            }
        sampler = chance.choice(SHARED_OUT if ranks > 1 else sorted(SAMPLERS))
        case = cls(
            kind=kind,
            length=2 * chance.randint(12, 16),
            sampler="sequential" if stream else sampler,
            ranks=ranks,
            rank=chance.randrange(ranks),
            arguments=arguments,
            options={
                "isolate": workers == "isolate",
                "on_error": chance.choice(["auto", "replace", "skip"]),
                "max_bad": None,
            },
            stop=chance.randint(0, 14),
        )
        survivable = set(PASSING + LASTING) - ({"segv", "kill"} if workers == 0 else set())
        lasting = {Generated: ["none"], Mapped: ["none", "exception"]}.get(kind, LASTING)
        indices = chance.sample(range(case.length), 4)
        for faults, kinds in ((case.passing, PASSING), (case.lasting, lasting)):
            for _ in range(chance.choice([0, 1, 2])):
                faults.append((chance.choice([k for k in kinds if k in survivable]), indices.pop()))
        return case

    @property
    def stream(self):
        return issubclass(self.kind, Generated)

    @property
    def in_order(self):
        return self.arguments.get("in_order", True)

    def loader(self, folder=None, passing=True):
        """Ours, with faults that are tallied in `folder`; without one, torch's on clean data."""
        arguments = self.arguments | SAMPLERS[self.sampler](self)
        if folder is None:
            return data.DataLoader(self.kind(self, []), **arguments)
        folder.mkdir()
        troubles = [Trouble(fault, (i,), 1, folder) for fault, i in self.passing if passing]
        for fault, index in self.lasting:
            (folder / f"{index}.png").write_text("no image")
            troubles.append(Trouble(fault, (index,), None, folder))
        options = self.options | {"quarantine_dir": folder / "q"}
        return robustload.DataLoader(self.kind(self, troubles), **arguments, **options)

    def steps(self, loader):
        """Each batch with what the loop then draws, and `None` at the end of each epoch."""
        # A stream in the main process cannot be replayed if the loop shares its generators.
        loop_draws = not self.stream or "num_workers" in self.arguments
        for _ in range(EPOCHS):
            for batch in loader:
                if isinstance(loader, robustload.DataLoader) and not self.stream:
                    assert list(map(int, loader.last_batch.indices)) == batch[1].tolist()
                yield batch, support.noise() if loop_draws else 0
            yield None


def first_epoch(steps):
    return [step[0][1].tolist() for step in itertools.takewhile(bool, steps)]


def flat(batches):
    return sorted(itertools.chain(*batches))


def through_a_file(state):
    torch.save(state, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def check_against_torch(case, ours, theirs, faults):
    bad = {index for _, index in case.lasting}
    assert {fault.action for fault in faults} <= {"retried", "replaced", "skipped"}
    if not bad and case.in_order:
        return assert_same(ours, theirs)
    got, wanted = first_epoch(ours), first_epoch(theirs)
    assert bad.isdisjoint(flat(got))
    if case.ranks > 1:
        assert len(got) == len(wanted)
    if case.stream:
        if not case.arguments["drop_last"]:
            assert set(flat(got)) == set(flat(wanted)) - bad
        return None
    lost = [fault for fault in faults if fault.epoch == 0 and fault.action != "retried"]
    assert {int(fault.index) for fault in lost} <= bad
    # A sampler that draws as it goes shares its generator with the loop, which skips a lost batch.
    if case.sampler != "parts" or not case.arguments["drop_last"]:
        substitutes = [int(fault.substitute) for fault in lost if fault.action == "replaced"]
        assert flat([*got, [int(fault.index) for fault in lost]]) == flat([*wanted, substitutes])
    return None


def check_records(quarantine, faults):
    """Each lost sample has a record, and no other has."""
    records = [*support.records(quarantine, "entries"), *support.records(quarantine, "samples")]
    crashes = support.records(quarantine, "crashes")
    records += [crash for crash in crashes if crash["action"] in ("replaced", "skipped")]
    lost = {int(fault.index) for fault in faults if fault.action != "retried"}
    assert {record["index"] for record in records} == lost


def check_resuming(case, unbroken, tmp_path):
    seed_all(1)
    loader = case.loader(tmp_path / "broken off")
    before = list(itertools.islice(case.steps(loader), min(case.stop, len(unbroken) - 1)))
    state = through_a_file(loader.state_dict())
    del loader
    seed_all(2)
    # The spare is loaded again in a probe, which writes nothing. So no fault would pass there.
    spares = {
        mark.get("spare", {}).get("index") for mark in (state["position"] or {}).get("marks", ())
    }
    case.passing = [one for one in case.passing if case.stream or one[1] not in spares]
    resumed = case.loader(tmp_path / "resumed", passing=case.stop % 2)
    resumed.load_state_dict(state)
    after = list(itertools.islice(case.steps(resumed), len(unbroken) - len(before)))
    if case.in_order:
        assert_same(before + after, unbroken)
    elif not case.lasting and (case.sampler != "parts" or not case.arguments["drop_last"]):
        assert flat(first_epoch(before + after)) == flat(first_epoch(unbroken))


def test_any_program_gives_torchs_batches_and_resumes_exactly(model_seed, tmp_path, monkeypatch):
    case = Case.draw(model_seed)
    print(case)
    monkeypatch.setenv("WORLD_SIZE", str(case.ranks))
    monkeypatch.setenv("RANK", str(case.rank))
    seed_all(1)
    theirs = list(case.steps(case.loader()))
    seed_all(1)
    loader = case.loader(tmp_path / "unbroken")
    ours = list(case.steps(loader))
    check_against_torch(case, ours, theirs, loader.faults)
    check_records(tmp_path / "unbroken" / "q", loader.faults)
    del loader
    check_resuming(case, ours, tmp_path)


class Formed(Map):
    """The input is the sample's number, and so is the output of a model that passes it on."""

    def __getitem__(self, index):
        if super().__getitem__(index) is None:
            return None
        rest = {"labelled": [index % 2 + 50], "named": [f"{index}.png"], "dummy": [0], "bare": []}
        return [torch.tensor([float(index)] * 2), *rest[self.case.form]]


def test_no_output_of_a_fixed_order_is_filed_under_another_sample(
    model_seed, tmp_path, monkeypatch
):
    case, chance = Case.draw(model_seed), random.Random(-model_seed)
    case.kind, case.ranks, case.rank, case.sampler = Formed, 1, 0, chance.choice(FIXED)
    case.form, trains = chance.choice(["labelled", "named", "dummy", "bare"]), chance.random() < 0.5
    case.options["on_error"], case.arguments["in_order"] = "auto", True
    case.lasting = case.lasting or [("exception", chance.choice(range(case.length)))]
    print(case, case.form, trains)
    monkeypatch.setattr(setting, "has_shuffled", False)
    order = [int(number) for batch in case.loader() for number in batch[0][:, 0]]
    bad = {index for _, index in case.lasting}.intersection(order)
    loader, batches = case.loader(tmp_path / "run"), []
    stops = bad and case.form != "named" and not (case.form == "labelled" and trains)
    with (
        torch.set_grad_enabled(trains),
        pytest.raises(Exception, match="gather") if stops else nullcontext(),
    ):
        batches.extend(loader)
    outputs = [int(number) for batch in batches for number in batch[0][:, 0]]
    if case.form == "named":
        assert [f"{number}.png" for number in outputs] == [n for one in batches for n in one[1]]
        assert outputs == [index for index in order if index not in bad]
    else:
        assert all(got == index or index in bad for got, index in zip(outputs, order, strict=False))
        assert bad.isdisjoint(outputs)
        assert stops or len(outputs) == len(order)
    if not stops:
        rows = loader.gather(batch[0][:, 0] for batch in batches)
        assert rows.ok.nonzero().flatten().tolist() == sorted(set(order) - bad)
        assert rows.values[rows.ok].tolist() == sorted(set(order) - bad)


def test_a_resume_on_other_workers_and_ranks_gives_each_sample_once(
    model_seed, tmp_path, monkeypatch
):
    case, chance = Case.draw(model_seed), random.Random(-model_seed)
    case.kind, case.sampler = chance.choice([Map, Batched]), chance.choice(SHARED_OUT)
    case.lasting = [("exception", index) for _, index in case.lasting]
    case.options["on_error"], size = "replace", case.arguments["batch_size"]
    state, own = None, []
    for part, steps in enumerate([chance.randint(0, 2), chance.randint(0, 1), None]):
        case.ranks, workers = chance.randint(1, 3), chance.choice([0, 0, 1, 2])
        case.arguments = {"batch_size": min(size, 2), "num_workers": workers}
        case.options["isolate"], states = False, []
        for rank in range(case.ranks):
            case.rank = rank
            print(case)
            monkeypatch.setenv("WORLD_SIZE", str(case.ranks))
            monkeypatch.setenv("RANK", str(case.rank))
            loader = case.loader(tmp_path / f"{part}-{case.rank}", passing=bool(workers))
            if state is not None:
                loader.load_state_dict(state)
            for batch in itertools.islice(loader, steps):
                pairs = zip(batch[1].tolist(), loader.last_batch.repeats, strict=True)
                own += [index for index, is_repeat in pairs if not is_repeat]
            states.append(through_a_file(loader.state_dict()))
        state = chance.choice(states)
    good = set(range(case.length)) - {index for _, index in case.lasting}
    assert set(own) == good
    assert len(own) - len(good) < case.ranks  # the sampler's padding
