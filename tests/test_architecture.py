"""One owner for each decision: code outside the policy only reports facts and carries out moves."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest

import robustload

PACKAGE = Path(robustload.__file__).parent
CORE = (
    "_faults",
    "_user",
    "_batch",
    "_fetch",
    "_transport",
    "_workers",
    "_sampling",
    "_epoch",
    "_loader",
    "_frameworks",
)
POLICY = {"_faults/rules.py", "_faults/policy.py", "_faults/outcome.py"}


def files_with(is_forbidden, source=None):
    files = {
        f.relative_to(PACKAGE).as_posix(): f.read_text()
        for room in CORE
        for f in (PACKAGE / room).rglob("*.py")
    }
    files = files if source is None else {"example": source}
    return {
        name for name, text in files.items() if any(map(is_forbidden, ast.walk(ast.parse(text))))
    }


def calls(*names):
    return lambda node: (
        isinstance(node, ast.Call) and ast.unparse(node.func).split(".")[-1] in names
    )


def reads_on_error(node):
    return isinstance(node, ast.Attribute) and node.attr == "on_error"


def sets_an_outcome(node):
    if isinstance(node, ast.keyword) and node.arg in ("keep_out", "remember", "record", "stop"):
        return not ast.unparse(node.value).startswith("decided.")
    return calls("Outcome", "GiveUp", "Drop", "Retry", "Ban")(node)


RULES = {
    # The options are only checked there, and handed to the rules.
    "reads on_error": (reads_on_error, {"_loader/options.py"}, "rules.on_error == 'skip'"),
    "decides an outcome": (sets_an_outcome, set(), "replace(event, keep_out=True)"),
    # `stops` words what `outcome` has decided, and `remote` rebuilds the user's own exception.
    "makes the error of a stop": (
        calls("LoadError"),
        {"_faults/stops.py", "_faults/remote.py"},
        "LoadError('')",
    ),
    "has a stop worded": (calls("error_for"), {"_faults/log.py"}, "stops.error_for(event)"),
    "writes an entry": (calls("entry_for", "add_sample"), {"_faults/log.py"}, "entry_for(path)"),
    "makes an entry": (calls("Entry"), {"_faults/quarantine.py"}, "Entry(path)"),
    "tells an interruption": (
        calls("_is_interruption"),
        {"_user/boundary.py"},
        "_is_interruption(e)",
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("rule", RULES)
def test_only_the_policy(rule):
    is_forbidden, allowed, example = RULES[rule]
    assert files_with(is_forbidden, example) == {"example"}
    assert files_with(is_forbidden) - POLICY == allowed


def test_the_policy_has_no_io_and_no_clock():
    for name in POLICY:
        nodes = ast.walk(ast.parse((PACKAGE / name).read_text()))
        imported = {
            getattr(n, "module", None) or n.names[0].name
            for n in nodes
            if isinstance(n, ast.Import | ast.ImportFrom)
        }
        facts = {f"robustload._faults.{module}" for module in ("event", "rules", "types")}
        assert imported <= {"dataclasses", "math", "typing", *facts}


@pytest.mark.slow
def test_importing_changes_nothing_in_multiprocessing():
    script = """
import multiprocessing.spawn, multiprocessing.forkserver, sys, torch
def look():
    names = [name for name in sys.modules if name.startswith("multiprocessing")]
    context = vars(multiprocessing.context._default_context)
    return {(n, k): id(v) for n in names for k, v in vars(sys.modules[n]).items()} | context
before = look()
import robustload
robustload.DataLoader, robustload.RobustDataset
now = look()
assert {key: now[key] for key in before} == before
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_public_classes_are_pickled_under_their_public_names():
    classes = [
        one for name in robustload.__all__ if isinstance(one := getattr(robustload, name), type)
    ]
    assert {one.__module__ for one in classes} == {"robustload"}
