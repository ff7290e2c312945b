import pytest
from images_support import Listener

from robustload._faults import trace


@pytest.fixture
def listener(monkeypatch):
    monkeypatch.setattr(trace.current, "listener", Listener())
    return trace.current.listener
