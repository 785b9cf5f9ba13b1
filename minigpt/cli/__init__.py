"""Choosing the command, and turning how it ends into an exit status."""

import importlib
import io
import os
import sys

from minigpt import __version__
from minigpt.errors import Interrupted, UserError, note, readers_may_leave, unknown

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
    except (UserError, OSError) as error:
        note(f"error: {error}")
        return 2
    except (MemoryError, RuntimeError) as error:
        if not isinstance(error, MemoryError) and not any(s in str(error) for s in OUT_OF_MEMORY):
            raise
        note("error: out of memory. Use fewer sequences at a time, a shorter length or a smaller model.")
        return 2
    return 0


OUT_OF_MEMORY = ("out of memory", "can't allocate memory")  # torch has no one exception for all devices
