"""Changing a small file where it lies, with nobody able to see it half changed.

Replacing a file allocates an inode and frees another, with its blocks, which can cost ten times as much.
Linux grants a write lease only if nobody else has the file open, and keeps whoever opens it waiting until
the lease is given up. One write within one page is not cut short by a kill, and needs no more space.
"""

from __future__ import annotations

import fcntl
import os
import signal
import sys

_PAGE = 4096


def overwrite(path: str, content: bytes) -> bool:
    """False if the file has to be replaced instead. Spaces fill what is left of a longer file."""
    if sys.platform != "linux" or len(content) > _PAGE:
        return False
    try:
        fd = os.open(path, os.O_WRONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
    except OSError:
        return False
    try:
        status = os.fstat(fd)
        # Another link may be a backup.
        if status.st_nlink != 1 or status.st_size > _PAGE:
            return False
        # A waiting reader is announced with a signal. The default, SIGIO, would end the process.
        fcntl.fcntl(fd, fcntl.F_SETSIG, signal.SIGURG)
        fcntl.fcntl(fd, fcntl.F_SETLEASE, fcntl.F_WRLCK)
        try:
            padded = content.ljust(status.st_size)
            return os.write(fd, padded) == len(padded)
        finally:
            # Closing would not do, if a fork has copied the descriptor.
            fcntl.fcntl(fd, fcntl.F_SETLEASE, fcntl.F_UNLCK)
    except OSError:
        return False
    finally:
        os.close(fd)
