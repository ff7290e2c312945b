"""A stream's lost samples that have no file are recorded in the quarantine directory."""

import pytest
from support.loader import records
from torch.utils.data import IterableDataset, get_worker_info

from robustload import DataLoader

pytestmark = pytest.mark.slow


class Numbers(IterableDataset):
    """In each worker, position 1 raises, position 3 is `None` and position 5 is not finite."""

    def __iter__(self):
        first = 10.0 * get_worker_info().id
        odd = {3: None, 5: float("nan")}
        return map(lambda n: odd.get(n, first + 1 / (n - 1)), range(8))  # noqa: C417


def test_each_workers_losses_get_records_of_their_own_once(tmp_path):
    loader = DataLoader(Numbers(), 2, num_workers=2, quarantine_dir=tmp_path, check_finite=True)
    assert [sum(map(len, loader)) for _ in range(2)] == [10, 10]
    found = sorted((record["index"], record["cause"]) for record in records(tmp_path, "samples"))
    assert found == sorted(2 * [(1, "exception"), (3, "none"), (5, "non-finite")])
    assert records(tmp_path, "entries") == []
