"""What long work keeps and shows on its way: checkpoints and a progress bar."""

import hashlib
import json
import threading
import time
import zipfile
from collections.abc import Callable
from pathlib import Path
from tokenize import TokenError
from typing import Any

import jax
import numpy as np

from jaxglm.atomic import atomic_path

FORMAT = 1
QUIET_SECONDS = 2
Arrays = dict[str, Any]
DAMAGED = (zipfile.BadZipFile, ValueError, EOFError, OSError, RuntimeError, TokenError)


def digest(tree: Any) -> str:
    """A hash of nested arrays and plain values."""
    leaves, structure = jax.tree.flatten(tree)
    hashed = hashlib.sha256(str(structure).encode())
    for leaf in leaves:
        if not isinstance(leaf, np.ndarray | jax.Array) or leaf.dtype == object:
            hashed.update(repr(leaf).encode())
            continue
        array = np.atleast_1d(leaf)
        hashed.update(f"{array.dtype}{array.shape}".encode())
        step = max(2**22 * len(array) // max(array.size, 1), 1)
        for start in range(0, len(array), step):
            hashed.update(np.ascontiguousarray(array[start : start + step]).data)
    return hashed.hexdigest()[:32]


class Journal:
    """A folder of finished steps, each filed under a hash of its inputs.

    The work is deterministic, so running it again finds each step done until it reaches the place
    where it stopped.
    """

    def __init__(self, folder: Path, identity: dict[str, str]) -> None:
        self.folder, manifest = folder, folder / "checkpoint.json"
        if not manifest.exists():
            folder.mkdir(parents=True, exist_ok=True)
            with atomic_path(manifest) as path:
                path.write_text(json.dumps({"format": FORMAT, "identity": identity}, indent=1))
        try:
            saved = json.loads(manifest.read_text())
            version, known = saved["format"], saved["identity"]
        except (ValueError, KeyError, TypeError):
            raise ValueError(
                f"'{manifest}' is not a jaxglm checkpoint. Use another folder."
            ) from None
        if version > FORMAT:
            raise ValueError(
                f"The checkpoint in '{folder}' is from a newer jaxglm. "
                "Upgrade, or use another folder."
            )
        if changed := sorted(
            key for key in {*identity, *known} if identity.get(key) != known.get(key)
        ):
            raise ValueError(
                f"The checkpoint in '{folder}' was made with different {', '.join(changed)}. "
                "Undo the change to resume, or use a new folder."
            )

    def read(self, name: str) -> Arrays | None:
        if not (path := self.folder / f"{name}.npz").exists():
            return None
        try:
            with path.open("rb") as file, np.load(file) as saved:
                return dict(saved)
        except DAMAGED as error:
            raise ValueError(
                f"The checkpoint file '{path}' is damaged ({error}). "
                "Delete it, and its step will be computed again."
            ) from None

    def write(self, name: str, arrays: Arrays) -> None:
        with atomic_path(self.folder / f"{name}.npz") as path:
            np.savez(path, **arrays)

    def under(self, name: str) -> list[Path]:
        return sorted(self.folder.glob(f"{name}-*.npz"))

    def forget(self, name: str, spare: int = 0) -> None:
        for path in self.under(name)[: -spare or None]:
            path.unlink(missing_ok=True)


class Monitor:
    """One call's journal, if it has one, and its progress bar, which appears only once the call has
    proved slow.
    """

    def __init__(self, progress: bool | None = False, journal: Journal | None = None) -> None:
        self.journal, self._progress, self._started = journal, progress, time.monotonic()
        self.agree: Callable[[Any], list] = lambda value: [value]
        self._bar: Any = None
        self._interrupted = False
        self._done, self._total, self._unit, self._lock = 0, 0, "pass", threading.Lock()

    def recall(self, kind: str, inputs: Any, compute: Callable[[str], Arrays]) -> Arrays:
        """`compute`'s result, from the journal if it is there.

        It is given a name under which to file its own steps.
        """
        if self.journal is None:
            return compute(kind)
        name = f"{kind}-{digest(inputs)}"
        found = self.journal.read(name)
        # Processes may have stopped a step apart, and must all redo a step that any of them lacks.
        if not all(self.agree(found is not None)) or found is None:
            found = compute(name)
            self.journal.write(name, found)
            self.journal.forget(name)
        return found

    def keep(self, name: str, step: int, state: Any) -> None:
        """Save a loop's state.

        The one before stays too, in case another process never saved this one.
        """
        if self.journal is not None:
            leaves = {f"leaf{k}": np.asarray(leaf) for k, leaf in enumerate(jax.tree.leaves(state))}
            self.journal.write(f"{name}-{step:09}", leaves)
            self.journal.forget(name, spare=2)

    def resume(self, name: str, state: Any) -> tuple[int, Any]:
        """The last step that `keep` saved in every process, and the state there; or 0 and this
        state.
        """
        if self.journal is None:
            return 0, state
        steps = set.intersection(
            *map(set, self.agree([int(path.stem[-9:]) for path in self.journal.under(name)]))
        )
        if not steps or (saved := self.journal.read(f"{name}-{max(steps):09}")) is None:
            return 0, state
        return max(steps), jax.tree.unflatten(
            jax.tree.structure(state), [saved[f"leaf{k}"] for k in range(len(saved))]
        )

    def expect(self, total: int, unit: str) -> None:
        """Count in this unit from now on, unless a larger one has been set."""
        if not self._total or unit == self._unit:
            self._total, self._unit = self._total + total, unit

    def advance(self, count: int, unit: str) -> None:
        if self._interrupted:
            raise KeyboardInterrupt  # in a worker thread, which the main thread has left behind
        if self._progress is False:
            return
        with self._lock:
            self._done += count * (unit == self._unit)
            if self._bar is None and (
                self._progress or time.monotonic() - self._started > QUIET_SECONDS
            ):
                from tqdm.auto import tqdm

                self._bar = tqdm(
                    unit=self._unit,
                    desc="jaxglm",
                    leave=False,
                    disable=False if self._progress else None,
                )
            if self._bar is not None:
                self._bar.total, self._bar.unit, self._bar.n = (
                    self._total or None,
                    self._unit,
                    self._done,
                )
                self._bar.refresh()

    def close(self, finished: bool) -> None:
        self._interrupted = not finished
        if self._bar is not None:
            self._bar.close()
        self.journal, self._bar, self._progress = None, None, False
