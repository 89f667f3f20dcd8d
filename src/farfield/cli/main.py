"""The `farfield` command: exit status 2 for a fault in the input, 1 for any other stop, a traceback only for a bug."""

import errno
import io
import signal
import sys
import warnings
from collections.abc import Sequence
from typing import NoReturn

from typer.main import get_command

from farfield.cli.commands import app
from farfield.core.errors import InputError, RunError

RESUMABLE = ("auto", "benchmark", "demo", "reproduce", "train")
KEPT = "Any finished runs and checkpoints are kept: run the same command again to continue."
UNFINISHED = "The command did not finish."
REMEDIES = dict.fromkeys([errno.ENOSPC, errno.EDQUOT, errno.EFBIG], "Free some space.") | {
    errno.EACCES: "Check its permissions, and close any program that has it open."
}


def main(arguments: Sequence[str] | None = None) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # a Windows pipe may lack some letters of a name
    warnings.filterwarnings("ignore", "Image size .* exceeds limit")  # such a picture gets a message of our own
    words = sys.argv[1:] if arguments is None else arguments
    outcome = KEPT if words and words[0] in RESUMABLE else UNFINISHED
    for stop in (signal.SIGINT, signal.SIGTERM):
        signal.signal(stop, lambda number, frame: _exit(f"Stopped by {signal.Signals(number).name}. {outcome}", 1))
    try:
        get_command(app).main(arguments, prog_name="farfield")
    except InputError as error:
        _exit(f"Error: {error}", 2)
    except RunError as error:
        _exit(f"Error: {error}", 1)
    except OSError as error:
        place = f" at {error.filename}" if error.filename else ""
        remedy = REMEDIES.get(error.errno or 0, "Check that path.")
        _exit(f"Error: {error.strerror or error}{place}. {remedy} {outcome}", 1)


def _exit(message: str, status: int) -> NoReturn:
    print(message, file=sys.stderr)
    sys.exit(status)
