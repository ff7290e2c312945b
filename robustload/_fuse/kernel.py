"""The loops over pixels. This script prints the symbol of `_run`, and then its LLVM assembly.

`_resize` is Pillow's resampling of 8-bit images: weights with 22 fractional bits, and a pass along
each axis whose result is rounded to 8 bits. `_look_up` sends pixels through a table. Each takes the
address of its arguments, which are 64-bit integers. Neither allocates, so the compiled code needs
nothing of Python or numba.
"""

# mypy: allow-untyped-decorators
from typing import Any

import numba
from llvmlite import ir
from numba import int32, int64, uint8, uint16, uint32, uint64
from numba.core import cgutils
from numba.extending import intrinsic

_BITS = 22
_LANES = 32
"""The bytes that are resampled at once."""
_function = numba.njit(error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True)


@intrinsic
def _at(_: Any, address: Any, kind: Any) -> Any:
    """The memory at an address, as an array of `kind`."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], context.get_value_type(signature.return_type))

    return numba.types.CPointer(kind.instance_type)(int64, kind), emit


@intrinsic
def _blend(_: Any, out: Any, lines: Any, offset: Any, taps: Any, mask: Any) -> Any:
    """Write to `out` the weighted sum of `_LANES` bytes at `offset` in each of some lines.

    `lines` lists the addresses of all lines. `taps` has the first line to take, their number and
    their weights. Every four bytes of the sum are masked. LLVM's own vectoriser would keep the sums
    in memory, so the vectors are spelt out.
    """
    byte, word, long = ir.IntType(8), ir.IntType(32), ir.IntType(64)
    narrow, wide = ir.VectorType(byte, _LANES), ir.VectorType(word, _LANES)

    def emit(context: Any, b: Any, signature: Any, arguments: Any) -> None:
        out, lines, offset, taps, mask = arguments

        def item(address: Any, kind: Any, index: Any) -> Any:
            return b.load(b.gep(b.inttoptr(address, kind.as_pointer()), [index]))

        def spread(value: Any, lanes: int = _LANES) -> Any:
            zeros = ir.VectorType(word, lanes)(None)
            return b.shuffle_vector(b.insert_element(zeros, value, word(0)), zeros, zeros)

        first, count = (b.sext(item(taps, word, long(n)), long) for n in (0, 1))
        total = cgutils.alloca_once_value(b, spread(word(1 << _BITS - 1)))
        with cgutils.for_range(b, count) as tap:
            address = b.add(item(lines, long, b.add(first, tap.index)), offset)
            pixels = b.zext(b.load(b.inttoptr(address, narrow.as_pointer()), align=1), wide)
            weight = spread(item(taps, word, b.add(tap.index, long(2))))
            b.store(b.add(b.load(total), b.mul(pixels, weight)), total)
        value = b.ashr(b.load(total), spread(word(_BITS)))
        for beyond, limit in (("<", spread(word(0))), (">", spread(word(255)))):
            value = b.select(b.icmp_signed(beyond, value, limit), limit, value)
        kept = b.bitcast(spread(b.trunc(mask, word), _LANES // 4), narrow)
        b.store(b.and_(b.trunc(value, narrow), kept), b.inttoptr(out, narrow.as_pointer()), align=1)

    return numba.void(int64, int64, int64, int64, int64), emit


@_function
def _filter(x: float, radius: int) -> float:
    """Bilinear has the radius 1, and bicubic 2."""
    x = abs(x)
    if x >= radius:
        return 0.0
    if radius == 1:
        return 1.0 - x
    return (1.5 * x - 2.5) * x * x + 1 if x < 1 else (((x - 5) * x + 8) * x - 4) * -0.5


@_function
def _weigh(axis: Any, radius: int, taps: int, pitch: int) -> tuple[int, int]:
    """Write the taps of each output pixel along an axis, `pitch` bytes apart. Gives the lowest
    line that they take, and the one after the highest."""
    start, step, length, resized = axis[0], axis[1], axis[2], axis[3]
    scale = length / resized
    support, inverse = radius * max(scale, 1.0), 1.0 / max(scale, 1.0)
    low, high = 2**31, 0
    for n in range(axis[6]):
        center = (axis[4] + n * axis[5] + 0.5) * scale
        first = max(int(center - support + 0.5), 0)
        count = min(int(center + support + 0.5), length) - first
        total = 0.0
        for k in range(count):
            total += _filter((k + first - center + 0.5) * inverse, radius)
        out = _at(taps + n * pitch, int32)
        for k in range(count):
            weight = _filter((k + first - center + 0.5) * inverse, radius) / total
            rounded = int(weight * (1 << _BITS) + (-0.5 if weight < 0 else 0.5))
            out[2 + (k if step > 0 else count - 1 - k)] = rounded
        line = start + first if step > 0 else start - first - count + 1
        out[0], out[1] = line, count
        low, high = min(low, line), max(high, line + count)
    return low, high


@_function
def _vertical(rows: int, out: int, height: int, start: int, stop: int, taps: Any) -> None:
    """Make bytes `start` to `stop`, which are at least `_LANES`, of `height` rows."""
    address, pitch, mask = taps
    for y in range(height):
        for chunk in range((stop - start + _LANES - 1) // _LANES):
            x = min(start + chunk * _LANES, stop - _LANES)
            _blend(_at(out, int64)[y] + x, rows, x, address + y * pitch, mask)


@numba.njit(inline="always")
def _in_strips(kind: Any, many: int, rows: int, out: int, area: Any, taps: Any, free: int) -> None:
    """Turn `many` rows at a time on their side, so that each column is a line to blend."""
    (height, width, left, right), (address, pitch, mask) = area, taps
    lines, turned = free - 8 * left, free + 8 * (right - left)
    blended = turned + _LANES * (right - left)
    for x in range(left, right):
        _at(lines, int64)[x] = turned + _LANES * (x - left)
    for top in range(0, height, many):
        count = min(many, height - top)
        for y in range(count):
            row = _at(_at(rows, int64)[top + y], kind)
            for x in range(right - left):
                _at(turned, kind)[x * many + y] = row[left + x]
        for x in range(width):
            _blend(blended + x * _LANES, lines, 0, address + x * pitch, mask)
        for y in range(count):
            row = _at(_at(out, int64)[top + y], kind)
            for x in range(width):
                row[x] = _at(blended, kind)[x * many + y]


@_function
def _horizontal(pixel: int, rows: int, out: int, area: Any, taps: Any, free: int) -> None:
    if pixel == 1:
        _in_strips(uint8, _LANES, rows, out, area, taps, free)
    else:
        _in_strips(uint32, _LANES // 4, rows, out, area, taps, free)


@_function
def _resize(arguments: int) -> None:
    """`pixels.resized` says what the arguments are."""
    a, across, down = _at(arguments, int64), _at(arguments + 64, int64), _at(arguments + 120, int64)
    rows, out, pixel, radius, vertical_first, free = a[0], a[1], a[2], a[3], a[4], a[5]
    width, height = across[6], down[6]
    mask = 0xFFFFFFFF if pixel == 1 else 0xFFFFFF  # Pillow clears the fourth byte of RGB
    x_taps, y_taps = (free, a[6], mask), (free + width * a[6], a[7], mask)
    left, right = _weigh(across, radius, x_taps[0], x_taps[1])
    top, bottom = _weigh(down, radius, y_taps[0], y_taps[1])
    if vertical_first:  # take at least one whole vector of the source's rows
        right = max(right, _LANES // pixel)
        left = min(left, right - _LANES // pixel)
    count, start, size = (
        (height, left, right - left) if vertical_first else (bottom - top, 0, width)
    )
    between = y_taps[0] + height * y_taps[1]
    for y in range(count):
        _at(between, int64)[y] = between + 8 * count + (y * size - start) * pixel
    free, area = between + count * (8 + size * pixel) + 63 & -64, (count, width, left, right)
    if vertical_first:
        _vertical(rows, between, height, left * pixel, right * pixel, y_taps)
        _horizontal(pixel, between, out, area, x_taps, free)
    else:
        _horizontal(pixel, rows + 8 * top, between, area, x_taps, free)
        _vertical(between - 8 * top, out, height, 0, width * pixel, y_taps)


@_function
def _through_table(kind: Any, a: Any) -> None:
    rows, origin, table, out = a[1], a[2], _at(a[3], kind), _at(a[4], kind)
    channels, height, width = a[5], a[6], a[7]
    from_c, from_y, from_x, to_c, to_y, to_x = a[8], a[9], a[10], a[11], a[12], a[13]
    for y in range(height):
        row = _at(origin + (_at(rows, int64)[y * from_y] if rows else y * from_y), uint8)
        for c in range(channels):
            source, entries, target = c * from_c, c * 256, c * to_c + y * to_y
            for x in range(width):
                out[target + x * to_x] = table[entries + row[source + x * from_x]]


@_function
def _look_up(arguments: int) -> None:
    """`pixels.look_up` says what the arguments are."""
    a = _at(arguments, int64)
    if a[0] == 4:
        _through_table(uint32, a)
    elif a[0] == 1:
        _through_table(uint8, a)
    elif a[0] == 2:
        _through_table(uint16, a)
    else:
        _through_table(uint64, a)


@_function
def _run(task: int, arguments: int) -> None:
    if task == 0:
        _resize(arguments)
    else:
        _look_up(arguments)


if __name__ == "__main__":
    _run.compile(types := (int64, int64))
    print(_run.overloads[types].fndesc.mangled_name, _run.inspect_llvm(types), sep="\n")
