"""Choosing the command, and turning how it ends into an exit status."""

import errno
import importlib
import io
import os
import sys

from minigpt import __version__
from minigpt.support.errors import Interrupted, UserError, note, readers_may_leave, unknown

COMMANDS = {
    "train": "train a model, fine-tune one, or resume a run",
    "evaluate": "measure perplexity at the training length and beyond",
    "probe": "measure word order and the use of far context",
    "inspect": "show each token's loss, attention maps and positions, on one page",
    "sweep": "train and measure a grid of runs, and report on them",
    "report": "compare finished runs and evaluations, and judge the claims",
    "generate": "continue a prompt",
    "export": "write a folder that transformers loads",
    "bench": "measure speed and memory beside other libraries",
}
OUT_OF_MEMORY = ("out of memory", "can't allocate memory")  # torch has no one exception for all devices
REMEDIES = {
    errno.EACCES: "Check that you may read and write it and the folders above it, or give another path.",
    errno.ENOENT: "Check the spelling of the path, and that nothing moved it meanwhile.",
    errno.ENOTDIR: "A part of the path is a file. Give another path.",
    errno.EEXIST: "Move it away, or give another path.",
    errno.EISDIR: "Give the path of a file.",
    errno.ENAMETOOLONG: "Give a shorter name.",
    errno.ELOOP: "Its links lead in a circle. Mend them, or give another path.",
    errno.EROFS: "Give a path on a disk that can be written to.",
    errno.ENOSPC: "Free some space, or give a path on another disk.",
    errno.EDQUOT: "Free some space, or give a path on another disk.",
    errno.EFBIG: "Raise the limit on a file's size (ulimit -f), or give a path on another disk.",
    errno.EMFILE: "Raise the limit on open files (ulimit -n).",
}


def main(argv: list[str] | None = None) -> int:
    """Run `minigpt COMMAND FLAGS...`, and return the exit status."""
    command, *flags = (sys.argv[1:] if argv is None else argv) or ["--help"]
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # a terminal that lacks a character must not end a run
    # torch's idle threads spin for milliseconds by default, which cripples a run on a busy machine.
    os.environ.setdefault("GOMP_SPINCOUNT", "20000")
    with readers_may_leave():
        return _run(command.lower(), flags)


def _run(command: str, flags: list[str]) -> int:
    try:
        if command == "--version":
            print(f"minigpt {__version__}")
        elif command in ("-h", "--help"):
            print("usage: minigpt COMMAND [--help]\n")
            print("\n".join(f"  {name:10}{purpose}" for name, purpose in COMMANDS.items()))
        elif command in COMMANDS:
            getattr(importlib.import_module("minigpt.cli.commands"), command)(flags)
        else:
            raise unknown("command", command, COMMANDS)
        sys.stdout.flush()
    except Interrupted as stop:
        note(str(stop))
        return 128 + stop.signal
    except KeyboardInterrupt:
        note("Stopped.")
        return 130
    except UserError as error:
        note(f"error: {error}")
        return 2
    except OSError as error:
        note(f"error: {_explained(error)}")
        return 2
    except (MemoryError, RuntimeError) as error:
        if not isinstance(error, MemoryError) and not any(s in str(error) for s in OUT_OF_MEMORY):
            raise
        note("error: out of memory. Use fewer sequences at a time, a shorter length or a smaller model.")
        return 2
    return 0


def _explained(error: OSError) -> str:
    """The path, what the system said of it, and a remedy."""
    if error.errno is None or error.strerror is None:  # a library's own message
        return str(error)
    remedy = REMEDIES.get(error.errno, "Check the disk or the connection, and your rights, and try again.")
    paths = [str(path) for path in (error.filename, error.filename2) if path is not None]
    if not paths:
        return f"{error.strerror}. {remedy}"
    return f"cannot use {' or '.join(paths)}: {error.strerror}. {remedy}"
