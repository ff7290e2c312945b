"""Python imports this as it starts, in every process under `robustload run`.

That may be any Python, with or without robustload. So nothing is imported here that the
interpreter has not loaded already, until the program imports torch.
"""

import os
import sys


class _WaitForTorch:
    def find_spec(self, name: str, path: object = None, target: object = None) -> object:
        if name != "torch":
            return None
        from importlib.util import find_spec

        sys.meta_path = [finder for finder in sys.meta_path if finder is not self]  # type: ignore[comparison-overlap]
        try:
            from robustload._run import inside
        except ImportError as error:
            sys.stderr.write(f"robustload run: {sys.executable} is not protected: {error}\n")
        else:
            inside.start()
        return find_spec(name)


sys.meta_path.insert(0, _WaitForTorch())  # type: ignore[arg-type]

# Give way to the sitecustomize that Python would have found. If there is none, Python expects the
# ImportError that follows.
_HERE = os.path.dirname(os.path.abspath(__file__))
sys.path[:] = [folder for folder in sys.path if os.path.abspath(folder) != _HERE]
del sys.modules[__name__]
__import__("sitecustomize")
