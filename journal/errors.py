"""The base class of Jalon's errors, and the errors that a journal or a stored value can cause."""


class JalonError(Exception):
    """The base class of Jalon's errors. The message says what happened and what to try next."""


class JournalError(JalonError):
    """The journal can't be read or written. Whatever was already committed is safe. A `JalonError`."""


class InvalidJournal(JournalError):
    """The file or database is damaged, is not a journal, or has a later format."""


class Unreachable(JournalError):
    """The journal's server doesn't answer, or has dropped the transaction. A later attempt may succeed."""


class KeyNeeded(JournalError):
    """The run's hash chain is signed with a key that this process doesn't have."""


class OwnershipLost(JournalError):
    """Another owner has taken the run, so this one may append nothing more."""


class NoThread(JournalError, RuntimeError):
    """The process is at its limit of threads."""

    def __init__(self) -> None:
        super().__init__(
            "This process can't start another thread, so the work was not begun. "
            "Raise its limit on processes or memory, or run less at once, then try again."
        )


class Unstorable(JalonError, ValueError):
    """A value would not come back from the journal as it went in."""


def taken_over(run_id: str) -> OwnershipLost:
    return OwnershipLost(
        f"Another process has taken over run {run_id}, so this one has stopped running it. "
        f"Follow it with: jalon workflow {run_id}"
    )
