"""The same as `minigpt inspect`. Run it with --help."""

import importlib.machinery
import importlib.util
import sys
import sysconfig

if __name__ == "__main__":
    from minigpt.cli import main

    sys.exit(main(["inspect", *sys.argv[1:]]))

# To the scripts in this folder, this file hides Python's own `inspect`. So it hands that over when imported.
spec = importlib.machinery.PathFinder.find_spec("inspect", [sysconfig.get_path("stdlib")])
assert spec and spec.loader
sys.modules[__name__] = importlib.util.module_from_spec(spec)
spec.loader.exec_module(sys.modules[__name__])
