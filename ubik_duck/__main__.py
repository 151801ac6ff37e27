"""The process around the command, kept quick to start and to end."""

import gc
import os
import signal
import sys


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # no traceback for Ctrl-C during the imports
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # numpy would start threads that we never use
    gc.disable()
    from .api.command import main as command

    gc.freeze()
    gc.enable()
    status = command.main()
    if "ray" in sys.modules:
        sys.exit(status)  # Ray stops what it started as the interpreter exits
    sys.stdout.flush()
    os._exit(status)


if __name__ == "__main__":
    main()
