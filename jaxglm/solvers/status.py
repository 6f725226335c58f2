"""How a fit ended."""

from enum import StrEnum


class Status(StrEnum):
    """A `Fit` holds one of these. Inside JAX programs it is the integer `code`."""

    CONVERGED = "converged"
    RUNNING = "running"
    MAX_ITER = "max_iter"
    STALLED = "stalled"
    DIVERGED = "diverged"
    SEPARATION = "separation"
    BOUNDARY = "boundary"
    IMPRECISE = "imprecise"
    INVALID_START = "invalid_start"
    FINISHED = "finished"
    EARLY_STOPPED = "early_stopped"

    @property
    def code(self) -> int:
        return _CODES[self]

    @classmethod
    def from_code(cls, code: int) -> "Status":
        return _STATUSES[int(code)]

    @property
    def advice(self) -> str | None:
        """The cause and the remedy, for a status that calls for a warning."""
        return _ADVICE.get(self)


_STATUSES = list(Status)
_CODES = {status: code for code, status in enumerate(Status)}
_ADVICE = {
    Status.MAX_ITER: (
        "the solver ran out of iterations before it converged. "
        "Raise max_iter, or add a penalty (alpha)."
    ),
    Status.STALLED: (
        "the solver stalled before it converged: no step lowers the objective. "
        "Look for extreme values or nearly "
        "collinear columns, try another start, or add a penalty (alpha)."
    ),
    Status.DIVERGED: "training diverged. Lower the learning rate, or clip the gradient.",
    Status.SEPARATION: (
        "separation: some responses are predicted perfectly, so a maximum-likelihood estimate "
        "does not exist and "
        "coefficients run off to infinite values. "
        "Any standard errors shown are those of the limiting fit. For finite estimates, "
        "add a penalty (alpha), or drop or merge the columns concerned."
    ),
    Status.BOUNDARY: (
        "the optimum lies on the boundary of the domain: "
        "a fitted mean, or an estimated parameter, is at the edge "
        "of what the family allows. "
        "Use a link that cannot leave the domain, such as the family's default."
    ),
    Status.IMPRECISE: (
        "float32 has too few digits for these data: columns are nearly collinear, or the response "
        'is very large beside its spread. Use dtype="float64", or centre the response and any '
        "variable whose powers you take."
    ),
    Status.INVALID_START: (
        "the loss is not finite at the starting point, so the fit did not converge. "
        "Pass start= with coefficients "
        "whose means are all valid, or use the family's default link."
    ),
}
