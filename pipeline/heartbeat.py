"""How slow work shows that it isn't hung. It beats as it goes, and whoever owns its thread may listen."""

import threading
from collections.abc import Callable

_thread = threading.local()


def listen(on_beat: Callable[[], None]) -> None:
    """From now on, each beat on this thread calls `on_beat`."""
    _thread.on_beat = on_beat


def beat() -> None:
    """Call it after a step of real work, or during a wait that has a time limit. A loop without end must not beat."""
    if on_beat := getattr(_thread, "on_beat", None):
        on_beat()
