"""The policy as tables. It is pure, so no process or file is needed."""

import pytest

from robustload._faults.event import Blame, Incident
from robustload._faults.file_state import FileState
from robustload._faults.outcome import Standing, outcome, treatment
from robustload._faults.policy import (
    Accept,
    Ban,
    Drop,
    Exited,
    FindOut,
    Found,
    GiveUp,
    Hurry,
    Passed,
    Raised,
    Replay,
    Retry,
    TryAlone,
    step,
)
from robustload._faults.rules import Rules

ERROR, EIO = Raised("exception"), Raised("storage")
DREW, TYPO = ERROR._replace(drew=True), Raised("exception", drew=True, like_bug=True)
BAD_BYTES = Raised("truncated", undecodable=True)
WATCH, REDRAW = Retry(watch=True), Retry(watch=True, redraw=True)
CRASH = Exited("crash", "sample", 3)
LOAD, FAIL = Found("storage", "yes"), Found("storage", "no")
ASK = FindOut("storage")

STORIES = {
    "a lasting error": [(ERROR, WATCH), (ERROR, REDRAW), (ERROR, Drop())],
    "a bug": [(Raised("bug"), GiveUp("bug"))],
    "bad bytes": [(BAD_BYTES, WATCH), (BAD_BYTES._replace(watched=True), Drop())],
    "an error that passes": [
        (ERROR, WATCH),
        (Passed(), FindOut("repeatable")),
        (Found("repeatable", "yes"), Accept()),
    ],
    "a retry on edited data": [
        (ERROR, WATCH),
        (Passed(), FindOut("repeatable")),
        (Found("repeatable", "no"), Drop()),
    ],
    "an unlucky crop": [
        *((DREW, WATCH), (DREW, REDRAW), (Passed(), FindOut("draws"))),
        (Found("draws", "yes"), FindOut("repeatable")),
    ],
    "a bug on a branch": [
        *((TYPO, WATCH), (TYPO, REDRAW), (Passed(), FindOut("draws"))),
        (Found("draws", "no"), GiveUp("random bug")),
    ],
    "one unreadable file": [(EIO, Retry(0.05)), (EIO, ASK), (LOAD, Retry(0.2)), (EIO, Drop())],
    "an outage": [
        *((EIO, Retry(0.05)), (EIO, ASK), (FAIL, Retry(0.2)), (EIO, ASK), (FAIL, Retry(0.25))),
        *((EIO._replace(waited=31), ASK), (FAIL, GiveUp("outage"))),
    ],
    "a dead generator": [
        (Raised("exception", can_retry=False, can_go_on=False), GiveUp("dead generator"))
    ],
    "a crash that needs its batch": [(CRASH, TryAlone()), (CRASH, TryAlone(keep=True))],
    "a batch out of time": [(CRASH, TryAlone()), (CRASH._replace(at=5, late=220), Hurry())],
    "a crash in a decoder": [(Exited("crash", "suspect", can_ban=True), Ban())],
    "a crash elsewhere": [(Exited("crash", "suspect"), Drop())],
    "everything hangs": [
        (Exited("hang", "control", proven=False), Replay()),
        (Exited("hang", "control", proven=False), GiveUp("all fail")),
    ],
    "a stream's crash": [
        (Exited("crash", "stream", 9), Replay()),
        (Exited("crash", "stream", 9), GiveUp("repeats")),
    ],
    "a stage's crash": [
        (Exited("crash", "stage", "a"), Replay()),
        (Exited("crash", "stage", "a"), Drop()),
    ],
    "kills": [
        *[(Exited("killed", "idle"), Replay())] * 7,
        (Exited("killed", "idle"), GiveUp("repeats")),
    ],
}


@pytest.mark.parametrize("story", STORIES)
def test_each_event_gets_its_move(story):
    history = ()
    for event, wanted in STORIES[story]:
        move, history = step(history, event, Rules(timeout=120))
        assert move == wanted


@pytest.mark.parametrize(
    ("rules", "form", "treated"),
    [
        (Rules(), "other", "replace"),
        (Rules(fixed=True), "labelled", "replace"),
        (Rules(fixed=True, trains=False), "labelled", "stop"),
        (Rules(fixed=True, trains=False), "named", "skip"),
        (Rules(fixed=True), "other", "stop"),
        (Rules(fixed=True, trains=False, purpose="validation"), "other", "replace"),
        (Rules(fixed=True, purpose="score"), "labelled", "stop"),
        (Rules(fixed=True, purpose="rows"), "named", "stop"),
        (Rules("skip", fixed=True), "other", "skip"),
        (Rules("raise"), "named", "stop"),
    ],
)
def test_a_lost_samples_place_is_treated_by_the_table(rules, form, treated):
    assert treatment(rules, form) == treated


def lost(cause="exception", **blame):
    return Incident(3, "lost", cause, "words", Blame(**blame))


@pytest.mark.parametrize(
    ("incident", "standing", "wanted"),
    [
        (lost(), Standing(), {"action": "skipped", "record": "sample", "stop": None}),
        (lost(path="a"), Standing(), {"record": "file", "keep_out": False}),
        (lost(path="a", state=FileState(1, 2), bad_bytes=True), Standing(), {"keep_out": True}),
        (lost("storage", path="a"), Standing(), {"record": "sample", "keep_out": False}),
        (lost(), Standing(lost=11, samples=1000), {"action": "raised", "stop": "budget"}),
        (lost(path="a"), Standing(lost=11, proven=False), {"stop": "budget", "record": None}),
        (lost(), Standing(class_lost=5, class_size=8), {"stop": "class"}),
        (lost(), Standing(class_lost=4, class_size=8), {"stop": None}),
        (lost(), Standing(class_lost=1, class_size=1), {"stop": None}),
    ],
)
def test_each_loss_gets_its_outcome(incident, standing, wanted):
    decided = outcome(incident, standing, Rules())._asdict()
    assert decided | wanted == decided
