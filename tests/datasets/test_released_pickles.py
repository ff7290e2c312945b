import pickle
from pathlib import Path

import torch
from support.stored_datasets import build, write_files

FIXTURE = Path(__file__).parents[1] / "fixtures" / "datasets-0.1.0.pickle"


def test_datasets_and_specs_pickled_by_the_release_work_as_new_ones_do(tmp_path, monkeypatch):
    write_files(tmp_path)
    monkeypatch.chdir(tmp_path)
    (stored, stored_specs), (fresh, specs) = pickle.loads(FIXTURE.read_bytes()), build()
    assert stored_specs == specs
    assert stored_specs[0]("b") == 1
    assert stored.keys() == fresh.keys()
    for name, dataset in stored.items():
        assert (dataset.classes, dataset.labels) == (fresh[name].classes, fresh[name].labels)
        assert len(dataset) == len(fresh[name]) > 1
        for index in range(len(dataset)):
            torch.testing.assert_close(dataset[index], fresh[name][index], rtol=0, atol=0)
            assert dataset.sample_path(index)
