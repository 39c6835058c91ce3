"""The entry point of every child: `python -m shardwright.system.child MODULE [ARGUMENT ...]`.

It ties the process to its parent before the module's slow imports, then calls the module's `main`.
"""

import gc
import importlib
import signal
import sys

from shardwright.system.processes import die_with_parent

if __name__ == "__main__":
    die_with_parent()
    # When one rank fails, a launcher ends the others with SIGINT. That deserves no traceback.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    importlib.import_module(sys.argv[1]).main(*sys.argv[2:])
    gc.freeze()  # or the exit would search all modules' objects for cycles, for up to 0.1 s
