import pytest

from robustload._faults import trace


@pytest.fixture
def repairs(monkeypatch):
    """The message of each repair that is made with no loader listening."""
    messages = []
    monkeypatch.setattr(trace, "repaired", lambda message, *details: messages.append(message))
    return messages
