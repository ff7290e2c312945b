"""Ray Train with two workers, on a local cluster."""

import json
import os
import tempfile
import warnings

import pytest
import ray
import ray.train.torch
import torch
from support.frameworks import BAD, BOTH_LOST, GOOD, flat, lost, numbers, tiny_model, train
from support.loader import records

import robustload
from robustload import DataLoader, Fault
from robustload.integrations.ray import prepare_data_loader

pytestmark = pytest.mark.skipif(
    os.environ.get("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER") != "0",
    reason="needs the loopback settings that test_frameworks.py gives it",
)


@pytest.fixture
def cluster():
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as short:  # for socket paths
        ray.init(num_cpus=2, include_dashboard=False, object_store_memory=2**27, _temp_dir=short)
        yield
        ray.shutdown()


def test_a_fit_survives_and_a_stripped_loader_gives_one_warning(faulty, folder, cluster):
    quarantine = folder / "quarantine"

    def on_each_worker():
        model = ray.train.torch.prepare_model(tiny_model())
        loader = DataLoader(faulty, 4, shuffle=True, num_workers=1, quarantine_dir=quarantine)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            prepared = prepare_data_loader(loader)
            found = {"seen": train(prepared, model), "shard": list(prepared.sampler)}
            sharded = DataLoader(faulty, 4, sampler=prepared.sampler, isolate=True)
            found["sharded by the user"] = train(
                ray.train.torch.prepare_data_loader(sharded), model
            )
            found["sharded, then ours"] = train(prepare_data_loader(sharded), model)
            with robustload.install(isolate=True):
                plain = torch.utils.data.DataLoader(faulty, 4, shuffle=True)
                wrapped = ray.train.torch.prepare_data_loader(plain)
                found["installed"] = [
                    numbers(batch) == list(plain.last_batch.indices) for batch in wrapped
                ]
            found["warnings before"] = [str(one.message) for one in caught]
            for _ in range(2):
                ray.train.torch.prepare_data_loader(loader)
        found["warnings"] = [str(one.message) for one in caught]
        found["faults"] = [vars(fault) for fault in loader.faults]
        (folder / f"rank-{torch.distributed.get_rank()}.json").write_text(json.dumps(found))

    ray.train.torch.TorchTrainer(
        on_each_worker,
        scaling_config=ray.train.ScalingConfig(num_workers=2),
        run_config=ray.train.RunConfig(storage_path=str(folder / "results")),
    ).fit()

    ranks = [json.loads((folder / f"rank-{rank}.json").read_text()) for rank in range(2)]
    for rank, found in enumerate(ranks):
        for way in ("seen", "sharded by the user", "sharded, then ours"):
            assert [len(batch) for batch in found[way]] == [4] * 4
            assert set(flat(found[way])) == set(found["shard"]) - BAD
        assert found["installed"] == [True] * 4
        assert all(fault["rank"] == rank for fault in found["faults"])
        assert not [text for text in found["warnings before"] if "plain torch" in text]
        (message,) = [text for text in found["warnings"] if "plain torch" in text]
        assert "from robustload.integrations.ray import prepare_data_loader" in message
    assert set(flat(flat(found["seen"] for found in ranks))) == GOOD
    assert lost(Fault(**fault) for found in ranks for fault in found["faults"]) == BOTH_LOST
    assert {report["signal"] for report in records(quarantine, "crashes")} == {"SIGSEGV"}
