"""Let a framework build its plain loader, then make ours from that one's arguments.

So sharding and seeding stay the framework's, and clean data gives the batches that it would give.
"""

from typing import Any, NoReturn

from robustload._frameworks.arguments import arguments_of
from robustload._frameworks.callers import inside_accelerates
from robustload._loader import active
from robustload._loader.dataloader import DataLoader, options_of
from robustload._loader.keeper import keeper_of
from robustload._loader.options import NAMES


class _WithoutState(DataLoader[Any]):
    """Accelerate copies the state at every batch from a loader that has one, wanted or not."""

    @property
    def state_dict(self) -> NoReturn:
        raise AttributeError(
            "state_dict needs DataLoaderConfiguration(use_stateful_dataloader=True)"
        )


class _Dispatched(DataLoader[Any]):
    """Accelerate's dispatcher fetches a round of batches, one for each rank, a step ahead. It takes
    the state before each of them and keeps the last, so a resumed run would lose the others. This
    loader gives the state from the start of the round."""

    _round = 1
    _first = 0
    _at_round_start: dict[str, Any] | None = None

    def __iter__(self) -> Any:
        iterator, epoch = super().__iter__(), keeper_of(self).epoch
        self._first, self._at_round_start = epoch.position.delivered if epoch else 0, None
        return iterator

    def state_dict(self) -> dict[str, Any]:
        epoch = keeper_of(self).epoch
        if epoch and self._at_round_start and keeper_of(self).to_resume is None:
            in_round = (epoch.position.delivered - self._first) % self._round
            if in_round and not epoch.position.finished:
                return dict(self._at_round_start)
        state = super().state_dict()
        self._at_round_start = state if epoch else None
        return dict(state)


def rebuild(plain: Any, source: Any, kind: type[DataLoader[Any]] = DataLoader) -> DataLoader[Any]:
    """Ours in the place of `plain`. A `source` of ours gives its options and gets the faults."""
    source = inside_accelerates(source)
    options = options_of(source) if isinstance(source, DataLoader) else None
    ours = {name: getattr(options, name) for name in NAMES} if options else {}
    keeper = keeper_of(loader := kind(**arguments_of(plain), **ours))
    keeper.given = options or keeper.given
    if options or active.installations:
        keeper.report_to(keeper_of(source))
    return loader


def refit(prepared: Any, source: Any) -> Any:
    """Put ours inside what Accelerate has made."""
    shell = getattr(prepared, "dataloader", prepared)  # XLA has one wrapper more
    base = getattr(shell, "base_dataloader", None)
    if base is None:
        return rebuild(prepared, source)
    if isinstance(base, DataLoader):
        return prepared
    if not shell.use_stateful_dataloader:
        shell.base_dataloader = rebuild(base, source, _WithoutState)
        return prepared
    dispatches = type(shell).__name__ == "DataLoaderDispatcher"
    if dispatches and not (shell.split_batches or getattr(shell, "submesh_tp", None)):
        shell.base_dataloader = rebuild(base, source, _Dispatched)
        vars(shell.base_dataloader)["_round"] = shell.state.num_processes
    else:
        shell.base_dataloader = rebuild(base, source)
    shell.dl_state_dict = shell.base_dataloader.state_dict()
    return prepared
