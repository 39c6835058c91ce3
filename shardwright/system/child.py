"""Run the module named by the first argument, tied to the parent before its slow imports."""

import runpy
import sys

from shardwright.system.processes import become_worker

if __name__ == "__main__":
    become_worker()
    runpy.run_module(sys.argv.pop(1), run_name="__main__")
