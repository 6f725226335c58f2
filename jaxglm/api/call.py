"""What the host-side verbs do around their work."""

import sys
from collections import ChainMap
from typing import Any

from jaxglm.fitting.monitor import Arrays
from jaxglm.fitting.parameters import unknown_parameters
from jaxglm.fitting.problem import Points, Problem
from jaxglm.inputs.intake import Intake
from jaxglm.inputs.options import Options
from jaxglm.results.record import Record
from jaxglm.tables.frames import is_frame


def options_for(x: Any, keywords: dict[str, Any]) -> Options:
    """The checked keywords. A formula may use the variables of the code that called the verb."""
    if isinstance(x, str) and keywords.get("context") is None and keywords.get("trust", True):
        caller = sys._getframe(2)
        keywords = keywords | {"context": ChainMap(dict(caller.f_locals), caller.f_globals)}
    return Options.of(keywords)


def record_of(
    problem: Problem, intake: Intake, asked: Points, points: Points, results: Arrays, *given: Any
) -> Record:
    """The record of finished fits, which from here on rely on nothing that the user could change
    unnoticed.
    """
    frame = next(filter(is_frame, given), None)
    snapshot = (
        None
        if frame is None
        else frame.clone()
        if hasattr(frame, "clone")
        else frame.copy(deep=False)
    )
    record = Record.of(
        problem, points, results, intake.table, snapshot, unknown_parameters(problem, asked)
    )
    problem.seal(points)
    return record
