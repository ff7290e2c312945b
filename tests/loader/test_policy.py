"""The policy as a table: the failures so far, the rules, and what follows."""

import pytest

from robustload._faults.policy import (
    Drop,
    Failure,
    Rescue,
    Retry,
    Rules,
    Stop,
    TryAlone,
    TryOthers,
    after_success,
    decide,
)

USUAL, BARE = Rules(), Rules(retries=0, rescue=False)
ERROR, BUG = Failure("exception"), Failure("bug")
TYPO = Failure("exception", like_typo=True)
TYPO_AGAIN = TYPO._replace(watched=True, drew=True)
CORRUPT = Failure("truncated", undecodable=True)
EIO, MISSING = Failure("storage"), Failure("missing")
CRASH, KILL, HANG = Failure("crash"), Failure("killed"), Failure("hang")


def but(failure, **changes):
    return failure._replace(**changes)


def at(step, *failures, **changes):
    return [but(failure, step=step, **changes) for failure in failures]


DOWN, AWAY, FINE = (but(EIO, others=others) for others in ("fail", "nearby fail", "load"))

TABLE = {
    "an exception is tried again with rescue": ([ERROR], USUAL, Rescue()),
    "as often as retries says": ([ERROR] * 2, USUAL, Rescue()),
    "and is then lost": ([ERROR] * 3, USUAL, Drop()),
    "rescue alone gives one try": ([ERROR], Rules(retries=0), Rescue()),
    "neither gives none": ([ERROR], BARE, Drop()),
    "a bug stops the run": ([BUG], USUAL, Stop("bug")),
    "also on a retry": ([ERROR, BUG], USUAL, Stop("bug")),
    "a typo is tried with the same draws": ([TYPO], USUAL, Rescue(same_draws=True)),
    "then with others": ([TYPO, TYPO_AGAIN], USUAL, Rescue()),
    "which costs no retry": ([TYPO, TYPO_AGAIN, TYPO_AGAIN], USUAL, Rescue()),
    "if no draws avoid it, it is lost": ([TYPO, *[TYPO_AGAIN] * 3], USUAL, Drop()),
    "bad bytes are read once more, for their entry": ([CORRUPT], BARE, Rescue()),
    "but not when the run stops anyway": ([CORRUPT], Rules(mode="raise"), Drop()),
    "and no more": ([CORRUPT, but(CORRUPT, watched=True)], USUAL, Drop()),
    "unless a draw chose the file": (
        [CORRUPT, but(CORRUPT, watched=True, drew=True)],
        USUAL,
        Rescue(),
    ),
    "a storage error gets a pause": ([EIO], USUAL, Retry(0.05)),
    "others are tried before the last retry": ([EIO, EIO], USUAL, TryOthers()),
    "which gets a longer pause": ([EIO, FINE], USUAL, Retry(0.2)),
    "failing after others have loaded is a loss": ([EIO, FINE, EIO], USUAL, Drop()),
    "when storage comes back, there is one more try": ([EIO, DOWN, FINE], USUAL, Retry(0)),
    "storage that is down is waited for": ([EIO, DOWN, but(DOWN, waited=29)], USUAL, Retry(0.25)),
    "but not for ever": ([EIO, DOWN, but(DOWN, waited=31)], USUAL, Stop("outage")),
    "so is one folder": ([EIO, AWAY, but(AWAY, waited=9)], USUAL, Retry(0.25)),
    "whose samples are then lost": ([EIO, AWAY, but(AWAY, waited=11)], USUAL, Drop()),
    "a wrong root is not waited for long": (
        [MISSING, *[but(MISSING, others="fail", waited=4)] * 2],
        Rules(proven=False),
        Stop("outage"),
    ),
    "a file that was missing before is not waited for": (
        [but(MISSING, missing_before=True)],
        USUAL,
        Drop(),
    ),
    "without retries nothing is waited for": ([EIO], BARE, Drop()),
    "a lost batch asks about the others": (at("whole batch", ERROR), USUAL, TryOthers()),
    "if they fail too, it is a bug": (
        at("whole batch", ERROR, others="fail"),
        USUAL,
        Stop("all fail"),
    ),
    "and else a loss": (at("whole batch", ERROR, others="load"), USUAL, Drop()),
    "a generator is restarted once": (at("stream", ERROR, can_go_on=False), USUAL, Rescue()),
    "and then cannot go on": (
        at("stream", ERROR, ERROR, can_go_on=False),
        USUAL,
        Stop("dead generator"),
    ),
    "another iterator loses the sample": (at("stream", ERROR, watched=True), USUAL, Drop()),
    "and is not spoilt for a rescue": (at("stream", ERROR, can_restart=False), USUAL, Drop()),
    "nor for a storage error": (at("stream", EIO, can_restart=False), USUAL, Drop()),
    "a loss is not tried anew in a replay": (at("stream", EIO, lost_before=True), USUAL, Drop()),
    "a generator may end at its last sample": (
        at("stream", ERROR, ERROR, can_go_on=False, is_last=True),
        USUAL,
        Drop(),
    ),
    "a replay outlasts a storage error": (at("replay", EIO, can_go_on=False), USUAL, Retry(0.05)),
    "a crash puts its sample on trial": ([CRASH], USUAL, TryAlone()),
    "so does a hang": ([HANG], BARE, TryAlone()),
    "a batch that crashes again is built from trials": ([CRASH, CRASH], USUAL, TryAlone(keep=True)),
    "two samples that crash once each keep their draws": (
        [but(CRASH, position=1), but(CRASH, position=2)],
        USUAL,
        TryAlone(),
    ),
    "a suspect that crashes is lost": (at("suspect", CRASH), USUAL, Drop()),
    "unless another decoder can be tried": (at("suspect", HANG, can_ban=True), USUAL, Rescue()),
    "a kill may be bad luck": (at("suspect", KILL, KILL), USUAL, TryAlone()),
    "three are not": (at("suspect", KILL, KILL, KILL), USUAL, Drop()),
    "if a good sample hangs, nobody is guilty yet": (
        at("other sample", HANG, HANG),
        USUAL,
        TryAlone(),
    ),
    "four such hangs stop the run": (at("other sample", *[HANG] * 4), USUAL, Stop("all fail")),
    "two, if nothing ever loaded": (
        at("other sample", HANG, HANG),
        Rules(proven=False),
        Stop("all fail"),
    ),
    "as do eight crashes": (at("other sample", *[CRASH] * 8), USUAL, Stop("all fail")),
    "a reader may crash on every file": (at("other sample", CRASH, can_ban=True), USUAL, Rescue()),
    "a kill between batches costs nothing": (at("idle", *[KILL] * 7), USUAL, Retry()),
    "eight in a row stop the run": (at("idle", *[KILL] * 8), USUAL, Stop("repeats")),
    "a crash in collate_fn may pass": (at("collate", CRASH, CRASH), USUAL, Retry()),
    "three do not": (at("collate", CRASH, CRASH, CRASH), USUAL, Stop("repeats")),
    "a crash in the set-up is a bug": (at("set-up", CRASH), USUAL, Stop("repeats")),
    "__getitems__ is tried again whole": (at("__getitems__", CRASH), USUAL, Retry()),
    "and then sample by sample": (at("__getitems__", CRASH, CRASH), USUAL, TryAlone()),
    "at once, if it hung": (at("__getitems__", HANG), USUAL, TryAlone()),
    "a stream is replayed": (
        at("stream", but(CRASH, position=1), but(CRASH, position=2)),
        USUAL,
        Retry(),
    ),
    "until it crashes at one place twice": (at("stream", CRASH, CRASH), USUAL, Stop("same place")),
    "where a decoder can be swapped": (at("stream", CRASH, CRASH, can_ban=True), USUAL, Rescue()),
}


@pytest.mark.parametrize(("failures", "rules", "decision"), TABLE.values(), ids=TABLE)
def test_what_follows_from_what(failures, rules, decision):
    assert decide(failures, rules) == decision


@pytest.mark.parametrize(
    ("failures", "stop"),
    [
        ([TYPO, TYPO_AGAIN], Stop("random bug")),
        ([TYPO], None),
        ([TYPO, but(TYPO_AGAIN, drew=False)], None),
        ([TYPO, but(TYPO_AGAIN, like_typo=False)], None),
        ([ERROR, but(ERROR, drew=True)], None),
    ],
)
def test_only_a_typo_that_other_draws_got_round_stops_a_sample_that_loaded(failures, stop):
    assert after_success(failures) == stop
