"""One warning for whatever went wrong in a fit or a batch."""

import numpy as np

from jaxglm.errors import ConvergenceWarning, listing, warn
from jaxglm.fitting.monitor import Arrays
from jaxglm.inputs.schema import Schema
from jaxglm.results.record import Record
from jaxglm.solvers.status import Status

_POISSON = (
    "theta is infinite: the counts show no more dispersion than Poisson counts, so this is the "
    "Poisson fit."
)


def _culprits(schema: Schema, status: Status, results: Arrays, lane: int) -> str:
    """The columns that run off, or that float32 could not tell from others."""
    if status not in (Status.SEPARATION, Status.IMPRECISE, Status.BOUNDARY):
        return ""
    moving = results["aliased" if status == Status.IMPRECISE else "step"][lane]
    if status == Status.IMPRECISE and not moving.any():
        return ""
    size = np.abs(1.0 * moving).reshape(len(schema.names), -1).max(axis=1)
    first = int(schema.intercept and (size[1:] > 1e-3 * size.max()).any())
    if status == Status.SEPARATION and schema.intercept and not first and len(size) > 1:
        return (
            " Only the intercept is concerned, which no penalty holds: "
            "see whether y is constant, or lacks a class."
        )
    order = first + np.argsort(-size[first:], kind="stable")
    return (
        " Columns concerned: "
        f"{listing(schema.names[k] for k in order if size[k] >= 1e-3 * size.max())}."
    )


def warn_of_trouble(record: Record, results: Arrays, noun: str = "fits") -> None:
    edge, notes = results.get("edge", np.False_), []
    codes = np.where(
        edge & (results["status"] == Status.BOUNDARY.code), Status.CONVERGED.code, results["status"]
    )
    for code in np.unique(codes) if codes.any() else ():
        status, lanes = Status.from_code(code), np.flatnonzero(codes == code)
        if status.advice is not None:
            numbers = ", ".join(map(str, lanes[:5])) + ", ..." * (len(lanes) > 5)
            which = (
                "The fit"
                if len(codes) == 1
                else f"{len(lanes)} of {len(codes)} {noun} (numbers {numbers})"
            )
            culprits = _culprits(record.schema, status, results, int(lanes[0]))
            notes.append(f"{which} did not converge: {status.advice}{culprits}")
    if edge.any():
        which = "" if len(codes) == 1 else f"In {edge.sum()} of {len(codes)} {noun}: "
        other = (
            f"the estimate of {listing(record.estimated)} ran to the boundary of its range. "
            "Try another family."
        )
        notes.append(
            which + (_POISSON if record.likelihood.family.kind == "negative_binomial" else other)
        )
    if notes:
        warn("\n".join(notes), ConvergenceWarning)
