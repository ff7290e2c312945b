import pytest
from support.images import Listener

from robustload._faults import trace


@pytest.fixture
def listener(monkeypatch):
    monkeypatch.setattr(trace.current, "context", Listener())
    return trace.current.context
