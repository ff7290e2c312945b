import gc

import pytest
from support import loader as loader_support


@pytest.fixture(autouse=True)
def _no_workers_from_earlier_tests(request):
    """An iterator that a traceback kept has workers and a summary to log when it is collected."""
    if "caplog" in request.fixturenames or loader_support.workers_alive():
        gc.collect()
