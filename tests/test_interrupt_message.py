"""What a command says when it has to stop."""

import errno
import signal

import pytest

import farfield


def disk_is_full(*arguments, **options):
    raise OSError(errno.ENOSPC, "No space left on device", "out/file")


def terminated(*arguments, **options):
    signal.raise_signal(signal.SIGTERM)


@pytest.mark.parametrize(("stop", "cause"), [(disk_is_full, "at out/file. Free some space"), (terminated, "SIGTERM")])
@pytest.mark.parametrize(
    ("command", "resumes"),
    [
        ("auto .", True),
        ("benchmark .", True),
        ("train .", True),
        ("adapt . .", False),
        ("check . .", False),
        ("evaluate . .", False),
        ("export .", False),
        ("predict . .", False),
    ],
)
def test_only_a_command_that_resumes_speaks_of_checkpoints(command, resumes, stop, cause, cli, monkeypatch):
    monkeypatch.setattr(farfield, command.split()[0], stop)
    stopped = cli(*command.split(), "--out", "out")
    assert stopped.status == 1 and cause in stopped.err
    assert ("checkpoint" in stopped.err) == resumes != ("did not finish" in stopped.err)
