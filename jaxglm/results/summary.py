"""A fit's summary, as text and as HTML."""

import contextlib
import html
from typing import Any

import numpy as np

from jaxglm.results import inference
from jaxglm.results.record import Record
from jaxglm.solvers.status import Status

_STARS = ((0.001, "***"), (0.01, "**"), (0.05, "*"), (0.1, "."))


class Summary(str):
    """Text that shows as itself at a prompt and in a notebook."""

    def __repr__(self) -> str:
        return str(self)

    def _repr_html_(self) -> str:
        return f"<pre>{html.escape(self)}</pre>"


def _number(value: float, digits: int = 6) -> str:
    return "NA" if np.isnan(value) else f"{value:.{digits}g}"


def _column(values: np.ndarray) -> list[str]:
    """With one number of decimals, so that the points line up, unless the sizes differ too much for
    that.
    """
    sizes = np.abs(values[np.isfinite(values) & (values != 0)])
    if len(sizes) and (sizes.min() < 1e-4 or sizes.max() >= 1e7):
        return ["NA" if np.isnan(value) else f"{value:.4e}" if value else "0" for value in values]
    decimals = max(3 - int(np.floor(np.log10(sizes.min()))), 2) if len(sizes) else 0
    return ["NA" if np.isnan(value) else f"{value:.{decimals}f}" for value in values]


def _p_value(p: float) -> str:
    return (
        "NA" if np.isnan(p) else "<2e-16" if p < 2e-16 else f"{p:.1e}" if p < 1e-4 else f"{p:.4f}"
    )


def _coefficients(record: Record, table: dict[str, np.ndarray], letter: str) -> list[str]:
    labels = [
        label if isinstance(label, str) else f"{label[1]}: {label[0]}"
        for label in inference.coefficient_labels(record)
    ]
    by_class = list(np.arange(len(labels)).reshape(len(record.schema.names), -1).T)
    shown = [k for k in by_class if np.nan_to_num(table["coef"][k]).any()]
    order = np.concatenate(shown or by_class).tolist()
    table = {key: values[order] for key, values in table.items()}
    columns = [["", *(labels[k] for k in order)], ["Estimate", *_column(table["coef"])]]
    stars = [""] * (len(order) + 1)
    if "std_error" in table:
        columns.append(["Std. error", *_column(table["std_error"])])
        columns.append(
            [
                f"{letter} value",
                *("NA" if np.isnan(value) else f"{value:.2f}" for value in table["statistic"]),
            ]
        )
        columns.append([f"Pr(>|{letter}|)", *map(_p_value, table["p_value"])])
        stars[1:] = (
            next((mark for limit, mark in _STARS if p < limit), "") for p in table["p_value"]
        )
    widths = [max(map(len, column)) for column in columns]
    padded = [
        [cell.rjust(w) if k else cell.ljust(w) for cell in column]
        for k, (column, w) in enumerate(zip(columns, widths, strict=True))
    ]
    lines = ["  ".join(cells).rstrip() for cells in zip(*padded, stars, strict=True)]
    return lines + (
        ["---", "Significance: *** 0.001, ** 0.01, * 0.05, . 0.1"] if any(stars) else []
    )


def _statistics(record: Record) -> list[str]:
    values, lines = record.values, []
    df_null = values["n_obs"][0] - record.schema.intercept * max(
        int(np.prod(record.likelihood.shape)) - 1, 1
    )
    with contextlib.suppress(
        ValueError
    ):  # a loaded point of a sweep, or a vast penalised fit, lacks some of these
        lines.append(
            f"    Null deviance: {_number(record.null_deviance[0], 7)} on {df_null:.10g} degrees "
            "of freedom"
        )
    lines.append(f"Residual deviance: {_number(values['deviance'][0], 7)}")
    with contextlib.suppress(ValueError):
        lines[-1] += f" on {round(record.df_resid[0], 2):.10g} degrees of freedom"
        lines.append(
            f"Dispersion: {_number(record.dispersion[0])} "
            f"({'estimated' if record.estimates_dispersion else 'fixed'})"
        )
        if np.isfinite(loglik := record.loglik[0]):
            lines.append(
                f"Log-likelihood: {_number(loglik, 7)}    AIC: "
                f"{_number(2 * (record.n_parameters[0] - loglik), 7)}"
            )
    return lines


def summarise(record: Record, kind: str | None, clusters: Any) -> Summary:
    values, family, kind = (
        record.values,
        record.likelihood.family,
        record.resolve_kind(kind, clusters),
    )
    params = dict(family.params) | {name: values[0] for name, values in record.params.items()}
    described = "".join(
        f", {name} = "
        f"{_number(value) if np.ndim(value) == 0 else value}"
        f"{' (estimated)' * (name in record.estimated)}"
        for name, value in params.items()
    )
    status, table = (
        Status.from_code(values["status"][0]),
        inference.columns(record, kind, clusters, 0.95, False),
    )
    lines = [f"Formula: {record.schema.formula}"] if record.schema.formula else []
    lines.append(f"Family: {family.name}, {record.likelihood.link_name} link{described}")
    with contextlib.suppress(ValueError):  # an older file, or a loaded point of a sweep, has none
        lines += [
            f"Standard error of {name}: {_number(errors[0])}"
            for name, errors in record.parameter_errors.items()
            if np.isfinite(errors[0])
        ]
    if (classes := record.schema.classes) is not None and not record.likelihood.shape:
        other, event = classes.tolist()
        lines.append(f"Event: {event!r}, against {other!r}")
    lines.append(f"Observations: {values['n_obs'][0]:,}")
    if aside := values["n_obs"][0] - record.n_informative[0]:
        lines[-1] += f", of which {aside:,.10g} are predicted perfectly and set aside"
    count = record.n_clusters(clusters) if kind == "cluster" else None
    if count is not None:
        tests = f" (t on {count[0] - 1:,} degrees of freedom)" if "std_error" in table else ""
        lines.append(f"Clusters: {count[0]:,}{tests}")
    if values["alpha"][0]:
        lines.append(
            f"Penalty: alpha = {values['alpha'][0]:g}, l1_ratio = {values['l1_ratio'][0]:g}"
        )
    aliased = np.isnan(values["coef"][0]).reshape(len(record.schema.names), -1).any(axis=1).sum()
    notes = [f"{aliased} aliased with earlier columns"] * bool(aliased)
    if record.limiting[0]:
        notes.append(f"{record.infinite.sum()} infinite, with no standard error")
    if kind != "model" and "std_error" in table:
        notes.append(f"{kind} standard errors")
    lines += ["", f"Coefficients{' (' + '; '.join(notes) + ')' if notes else ''}:"]
    letter = "t" if record.estimates_dispersion or record.few_samples or count is not None else "z"
    lines += _coefficients(record, {key: column[0] for key, column in table.items()}, letter)
    if not record.textbook[0]:
        lines.append(
            "No standard errors: the fit "
            f"{'is penalised or bounded' if values['shrunk'][0] else 'has not converged'}."
        )
    lines += [
        "",
        *_statistics(record),
        f"Status: {status} after {values['n_iter'][0]} iterations, on {record.device}",
    ]
    return Summary("\n".join(lines + ([f"Warning: {status.advice}"] if status.advice else [])))
