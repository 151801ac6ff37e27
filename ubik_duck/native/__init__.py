"""The optional compiled module. `compiled` is None where it was not built, or UBIK_NO_SCANNER is set."""

import importlib
import importlib.util
import os
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from . import _native as compiled
elif importlib.util.find_spec(f"{__name__}._native") and not os.environ.get("UBIK_NO_SCANNER"):
    compiled = importlib.import_module(f"{__name__}._native")
else:
    compiled = None

__all__ = ["compiled"]
