"""Reading ahead in a background thread."""

import queue
import threading
from collections.abc import Generator, Iterable, Iterator
from typing import Any, TypeVar

T = TypeVar("T")


def prefetch(iterator: Iterable[T], depth: int = 2) -> Generator[T, None, None]:
    """The same items, made in a background thread that stays at most `depth` ahead. Its errors are raised here."""
    ready: queue.SimpleQueue[tuple[Any, BaseException | None]] = queue.SimpleQueue()
    room, stopped = threading.Semaphore(depth), threading.Event()

    def work(items: Iterator[T]) -> None:
        try:
            while room.acquire() and not stopped.is_set():
                ready.put((next(items), None))
            getattr(items, "close", lambda: None)()
        except BaseException as error:
            ready.put((None, error))

    worker = threading.Thread(
        target=work, args=(iter(iterator),), name="jaxglm-prefetch", daemon=True
    )
    worker.start()
    try:
        while True:
            item, error = ready.get()
            if isinstance(error, StopIteration):
                return
            if error is not None:
                raise error
            room.release()
            yield item
    finally:
        stopped.set()
        room.release()
        worker.join(timeout=2)  # long enough to finish an item, without hanging on a stuck one
