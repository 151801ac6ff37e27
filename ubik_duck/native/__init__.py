"""The optional compiled module. Where `compiled` is None, `absence` says why."""

import importlib
import os
from typing import TYPE_CHECKING

__all__ = ["absence", "compiled"]

absence = ""
if TYPE_CHECKING:
    from . import _native as compiled
elif os.environ.get("UBIK_NO_SCANNER", "0") not in ("", "0"):
    compiled, absence = None, "UBIK_NO_SCANNER is set"
else:
    try:
        compiled = importlib.import_module("._native", __name__)
    except ImportError:
        compiled, absence = None, "the scanner is not built: install a C compiler, and then ubik-duck again"
