import time


def until(condition, timeout=20):
    """Wait until `condition()` is true, and return its value."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"the condition was still {value!r} after {timeout} s"
        time.sleep(0.01)
    return value
