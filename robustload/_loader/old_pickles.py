"""Open the loaders and datasets that the first release pickled, which name modules that are gone.

Each object of those modules is unpickled as bare attributes, from which the `__setstate__` of the
loader or the dataset takes what the user gave and what went wrong.
"""

import sys
from types import ModuleType
from typing import Any

from robustload._faults.log import FaultLog
from robustload._loader.options import DefaultTimeout


class Attributes:
    """Stands for an instance of any class that is gone."""


_GONE: dict[str, dict[str, type]] = {
    "_epoch": {},
    "_epoch.settings": {"_DefaultTimeout": DefaultTimeout},
    "_epoch.iterator": {"History": Attributes},
    "_faults.ledger": {"Ledger": Attributes},
    "_faults.archive": {"Archive": Attributes},
    "_faults.caught": {"Caught": Attributes},
    "_faults.incident": dict.fromkeys(("Incident", "Known", "KnownFile"), Attributes),
    "_fetch.job": {"Job": Attributes},
}
_RENAMED = {"_fetch.dtypes": "Steady", "_workers.leases": "Kept"}


def register_modules() -> None:
    for name, classes in _GONE.items():
        module = sys.modules.setdefault(f"robustload.{name}", ModuleType(f"robustload.{name}"))
        vars(module).update(classes)
    for name, old_class in _RENAMED.items():
        setattr(sys.modules[f"robustload.{name}"], old_class, Attributes)


def fault_log(ledger: Any) -> FaultLog:
    quarantine = ledger.archive._quarantine
    log = FaultLog(quarantine and quarantine.directory)
    log.faults, log.counts = ledger.faults, ledger.counts
    return log
