"""A model and its data, and the points of a batch at which to fit it."""

import math
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxglm.compiling import program
from jaxglm.design.basis import Basis, deviations
from jaxglm.families import Likelihood
from jaxglm.fitting.monitor import Arrays, Monitor
from jaxglm.inputs.options import Options
from jaxglm.inputs.penalties import PenaltyTerms
from jaxglm.inputs.schema import Schema
from jaxglm.objective import passes
from jaxglm.objective.devices import concurrently
from jaxglm.objective.lanes import Common, Lanes, over_lanes
from jaxglm.objective.sources import Memory, Source
from jaxglm.penalty import Penalty
from jaxglm.solvers.start import Null, null_model

GROUPS_AT_ONCE = 8  # on an accelerator


class Points(NamedTuple):
    """What differs among the fits of a batch. Each array has an entry per fit."""

    alpha: np.ndarray
    l1_ratio: np.ndarray
    fold: np.ndarray  # held out; −1 for none
    member: np.ndarray  # which response, candidate or bootstrap draw
    params: dict[str, np.ndarray]  # of the family
    training: dict[str, np.ndarray]  # settings of an optax run
    tilt: np.ndarray | None = None

    @classmethod
    def of(cls, options: Options, count: int = 1) -> "Points":
        alpha, l1_ratio = (
            np.full(count, float(options.alpha)),
            np.full(count, float(options.l1_ratio)),
        )
        return cls(alpha, l1_ratio, np.full(count, -1), np.arange(count), {}, {})

    @property
    def size(self) -> int:
        return len(self.alpha)

    def take(self, index: Any) -> "Points":
        return jax.tree.map(lambda values: values[index], self)


class Members(NamedTuple):
    """Per-row columns that differ among fits.

    `columns` gives those of some members, each as (members, rows).
    """

    columns: Callable[[np.ndarray], dict[str, Any]]
    basis: Basis | None = None  # of the members' own column of X, if they have one


@program(2, 3)
def _null(lanes: Lanes, survey: passes.Sums, width: int, intercept: bool) -> Null:
    def one(lane: Lanes, survey: passes.Sums) -> Null:
        return null_model(lane.likelihood.value.with_params(lane.params), survey, width, intercept)

    return over_lanes(one, len(lanes.fold), lanes, survey)


class Task(NamedTuple):
    """A few points, ready to run side by side."""

    source: Source
    lanes: Lanes
    points: Points

    def total(self, kernel: Callable, *args: Any, **options: Any) -> Any:
        return self.source.total(kernel, self.lanes, *args, **options)

    def each(self, kernel: Callable, *args: Any, **options: Any) -> np.ndarray:
        return self.source.each(kernel, self.lanes, *args, **options)

    def null(self, width: int) -> Null:
        """Each lane's start, for a design with `width` columns."""
        null = _null(
            self.lanes,
            self.total(passes.survey),
            width,
            self.source.layout.intercept,
            effort="none",
        )
        return self.source.layout.devices.fetch(null)


@dataclass
class Problem:
    source: Source
    likelihood: Likelihood
    schema: Schema
    options: Options
    terms: PenaltyTerms
    n_obs: Any
    monitor: Monitor = field(default_factory=Monitor)
    n_clusters: int = 0
    members: Members | None = None
    validation: Source | None = None
    replicas: tuple[
        Source, ...
    ] = ()  # copies of the rows on further devices, which share out a batch
    check_finite: Callable[[], None] = lambda: (
        None
    )  # a large X is searched for NaN only once a sum shows one
    known_moments: dict[int, np.ndarray] = field(default_factory=dict)

    @property
    def dtype(self) -> Any:
        return self.source.layout.dtype

    @property
    def classes(self) -> int:
        return math.prod(self.likelihood.shape)

    @property
    def size(self) -> int:
        """The number of coefficients."""
        return len(self.terms.factor) * self.classes

    def task(self, points: Points, source: Source | None = None, without: str = "") -> Task:
        """`without` names a column of the members that is not needed, and so is not copied."""
        source = source or self.source
        if self.members is not None and source is not self.validation:
            assert isinstance(source, Memory)
            own = self.members.columns(points.member)
            source = source.owning(
                {name: values for name, values in own.items() if name != without}
            )
        params = {name: values.astype(self.dtype) for name, values in points.params.items()}
        likelihood = jax.tree.map(lambda value: np.asarray(value, self.dtype), self.likelihood)
        return Task(source, Lanes(Common(likelihood), params, points.fold, {}), points)

    def seal(self, points: Points) -> None:
        """Let go of the user's arrays, once fitting is over."""
        if not self.source.seal():
            probe = np.full((1, self.size), 1e-3, self.dtype)
            self.task(points.take([0])).total(passes.sums, probe, np.ones(1, bool))
        self.check_finite, self.replicas, self.options.context = lambda: None, (), None

    def basis(self, points: Points) -> Basis:
        """With a leading axis if the points differ in it."""
        basis = self.source.layout.basis
        if self.members is None or self.members.basis is None:
            return basis
        pairs = zip(basis, self.members.basis, strict=True)
        return Basis(
            *(np.column_stack([np.tile(a, (points.size, 1)), b[points.member]]) for a, b in pairs)
        )

    def moments(self, points: Points) -> tuple[np.ndarray, np.ndarray]:
        """Each column's weighted mean and mean square over each point's training rows, in the
        design's coordinates.
        """

        def compute(points: Points) -> np.ndarray:
            sums = self.task(points._replace(params={})).total(passes.moments)
            found = (
                np.stack([sums["first"], sums["second"]], axis=1)
                / np.asarray(sums["weight"])[:, None, None]
            )
            if not np.isfinite(found).all():
                self.check_finite()
            return found

        if self.members is not None:
            return tuple(compute(points).swapaxes(0, 1))  # type: ignore[return-value]
        for k, fold in enumerate(points.fold):
            if fold not in self.known_moments:
                self.known_moments[fold] = compute(points.take([k]))[0]
        return tuple(np.stack([self.known_moments[fold] for fold in points.fold], axis=1))  # type: ignore[return-value]

    def penalty(self, points: Points) -> Penalty:
        scale = self.basis(points).scale.astype(self.dtype)
        weight = (
            deviations(*self.moments(points))
            if self.options.standardize and points.alpha.any()
            else 1 / scale
        )
        alpha, l1_ratio = points.alpha[:, None], points.l1_ratio[:, None]
        penalty = self.terms.penalty(
            alpha, l1_ratio, scale, weight, self.classes, bool((alpha * l1_ratio).any())
        )
        return (
            penalty
            if points.tilt is None
            else penalty._replace(tilt=points.tilt.astype(self.dtype))
        )

    def width(self, count: int, numbers: float, most: int = 256) -> int:
        """How many of `count` lanes to run side by side, if each needs this many numbers."""
        devices = self.source.layout.devices
        if self.members is not None:
            numbers += 3 * self.source.n_rows
        room = (
            2**27
            if devices.on_cpu
            else min(devices.gather(devices.free_bytes())) / (2 * GROUPS_AT_ONCE)
        )
        most = int(min(most if devices.on_cpu else 256 * most, max(room / 8 / numbers, 1)))
        if count <= 2 or most <= 2:
            return min(count, most)
        width = -(-count // -(-count // most))
        step = 1 << max(
            width.bit_length() - 3, 1
        )  # a few sizes serve all counts, so few programs are compiled
        return -(-width // step) * step

    def in_groups(
        self,
        function: Callable[[np.ndarray], Arrays],
        count: int,
        width: int,
        compiled: bool = False,
    ) -> Arrays:
        """Apply a function to each group of lane numbers, and join the results.

        Each core takes a group, unless the cores would do better to share the rows of each pass. On
        an accelerator that lets the host prepare and collect some groups while others run.
        """
        devices, results, lock = self.source.layout.devices, dict[str, Any](), threading.Lock()
        together = (
            (compiled or self.source.n_rows < 2**14)
            and len(devices.all) == 1
            and isinstance(self.source, Memory)
        )
        room = threading.Semaphore(count if devices.on_cpu else GROUPS_AT_ONCE)

        def run(index: np.ndarray) -> None:
            with room:
                part = devices.fetch(function(index))
            with lock:
                put(results, index[:0], {key: values[:0] for key, values in part.items()}, count)
            size = index[-1] + 1 - index[0]
            put(
                results,
                slice(index[0], index[0] + size),
                {key: values[:size] for key, values in part.items()},
                count,
            )

        if count == width:
            return {key: np.array(values) for key, values in function(np.arange(count)).items()}
        list((concurrently if together else map)(run, groups(np.arange(count), width)))
        return results


def put(results: Arrays, index: np.ndarray | slice, part: Arrays, count: int) -> None:
    """File the results of some of `count` lanes."""
    for key, values in part.items():
        if key not in results:
            results[key] = np.zeros((count, *values.shape[1:]), values.dtype)
        results[key][index] = values


def groups(lanes: np.ndarray, width: int) -> Iterator[np.ndarray]:
    """Runs of exactly `width` lanes; the last repeats its final lane to fill up."""
    for start in range(0, len(lanes), width):
        yield lanes[np.minimum(np.arange(start, start + width), len(lanes) - 1)]
