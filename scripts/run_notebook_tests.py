"""Run `nbdev-test` without IPython's exit handler.

The handler runs the garbage collector several times for each notebook's shell, which takes minutes for all notebooks.
"""

import runpy
import sys
from pathlib import Path

from IPython.core.interactiveshell import InteractiveShell

InteractiveShell.atexit_operations = lambda self: None
runpy.run_path(str(Path(sys.executable).with_name("nbdev-test")), run_name="__main__")
