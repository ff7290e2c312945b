"""After a worker's death: find out whether a sample is guilty, and make the replay safe.

The suspect is tried alone in a fresh process. If it loads, nothing is lost. If it dies in an image
reader, that reader is banned for the file and it is tried again. If it still dies while other
samples load, it is guilty.
"""

import os
from typing import Any

from robustload._faults import policy
from robustload._faults.incident import Incident, key_of, stamp_of
from robustload._faults.ledger import Account
from robustload._faults.report import Death, crashed_thread
from robustload._faults.types import Action, Kind
from robustload._fetch import sources
from robustload._workers.messages import Extras, Trial, Tried
from robustload._workers.seat import Seat

_USER_READERS = ("PIL.Image.open", "torchvision.io", "cv2.imread", "imageio.imread")
_OUR_FILES = f"{os.sep}robustload{os.sep}_"
_OUTSIDE_DEATHS = 8
"""Kills in a row, with no progress between them, that end the run."""
_OWN_DEATHS = 3
"""The same for crashes that no one sample can be tried for."""
_KILLS_TO_CONVICT = 3
_CANARIES = {"crash": 8, "hang": 2}


def kind_of(death: Death) -> Kind:
    return "crash" if death.hung_for is None else "hang"


class Stopped(Exception):
    """The run cannot go on."""

    def __init__(self, incident: Incident) -> None:
        self.incident = incident


class Inquest:
    """One death, and those that its trials cause. `hold` raises Stopped if the run must end."""

    def __init__(self, seat: Seat, account: Account, death: Death, good: list[Any]) -> None:
        self._seat, self._account, self._good = seat, account, good
        self._job = seat.identity.job
        self._known = account.ledger.known
        self._index = death.index
        self._deaths = [death]
        self._banned: set[str] = set()
        self._shared: set[str] = set()

    def hold(self) -> None:
        death = self._deaths[0]
        if death.phase == "set-up":
            self._refuse_repeats(death, 1, "before it loaded any sample, in its set-up")
            self._acquit("retried")
        elif self._job.stream:
            self._judge_stream(death)
        elif death.index is not None:
            self._try_suspect()
        else:
            self._judge_batch(death)

    def _judge_batch(self, death: Death) -> None:
        if death.phase == "__getitems__" and self._seat.tasks:
            extras = self._extras()
            spared = _KILLS_TO_CONVICT if death.from_outside else int(death.hung_for is None)
            again = len(self._seat.deaths) > spared
            if again and not extras.singly:
                extras.singly = True
                self._seat.deaths.clear()
        where = {"collate": "in collate_fn", "idle": "between two batches"}
        self._refuse_repeats(death, _OWN_DEATHS, where.get(death.phase, f"in {death.phase}"))
        self._acquit("retried")

    def _judge_stream(self, death: Death) -> None:
        """A stream cannot be tried out of order, so its replay is the trial."""
        self._known.wary |= not death.from_outside
        mark = self._seat.mark
        mark["died_at"] = max(mark.get("died_at", 0), death.index or 0)
        same = [d for d in self._seat.deaths if d.index == death.index and not d.from_outside]
        if len(same) > 1 and self._ban(death):
            self._seat.deaths[:] = [death]
            self._count_reader(death)
            self._acquit("rescued")
            return
        if len(same) > 1:
            raise self._stop(f"{death} again at the same place in the stream, which cannot go on")
        self._refuse_repeats(death, _OUTSIDE_DEATHS, "in a stream")
        self._acquit("retried")
        if death.index and not mark.get("count"):
            self._seat.unclaimed[-1].explain(
                "No batch had come yet, so nothing confirms that the restarted stream replays: a "
                f"source that can be read only once has lost {death.index} samples."
            )

    def _try_suspect(self) -> None:
        seat, first = self._seat, self._deaths[0]
        self._known.wary |= not first.from_outside
        # A batch that keeps dying though its samples load alone is put together from those loads.
        keep = bool(seat.tasks) and sum(not d.from_outside for d in seat.deaths) > 1
        while isinstance(result := seat.try_alone(Trial(self._index, keep)), Death):
            self._deaths.append(result)
            if result.phase == "set-up":
                self._refuse_repeats(result, 1, "in its set-up")
            elif result.from_outside:
                if (
                    sum(d.from_outside and d.phase != "set-up" for d in self._deaths[1:])
                    >= _KILLS_TO_CONVICT
                ):
                    return self._convict(result)
            elif not self._ban(result):
                return self._convict(result)
        if result.sample is not None:
            self._extras().given[key_of(self._index)] = result.sample
        if result.sample is not None or self._banned:
            seat.deaths.clear()
        else:
            self._refuse_repeats(first, _OUTSIDE_DEATHS, "though the sample loads alone")
        if result.loaded:
            self._good[:] = [self._index]
            self._count_reader(next((d for d in self._deaths if d.decoder), first))
        lost = not result.loaded and bool(self._banned)
        self._acquit(self._loss() if lost else "rescued" if result.rescued else "retried")
        return None

    def _ban(self, death: Death) -> bool:
        """Keep the decoder that died away from this file, if another might read it."""
        decoder = death.decoder
        if decoder is None or decoder in self._banned:
            return False
        known, key = self._known.file(death.reading), key_of(self._index)
        earlier = known.crashed_in if known else self._known.crashed_on.get(key, frozenset())
        if decoder in earlier:
            return False
        if decoder in _USER_READERS and not self._job.rescue:
            return False
        if death.hung_for is not None and self._banned:
            return False  # the file itself blocks, and each further try costs a whole timeout
        self._banned.add(decoder)
        self._known.wary = True
        if death.reading is None:
            self._known.crashed_on[key] = earlier | {decoder}
        incident = Incident(self._index, kind_of(death), "rescued", str(death), death.reading)
        self._account.record(incident, frozenset(self._banned))
        return True

    def _count_reader(self, death: Death) -> None:
        if death.decoder in _USER_READERS and not death.from_outside and self._job.rescue:
            crashes = self._known.reader_crashes
            crashes[death.decoder] = crashes.get(death.decoder, 0) + 1
            if crashes[death.decoder] >= policy.CRASHES_TO_ROUTE:
                self._known.routed |= {death.decoder}
                self._account.ledger.warn(
                    f"routed {death.decoder}",
                    f"{death.decoder} has crashed {policy.CRASHES_TO_ROUTE} workers, so its reads "
                    "go through the fallback decoders for the rest of this run.",
                )

    def _convict(self, death: Death) -> None:
        kind = kind_of(death)
        if self._job.mode == "raise" and not self._good:
            raise self._stop(str(death))  # the run ends either way, so spare it the canaries
        if not self._others_load(kind):
            verb = "hangs" if kind == "hang" else "ends its worker"
            raise self._stop(f"every sample that was tried {verb}, so no file is to blame: {death}")
        incident = self._incident(self._loss(), death)
        # Without rescue, the ban alone keeps the file out, and a run with rescue can still use it.
        spared = death.decoder in _USER_READERS and not self._job.rescue
        incident.stamp, incident.keep_out = stamp_of(incident.path), not spared
        self._account.record(incident, frozenset(filter(None, [death.decoder])))
        self._known.lost[key_of(self._index)], self._known.wary = incident, True
        self._seat.deaths.clear()
        self._seat.vacate()  # its successor learns of the verdict

    def _others_load(self, kind: Kind) -> bool:
        """Also learns which files other samples open, since those are never blamed."""
        dataset, index = self._job.dataset, self._index
        good = [other for other in self._good if key_of(other) != key_of(index)]
        spread = sources.probes(dataset, index, 64)
        others = [other for other in (*good, *spread) if key_of(other) not in self._known.lost]
        canaries = others[: _CANARIES[kind]]
        if canaries and not any(map(self._loads, canaries)):
            return False
        if kind == "crash" and self._deaths[-1].opened and not self._deaths[-1].reading:
            for neighbour in sources.neighbours(dataset, index):
                if key_of(neighbour) not in self._known.lost and not sources.paths_of(
                    dataset, index
                ):
                    self._loads(neighbour)
        return True

    def _loads(self, index: Any) -> bool:
        result = self._seat.try_alone(Trial(index))
        if isinstance(result, Tried) and result.loaded:
            self._good[:] = [index]
            self._shared.update(result.opened)
            return True
        if isinstance(result, Death):
            paths = sources.paths_of(self._job.dataset, index)
            self._account.report(result, result.reading or next(iter(paths), None), "probed")
        return False

    def _path(self) -> str | None:
        dataset, index = self._job.dataset, self._index
        if index is None:
            return None
        own = () if self._job.stream else sources.paths_of(dataset, index)
        shared = set(self._shared)
        if own:
            shared.update(
                *(sources.paths_of(dataset, n) for n in sources.neighbours(dataset, index))
            )
        deaths = self._deaths[::-1]
        opened = [path for death in deaths for path in reversed(death.opened)]
        reading = [death.reading for death in deaths if death.reading]
        suspects = [*reading, *(p for p in opened if p in own), *(own or opened)]
        return next((p for p in suspects if p not in shared and not os.path.isdir(p)), None)

    def _loss(self) -> Action:
        actions: dict[str, Action] = {"replace": "replaced", "skip": "skipped", "raise": "raised"}
        return actions[self._job.mode]

    def _incident(self, action: Action, death: Death) -> Incident:
        """Writes a report for each death, and names the one with the most to tell."""
        path = self._path()
        reports = {id(d): self._account.report(d, path, action) for d in self._deaths}
        report = reports[id(death)]
        message = str(death)
        if report is None and death.traceback:
            message += f"\n{_current_stack(death.traceback)}"
        incident = Incident(self._index, kind_of(death), action, message, path, report=report)
        if death.signal is not None and death.hung_for is None:  # the words that people search for
            incident.detail = (
                f"DataLoader worker (pid {death.pid}) is killed by signal: {death.signal}."
            )
        return incident

    def _acquit(self, action: Action) -> None:
        """The replay says how the sample fares; this is added to what it says."""
        death = next((d for d in self._deaths if d.decoder), self._deaths[0])
        incident = self._incident(action, death)
        if self._banned:
            self._account.record(incident)
        incident.outcome = "retried"
        self._seat.unclaimed.append(incident)

    def _refuse_repeats(self, death: Death, limit: int, where: str) -> None:
        deaths = self._seat.deaths
        if death.from_outside and len(deaths) >= _OUTSIDE_DEATHS:
            raise self._stop(f"{death}, {len(deaths)} times in a row with no batch between them")
        count = sum(not d.from_outside for d in deaths)
        if not death.from_outside and count >= limit:
            raise self._stop(
                f"{death} {where}" + (f", {count} times in a row" if count > 1 else "")
            )

    def _stop(self, why: str) -> Stopped:
        death = self._deaths[-1]
        incident = self._incident("raised", death)
        self._seat.deaths.clear()
        output = f"Its last output:\n{death.stderr[-2000:]}" if death.stderr else ""
        incident.message = "\n".join(filter(None, [why, _current_stack(death.traceback), output]))
        return Stopped(incident)

    def _extras(self) -> Extras:
        task = self._seat.tasks[0]
        task.extras = task.extras or Extras()
        return task.extras


def _current_stack(dump: str) -> str:
    """The innermost frames of the thread that crashed, from the dump of all threads."""
    block = crashed_thread(dump)
    frames = [line for line in block.splitlines() if line.startswith("  File ")]
    return "\n".join([frame for frame in frames if _OUR_FILES not in frame][:3])
