"""Learn galaxy intrinsic alignments, and take them out of weak-lensing shapes.

`delta_hpc.pipeline` has one function for each stage, all on the same `Config`.
"""

from importlib import import_module
from typing import Any

_HOMES = {
    "Config": "config",
    "load_config": "config_file",
    "run": "pipeline",
    "DeltaError": "errors",
    "InputError": "errors",
    "Interrupted": "errors",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    """Imports on first use, so that the command starts quickly and the kernels need no zarr."""
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
