"""The `state_dict` of a user's dataset, sampler or iterator."""

import copy
import inspect
import pickle
from typing import Any


def is_stateful(thing: Any) -> bool:
    """It has `load_state_dict`, and a `state_dict` that needs no arguments.

    A Hugging Face stream does not count, and is replayed instead: its state leaves out its shuffle
    buffer and, once loaded, makes every later epoch start from that place.
    """
    if not callable(getattr(thing, "load_state_dict", None)):
        return False
    if any(kind.__module__ == "datasets.iterable_dataset" for kind in type(thing).__mro__):
        return False
    try:
        inspect.signature(thing.state_dict).bind()
    except (AttributeError, TypeError, ValueError):
        return False
    return True


def gives_state(thing: Any) -> bool:
    """The same, and the call works. torch never makes it, so it must not stop a clean run."""
    try:
        return is_stateful(thing) and thing.state_dict() is not None
    except Exception:
        return False


def can_be_tracked(thing: Any, *, sent: bool) -> bool:
    """It gives a state that can be copied and, if that is to be `sent`, pickled."""
    if not gives_state(thing):
        return False
    try:
        state = state_of(thing)
        if sent:
            pickle.dumps(state)
    except Exception:
        return False
    return True


def state_of(thing: Any) -> Any:
    return copy.deepcopy(thing.state_dict())


def load(thing: Any, state: Any) -> None:
    thing.load_state_dict(copy.deepcopy(state))
