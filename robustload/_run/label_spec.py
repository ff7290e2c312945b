"""A label spec from its text, as in `Mask([0, 255])` or `{1: Classes(10)}`.

The text is parsed and never run. It may hold the five specs, `range`, torch's dtypes and literals.
"""

import ast
from importlib import import_module
from typing import Any

_SPECS = ("Classes", "Mask", "Binary", "Values", "Boxes")
_USAGE = (
    f"write one of {', '.join(_SPECS)} as in Python, with plain values: 'Classes(10)', "
    "'Mask([0, 255])' or '{1: Binary()}'"
)


def parse(text: str) -> Any:
    """Raises `ValueError`, or the spec's own `TypeError`."""
    try:
        spec = _value(ast.parse(text.strip(), mode="eval").body)
    except (SyntaxError, RecursionError, MemoryError):
        raise ValueError(f"{text!r} is no Python; {_USAGE}") from None
    specs = spec.values() if isinstance(spec, dict) and spec else [spec]
    if not all(type(one).__name__ in _SPECS for one in specs):
        raise ValueError(f"{text!r} is no label spec; {_USAGE}")
    return spec


def _value(node: ast.expr | None) -> Any:
    match node:
        case ast.Call(function, arguments, keywords):
            name = ast.unparse(function).removeprefix("robustload.")
            if name in (*_SPECS, "range"):
                make = range if name == "range" else getattr(import_module("robustload"), name)
                named = {str(one.arg): _value(one.value) for one in keywords}
                return make(*map(_value, arguments), **named)
        case ast.Dict(keys, values):
            return dict(zip(map(_value, keys), map(_value, values), strict=True))
        case ast.Attribute(ast.Name("torch"), name):
            import torch

            if isinstance(dtype := vars(torch).get(name), torch.dtype):
                return dtype
        case ast.Constant() | ast.UnaryOp():
            return ast.literal_eval(node)
        case ast.List(items) | ast.Tuple(items):
            return (list if isinstance(node, ast.List) else tuple)(map(_value, items))
    raise ValueError(f"{ast.unparse(node) if node else '**'} cannot be part of a spec; {_USAGE}")
