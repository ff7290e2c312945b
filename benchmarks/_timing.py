"""Time rivals in turns within one run, so that a busy machine slows them all alike."""

import statistics
import time
from collections.abc import Callable, Iterable, Mapping, Sequence


def alternate(rivals: Mapping[str, Callable[[], object]], rounds: int) -> dict[str, list[float]]:
    """Seconds per call for each rival, after one call to warm up. The order turns each round."""
    names = list(rivals)
    seconds: dict[str, list[float]] = {name: [] for name in names}
    for name in names:
        rivals[name]()
    for turn in range(rounds):
        for name in names[turn % len(names) :] + names[: turn % len(names)]:
            start = time.perf_counter()
            rivals[name]()
            seconds[name].append(time.perf_counter() - start)
    return seconds


def speedup(ours: Sequence[float], theirs: Sequence[float]) -> str:
    """The median of the round-by-round ratios, with their range."""
    ratios = [other / own for own, other in zip(ours, theirs, strict=True)]
    return f"{statistics.median(ratios):.2f}× ({min(ratios):.2f} to {max(ratios):.2f})"


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """A Markdown table."""
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(map(str, line)) + " |" for line in lines)
