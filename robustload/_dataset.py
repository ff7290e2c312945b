"""The path under which the first release pickled a `RobustDataset`."""

from robustload._loader import old_pickles
from robustload._loader.robust_dataset import RobustDataset, _RobustStream, _unchanged

__all__ = ["RobustDataset", "_Guard", "_RobustStream", "_unchanged"]

_Guard = old_pickles.Attributes
old_pickles.register_modules()
