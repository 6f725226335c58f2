"""Reading ahead in a background thread."""

import queue
import threading
from collections.abc import Generator, Iterable, Iterator

_JOIN_SECONDS = 2  # long enough to finish an item, without hanging on a stuck one


def prefetch[T](iterator: Iterable[T], depth: int = 2) -> Generator[T, None, None]:
    """The same items, made by a thread that stays at most `depth` ahead. Its errors come here."""
    ready: queue.SimpleQueue[tuple[T] | BaseException] = queue.SimpleQueue()
    room = threading.Semaphore(depth)
    stopped = threading.Event()

    def work(items: Iterator[T]) -> None:
        try:
            while room.acquire() and not stopped.is_set():
                ready.put((next(items),))
            if isinstance(items, Generator):
                items.close()
        except BaseException as error:
            ready.put(error)

    worker = threading.Thread(
        target=work, args=(iter(iterator),), name="jaxglm-prefetch", daemon=True
    )
    worker.start()
    try:
        while True:
            message = ready.get()
            if isinstance(message, StopIteration):
                return
            if isinstance(message, BaseException):
                raise message
            room.release()
            yield message[0]
    finally:
        stopped.set()
        room.release()
        worker.join(timeout=_JOIN_SECONDS)
