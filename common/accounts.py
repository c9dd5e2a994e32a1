"""The operating system's account that this process runs as."""

import functools
import os
import pwd


def system_user() -> str:
    """The account that this process runs as, which no environment variable can change."""
    return _name_of(os.getuid())


@functools.cache
def _name_of(uid: int) -> str:
    try:
        return pwd.getpwuid(uid).pw_name
    except KeyError:
        return f"uid {uid}"
