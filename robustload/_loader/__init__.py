"""`DataLoader` and `RobustDataset`, and an epoch as the main process sees it."""


def __getattr__(name: str) -> object:
    """A loader that the first release pickled names its class as `robustload._loader`'s."""
    if name != "DataLoader":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from robustload._loader import dataloader, old_pickles

    old_pickles.register_modules()
    return dataloader.DataLoader
