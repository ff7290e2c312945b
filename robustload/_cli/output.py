"""Deliver an `Outcome` as the arguments ask: as text or JSON, and as a page."""

import argparse
import json
import os
import sys
from collections import Counter
from collections.abc import Iterator
from typing import Any

from robustload._cli.outcome import Outcome
from robustload._cli.terminal import UsageError, complain, say

_EXAMPLES = 5
_VALUES = 12
_CRASHES = 10


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON in place of text")
    parser.add_argument("--html", metavar="FILE", help="also write a self-contained page")
    parser.add_argument("--all", action="store_true", help="list every finding, not a few a cause")


def check(args: argparse.Namespace) -> None:
    """Refuse a page that cannot be written before the work, not after it."""
    if args.html is None:
        return
    if not args.html.lower().endswith((".html", ".htm")) and os.path.exists(args.html):
        raise UsageError(f"--html would replace {args.html}. Name a file that ends in .html.")
    folder = os.path.dirname(os.path.abspath(args.html))
    if not (os.path.isdir(folder) and os.access(folder, os.W_OK)):
        raise UsageError(f"--html cannot write to the folder {folder}. Make it, or name another.")


def deliver(outcome: Outcome, args: argparse.Namespace) -> None:
    try:
        if args.json:
            sys.stdout.writelines(_json(outcome))
        else:
            say(*_text(outcome, args.all))
        sys.stdout.flush()
    finally:  # the page is wanted even if `head` has stopped reading
        if args.html is not None:
            _write_page(outcome, args.html)


def _write_page(outcome: Outcome, file: str) -> None:
    from robustload._cli import page

    try:
        page.write(outcome, file)
    except OSError as error:
        raise UsageError(f"cannot write {file}: {error.strerror or error}") from None
    complain(f"Wrote {file}")


def _json(outcome: Outcome) -> Iterator[str]:
    """A finding to a line, so that they are never all in memory as text."""
    yield json.dumps(outcome.document(), indent=2).removesuffix("\n}") + ',\n  "findings": ['
    separator = ""
    for cause, group in outcome.groups().items():
        for finding in group:
            record = {**finding._asdict(), "cause": cause.name, "severity": cause.severity}
            yield f"{separator}\n    {json.dumps(record)}"
            separator = ","
    yield "\n  ]\n}\n"


def _text(outcome: Outcome, everything: bool) -> Iterator[str]:
    def few(items: list[Any], most: int) -> Iterator[Any]:
        return iter(items if everything else items[:most])

    def rest(items: list[Any], most: int) -> list[str]:
        hidden = 0 if everything else len(items) - most
        return [f"  ... and {hidden:,} more; --all lists them"] if hidden > 0 else []

    yield f"{outcome.source}: {outcome.summary}"
    if not outcome.complete:
        yield "Interrupted: these are the findings so far."
    for cause, group in outcome.groups().items():
        yield from ("", f"{cause.severity.upper()}: {cause.title} ({len(group):,})")
        for finding in few(group, _EXAMPLES):
            first, *more = outcome.short(finding.message).split("\n")
            yield "  " + ": ".join(filter(None, [outcome.short(finding.path), first]))
            # The decoders' own words, which a refusal indents, are left to --all.
            yield from (f"    {line}" for line in more if everything or line[:1] != " ")
        yield from rest(group, _EXAMPLES)
        yield f"  Fix: {cause.fix}"
    if outcome.crashes:
        yield from ("", f"Crashes ({len(outcome.crashes):,})")
        for crash in few(outcome.crashes, _CRASHES):
            yield from _crash(crash, outcome)
        yield from rest(outcome.crashes, _CRASHES)
    if outcome.losses:
        yield from ("", "Losses per class")
        for loss in few(outcome.losses, _VALUES):
            share = f" of {loss.total:,} ({loss.share:.1%})" if loss.total else ""
            yield f"  {loss.label}: {loss.lost:,}{share}"
        yield from rest(outcome.losses, _VALUES)
    if outcome.tallies:
        yield ""
    for name, tally in outcome.tallies.items():
        yield f"{name.replace('_', ' ').capitalize()}: {_tally(tally, everything)}"
    if outcome.code:
        yield from ("", "To load it:", "", *outcome.code.split("\n"))


def _crash(crash: dict[str, Any], outcome: Outcome) -> Iterator[str]:
    times = f" ({crash['count']} times)" if crash["count"] > 1 else ""
    yield f"  {outcome.short(crash['path']) or 'no known file'}: {crash['message']}{times}"
    if crash["user_line"]:
        yield f"    at {crash['user_line']}"
    yield f"    report: {crash['report']}"


def _tally(tally: Counter[str], everything: bool) -> str:
    ranked = [f"{value} ({count:,})" for value, count in tally.most_common()]
    if len(ranked) > _VALUES and not everything:
        ranked[_VALUES - 2 : -2] = [f"... {len(ranked) - _VALUES:,} more ..."]
    return ", ".join(ranked)
