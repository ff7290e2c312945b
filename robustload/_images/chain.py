"""Try an image's decoders in order, and deliver the first result that can be trusted.

Every decoder's output is held against the header, and everything after the stored samples is done
once, outside the decoders, so the result does not depend on which of them answered.
"""

from robustload._faults import trace
from robustload._faults.types import DecodeError
from robustload._images import decoders, sniff
from robustload._images.color import expand
from robustload._images.source import Source, load, refusal
from robustload._images.types import (
    Array,
    Damaged,
    Data,
    Decoded,
    Header,
    Truncated,
    Unavailable,
    Unsupported,
)

MAX_PIXELS = 2**30
EAGER = 1 << 25
"""Bytes of a file that are read before its header has passed the limit."""
_MOST_RETRIED = 1 << 26
"""Pixels up to which the other decoders are still tried on a file that is proven damaged."""

# glibc gives freed memory back to the system, to be faulted in again for the next image, until it
# has seen one larger block freed. This one is never touched, and saves a quarter of a PNG's time.
bytes(1 << 24)


def decode(
    source: Source,
    *,
    raw: bool = False,
    allow_truncated: bool = False,
    max_pixels: int | None = MAX_PIXELS,
    decoder: str | None = None,
) -> Decoded:
    """The first image of a file, at its stored depth and not rotated.

    A palette gives colours, a transparent colour gives alpha, CMYK gives RGB and fewer than 8 bits
    are scaled to 8. With `raw` none of that is done: the pixels are indices into `header.palette`,
    levels up to `header.peak` or amounts of ink, and `color.expand` does the rest.
    `decoder` runs that one alone, banned or not.
    """
    header, data, path = admit(*load(source, EAGER), max_pixels)
    decoded = run(header, data, path, allow_truncated=allow_truncated, only=decoder)
    if not raw:
        decoded.pixels = expand(decoded.pixels, header)
    return decoded


def decoders_for(source: Source) -> list[str]:
    """The names of the decoders that suit a file, in the order in which they are tried."""
    return decoders.suited(sniff.read_header(source))


def admit(data: Data, path: str | None, max_pixels: int | None) -> tuple[Header, bytes, str | None]:
    """The header, bytes and path of an image that is within the limit."""
    header, data = sniff.parse(data, path)
    check_size(header, path, max_pixels)
    vast = header.canvas and header.width * header.height > max(len(data) << 12, 1 << 24)
    if vast and max_pixels is not None:
        raise refusal(
            path,
            f"its header claims {header.width}×{header.height} pixels, far more than its "
            f"{len(data):,} bytes can fill, so it may be truncated or damaged. "
            "If the image is real, pass max_pixels=None to robustload.read_image",
        )
    return header, data[:], path


def check_size(header: Header, path: str | None, max_pixels: int | None, pages: int = 1) -> None:
    """Refuse an image, or a stack of `pages` like that image, which is above the limit."""
    claimed = max(header.width * header.height, header.tile) * ((header.samples * pages + 3) // 4)
    if max_pixels is not None and claimed > max_pixels:
        raise refusal(
            path,
            f"its header claims {header.width}×{header.height} pixels, which with its tiles and "
            f"bands count as {claimed:,}, above the limit of {max_pixels:,}. "
            f"If the image is real, pass max_pixels={claimed} to robustload.read_image",
        )


def run(
    header: Header,
    data: bytes,
    path: str | None,
    shrink: int = 1,
    allow_truncated: bool = False,
    only: str | None = None,
) -> Decoded:
    """The stored samples, at full size or with the size divided by `shrink`."""
    names = decoders.suited(header)
    if only is not None and only not in names:
        raise refusal(path, f"{only} is no decoder for this {header.format}; try {names}")
    names, banned = (names, trace.banned(path)) if only is None else ([only], frozenset())
    proof: Damaged | None = None
    if header.extent > len(data):
        proof = Truncated(len(data) / header.extent)
    outcomes: dict[str, Exception] = {}
    shared: Truncated | None = None
    for name in names:
        if name in banned:
            outcomes[name] = Unsupported("skipped: it crashed or hung on this file")
        elif shared:
            outcomes[name] = shared
        elif proof is None or header.width * header.height <= _MOST_RETRIED:
            outcome = _try_decoder(name, header, data, path, shrink, False)
            if not isinstance(outcome, Exception):
                if proof is None:
                    return Decoded(outcome, header, name, path)
                outcome = Exception("gave pixels without noticing")
            outcomes[name] = outcome
            if isinstance(outcome, Damaged):
                proof = proof or outcome
            if isinstance(outcome, Truncated) and header.format in decoders.CHECKED_ALIKE:
                shared = outcome
    if allow_truncated and isinstance(proof, Truncated):
        for name in (name for name in names if name not in banned):
            outcome = _try_decoder(name, header, data, path, shrink, True)
            if not isinstance(outcome, Exception):
                message = f"this {header.format} is {proof}; the missing pixels were filled in"
                trace.repaired(message, path, kind="error", cause="truncated")
                return Decoded(outcome, header, name, path)
    error = _failure(header, path, proof, outcomes, allow_truncated)
    if only is not None and not proof:  # another decoder may read the file
        error._damaged = False
    raise error


def _try_decoder(
    name: str, header: Header, data: bytes, path: str | None, shrink: int, partial: bool
) -> Array | Exception:
    trace.reading(path, name)
    try:
        decoder = decoders.load(name, header.format)
        if isinstance(decoder, str):
            return Unavailable(decoder)
        return _checked(decoder(data, header, shrink, partial), header, shrink)
    except MemoryError:
        raise
    except (ImportError, NotImplementedError) as error:
        return Unavailable(error)
    except Exception as error:
        return error.with_traceback(None)
    finally:
        trace.reading(path, None)


def _checked(pixels: Array, header: Header, shrink: int) -> Array:
    if pixels.ndim == 2:
        pixels = pixels[:, :, None]
    sizes = (header.height, header.width), (-(-header.height // shrink), -(-header.width // shrink))
    fits, dtype = pixels.shape[:2] in sizes and pixels.shape[2:] == (header.samples,), pixels.dtype
    if not fits or dtype.kind != header.kind or dtype.itemsize * 8 < header.depth:
        raise Unsupported(f"gave {dtype} of shape {pixels.shape}, which the header contradicts")
    if dtype.char in "qQ":  # numpy has two types of 64-bit integer, and torch takes only one.
        pixels = pixels.view(dtype.str)
    return pixels if dtype.isnative else pixels.astype(dtype.newbyteorder("="))


def _failure(
    header: Header,
    path: str | None,
    proof: Damaged | None,
    outcomes: dict[str, Exception],
    allow_truncated: bool,
) -> DecodeError:
    required = [outcome for name, outcome in outcomes.items() if name not in decoders.OPTIONAL]
    unsupported = not required or any(isinstance(outcome, Unsupported) for outcome in required)
    # For YCbCr, libtiff has one error for damage and for layouts that it lacks.
    all_refused = not unsupported and "ycbcr" not in header.traits
    if isinstance(proof, Truncated):
        rest = ", or fill in the rest with robustload.read_image(..., allow_truncated=True)"
        if allow_truncated:
            rest = ": no decoder can read the part that is there"
        problem = f"this {header.format} is {proof}. Copy or download it again{rest}"
    elif proof or all_refused:
        problem = f"this {header.format} is {proof or 'damaged'}. Copy or download it again"
    elif header.format == "HEIC" and isinstance(outcomes.get("pillow-heif"), Unavailable):
        problem = "this is a HEIC file, which needs `pip install 'robustload[heic]'`"
    else:
        problem = f"no decoder at hand reads this {header.format}; see `robustload doctor`"
    lines = "".join(f"\n  {name}: {outcome}" for name, outcome in outcomes.items())
    cause = proof.cause if proof else "damaged" if all_refused else "unsupported"
    return refusal(path, f"{problem}.{lines}", cause)
