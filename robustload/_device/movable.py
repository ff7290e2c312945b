"""Find the parts of a batch that go to a device: tensors, and objects that move themselves.

This walk goes further than `_tree`'s. Like torch's pinning, it reads every kind of mapping and
sequence, and it also looks among the attributes of an object that can be pinned but not moved.
"""

import array
import copy
import dataclasses
from collections import UserString
from collections.abc import Callable, Iterable, Mapping, MutableSequence, Sequence
from typing import Any

import torch
from torch.nn.utils.rnn import PackedSequence

from robustload import _torch, _tree
from robustload._user.attributes import own_attributes

_PLAIN = {str, bytes, int, float, bool, type(None)}
_HOLD_NO_OBJECTS = (str, bytes, bytearray, memoryview, range, array.array, UserString)


def pins_itself(node: Any) -> bool:
    """Asks the class, since a mapping may answer for any attribute."""
    return hasattr(type(node), "pin_memory")


def has_to(node: Any) -> bool:
    return callable(getattr(node, "to", None))


def map_parts(
    change: Callable[[Any], Any],
    node: Any,
    whole: Callable[[Any], bool] | None = None,
    depth: int = _tree.DEPTH,
) -> Any:
    """`node` with its parts changed, in copies of its containers. What `whole` accepts is a part
    too, whatever it holds."""
    if type(node) in _PLAIN:
        return node
    children = None if not depth or (whole and whole(node)) else _children(node)
    if children is None:
        return change(node)
    changes = {}
    for key, child in children:
        if (changed := map_parts(change, child, whole, depth - 1)) is not child:
            changes[key] = changed
    return _replaced(node, changes) if changes else node


def _children(node: Any) -> Iterable[tuple[Any, Any]] | None:
    if isinstance(node, PackedSequence):
        return [item for item in node._asdict().items() if item[0] != "batch_sizes"]
    if pins_itself(node) and hasattr(type(node), "to"):  # a tensor, a TensorDict, a PyG batch
        return None
    if (children := _tree.children_of(node, Mapping)) is not None:
        return children
    if has_to(node) or isinstance(node, _HOLD_NO_OBJECTS):
        return None
    if isinstance(node, Sequence):
        return enumerate(node)
    return own_attributes(node).items() if pins_itself(node) else None


def _replaced(node: Any, changes: dict[Any, Any]) -> Any:
    other_sequence = isinstance(node, Sequence) and not isinstance(node, tuple | list)
    if not other_sequence or dataclasses.is_dataclass(node):
        return _tree.replaced(node, changes)
    items = [changes.get(position, item) for position, item in enumerate(node)]
    try:
        if not isinstance(node, MutableSequence):
            return type(node)(items)
        clone = copy.copy(node)
        for position, item in changes.items():
            clone[position] = item
        return clone
    except TypeError:  # torch's pinning also falls back on a list
        return items


def is_dense(part: Any) -> bool:
    """An ordinary tensor on the CPU, or one of a subclass that only adds attributes and methods."""
    return (
        isinstance(part, torch.Tensor)
        and type(part).__torch_dispatch__ is torch.Tensor.__torch_dispatch__
        and part.is_cpu
        and part.layout is torch.strided
        and not (part.requires_grad or part.is_nested or part.is_quantized)
    )


def is_jagged(part: Any) -> bool:
    """A nested tensor on the CPU that is made of dense values, offsets and perhaps lengths."""
    return (
        isinstance(part, torch.Tensor)
        and part.layout is torch.jagged
        and part.is_cpu
        and not part.requires_grad
    )


def map_dense(change: Callable[[torch.Tensor], torch.Tensor], tensor: torch.Tensor) -> torch.Tensor:
    """A dense tensor with other memory, and with its class and attributes."""
    if type(tensor) is torch.Tensor:
        changed = change(tensor)
    else:
        changed = change(tensor.as_subclass(torch.Tensor)).as_subclass(type(tensor))
    vars(changed).update(vars(tensor))
    return changed


def map_jagged(
    change: Callable[[torch.Tensor], torch.Tensor], tensor: Any, shared: dict[Any, torch.Tensor]
) -> torch.Tensor:
    """A jagged tensor with other memory. Two such tensors fit together only while they have the
    same offsets object, so `shared` keeps what has become of a batch's offsets and lengths."""
    offsets, lengths = tensor.offsets(), tensor.lengths()
    for index in (offsets, lengths):
        if index is not None and index not in shared:
            shared[index] = change(index)
    return _torch.jagged_like(tensor, change(tensor.values()), shared[offsets], shared.get(lengths))
