"""Some modules are imported at their first use, to keep start-up quick. That must not fail in a brief shortage."""

import errno
import sys
import time

SHORTAGES = (errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.ENOBUFS)


def ensure_imported(module: str) -> None:
    """Call this before a late `import`. It waits up to 5 s for a descriptor, and leaves any error to that statement."""
    for _ in range(100):
        if module in sys.modules:
            return
        try:
            __import__(module)
        except OSError as error:
            if error.errno not in SHORTAGES:
                return
            time.sleep(0.05)
