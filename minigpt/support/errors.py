"""How minigpt tells the user that something is wrong, and how it stops."""

import difflib
import errno
import os
import signal
import sys
import threading
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from contextvars import ContextVar
from typing import Any, TypeVar

Item = TypeVar("Item")
_HELD_WARNINGS: ContextVar[list[str] | None] = ContextVar("held warnings", default=None)
STOP_SIGNALS = ("SIGINT", "SIGTERM", "SIGUSR2")  # USR2 is Slurm's time limit, under submitit
STOP_SIGNALS_IF_UNHANDLED = ("SIGHUP", "SIGUSR1", "SIGBREAK")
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


class UserError(ValueError):
    """A problem that the user can fix. The message names the cause and the remedy."""


class Damaged(UserError):
    """A file is not as it was written. Whoever knows how to make it again adds the remedy."""


class Incomplete(UserError):
    """Part of the work failed. What was done is in `result`, which is what the call would have returned."""

    def __init__(self, message: str, result: Any = None) -> None:
        super().__init__(message)
        self.result = result


class Interrupted(KeyboardInterrupt):
    """A signal stopped training, and the run was saved first."""

    def __init__(self, message: str, signal: int) -> None:
        super().__init__(message)
        self.signal = signal


@contextmanager
def deferred_signals() -> Iterator[list[int]]:
    """Hold back the signals that ask us to stop, so that training can save its step first.

    This yields the list of signals received so far. Only a third signal stops the work at once, since
    torchrun may pass the first one on twice.
    """
    received: list[int] = []

    def remember(number: int, frame: object) -> None:
        received.append(number)
        if len(received) >= 3:
            raise KeyboardInterrupt

    old_handlers = {}
    if threading.current_thread() is threading.main_thread():  # no other thread may handle signals
        for number in signal.Signals:
            would_kill = (
                number.name in STOP_SIGNALS_IF_UNHANDLED and signal.getsignal(number) is signal.SIG_DFL
            )
            if number.name in STOP_SIGNALS or would_kill:
                old_handlers[number] = signal.signal(number, remember)
    try:
        yield received
    finally:
        for number, handler in old_handlers.items():
            signal.signal(number, handler)


def progress(items: Collection[Item], what: str) -> Iterable[Item]:
    """Go through the items, with a bar on stderr once that has taken a second."""
    from tqdm import tqdm

    return tqdm(items, what, delay=1, mininterval=1, leave=False, disable=len(items) < 2)


def unknown(kind: str, name: str, known: Collection[str]) -> UserError:
    """The error for a misspelt name, with the nearest one that exists."""
    message = f"unknown {kind} {name!r}."
    for nearest in difflib.get_close_matches(name.lower(), known, n=1):
        message += f" Did you mean {nearest!r}?"
    if len(known) > 20:
        return UserError(f"{message} See --help for the list.")
    return UserError(f"{message} Choose from: {', '.join(known)}.")


def match_case(name: str, known: Collection[str]) -> str:
    """The known name that differs from this one in letter case alone, or else the name as it is."""
    if name in known:
        return name
    return next((other for other in known if other.lower() == name.lower()), name)


def choice(kind: str, name: object, known: Collection[str]) -> str:
    """The known name that was meant, in any letter case. Any other is refused."""
    meant = match_case(str(name), known)
    if meant not in known:
        raise unknown(kind, meant, known)
    return meant


@contextmanager
def errors_in(place: object) -> Iterator[None]:
    """Say in which file, or in which part of it, a mistake is."""
    try:
        yield
    except UserError as error:
        raise UserError(f"{place}: {error}") from error


def explained(error: OSError) -> str:
    """A message for an error of the system: the path, what the system said of it, and a remedy."""
    if error.errno is None or error.strerror is None:  # a library's own message
        return str(error)
    remedy = REMEDIES.get(error.errno, "Check the disk or the connection, and your rights, and try again.")
    paths = [str(path) for path in (error.filename, error.filename2) if path is not None]
    if not paths:
        return f"{error.strerror}. {remedy}"
    return f"cannot use {' or '.join(paths)}: {error.strerror}. {remedy}"


def note(message: str) -> None:
    """Progress goes to stderr, so that stdout holds results alone."""
    print(message, file=sys.stderr, flush=True)


def warn(message: str) -> None:
    """Show a warning on stderr, or keep it for `held_warnings`."""
    held = _HELD_WARNINGS.get()
    if held is None:
        note(f"warning: {message}")
    elif message not in held:
        held.append(message)


@contextmanager
def held_warnings() -> Iterator[list[str]]:
    """Warnings go into this list and are shown only if a `UserError` follows, which they may explain."""
    held: list[str] = []
    before = _HELD_WARNINGS.set(held)
    try:
        try:
            yield held
        finally:
            _HELD_WARNINGS.reset(before)
    except UserError:
        for message in held:
            warn(message)
        raise


class PipeSafeStream:
    """A stream whose reader may leave, as `head` does, or `tee` on Ctrl-C. That must cost no work."""

    def __init__(self, stream: Any) -> None:
        self.stream = stream
        self.has_reader = stream is not None

    def write(self, text: str) -> int:
        self._try("write", text.encode(errors="backslashreplace").decode())  # a path may not be Unicode
        return len(text)

    def flush(self) -> None:
        self._try("flush")

    def __getattr__(self, name: str) -> Any:
        return getattr(self.stream, name)

    def _try(self, method: str, *arguments: str) -> None:
        """Call a method of the stream, unless its reader has left."""
        try:
            if self.has_reader:
                getattr(self.stream, method)(*arguments)
        except OSError as error:
            self.has_reader = False
            # Python flushes the stream at exit, which must not fail again.
            os.dup2(os.open(os.devnull, os.O_WRONLY), self.stream.fileno())
            # These errors mean a closed pipe, a closed terminal, and a closed pipe on Windows.
            if error.errno not in (errno.EPIPE, errno.EIO, errno.EINVAL):
                raise


@contextmanager
def surviving_closed_pipes() -> Iterator[None]:
    """Work goes on if whoever reads stdout or stderr goes away."""
    with redirect_stdout(PipeSafeStream(sys.stdout)), redirect_stderr(PipeSafeStream(sys.stderr)):
        yield
