"""Recording near Python's recursion limit, where any call may fail halfway through a record."""

import _thread
import sys
from collections.abc import Callable
from contextvars import copy_context

_FRAMES_NEEDED = 40


def _descend(frames: int) -> None:
    if frames:
        _descend(frames - 1)


def is_nearly_full() -> bool:
    """Whether this thread's stack has too little room to add a record or report its gap."""
    try:
        # The quick test: it raises unless the stack is deep. C calls use up the limit unseen.
        sys._getframe(sys.getrecursionlimit() // 5)
        _descend(_FRAMES_NEEDED)
    except ValueError:
        return False
    except RecursionError:
        return True
    return False


def on_a_new_stack(action: Callable[[], None]) -> None:
    """Runs `action` on a thread, waits for it, and raises what it raised."""
    raised: list[BaseException] = []
    # `threading` would itself need several frames.
    done = _thread.allocate_lock()

    def run() -> None:
        try:
            action()
        except BaseException as error:
            raised.append(error)
        finally:
            done.release()

    done.acquire()
    _thread.start_new_thread(copy_context().run, (run,))
    done.acquire()
    if raised:
        raise raised[0]
