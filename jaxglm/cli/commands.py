"""The commands and their options. Each imports its work when called, so `--help` is quick."""

import inspect
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option
from typer.models import OptionInfo

from jaxglm.cli.console import plain_failures
from jaxglm.version import __version__

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)


def _column(purpose: str) -> OptionInfo:
    return Option(metavar="COLUMN", help=purpose)


Data = Annotated[
    str, Argument(metavar="DATA", help="A CSV, TSV or Parquet file, a folder, or a quoted glob.")
]
Json = Annotated[bool, Option("--json", help="Print one JSON object instead of the tables.")]
Trust = Annotated[bool, Option("--trust", help="Let the formula run any Python code.")]
Errors = Annotated[
    str | None, Option(metavar="KIND", help="Standard errors: model, HC0 to HC3, or cluster.")
]
Changes = Annotated[
    list[str] | None,
    Option(
        "--set",
        metavar="KEY=VALUE",
        help="Set any config key, such as max_iter=200. May be repeated.",
    ),
]
_READER_OPTIONS = {
    "decimal": Annotated[
        str | None, Option(metavar="MARK", help="The decimal mark, where 1,234 is ambiguous.")
    ],
    "thousands": Annotated[str | None, Option(metavar="MARK", help="The thousands mark.")],
    "encoding": Annotated[
        str | None, Option(metavar="NAME", help="The text encoding, if not UTF-8.")
    ],
    "separator": Annotated[
        str | None,
        Option(metavar="CHAR", help="The separator, if not tab, semicolon, comma or bar."),
    ],
    "skip": Annotated[int | None, Option(metavar="N", help="The number of rows above the header.")],
    "missing": Annotated[
        list[str] | None,
        Option(
            metavar="TEXT", help="A cell that means missing, instead of NA etc. May be repeated."
        ),
    ],
}


def _reads_files(command: Callable[..., None]) -> Callable[..., None]:
    """Spell out a command's `**reader` as the reader's options: typer goes by the signature."""
    *own, _ = inspect.signature(command).parameters.values()
    shared = [
        inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)
        for name, annotation in _READER_OPTIONS.items()
    ]
    command.__signature__ = inspect.Signature([*own, *shared])  # type: ignore[attr-defined]
    return command


def _version(asked: bool) -> None:
    if asked:
        print("jaxglm", __version__)
        raise typer.Exit


@app.callback()
def _jaxglm(
    version: Annotated[
        bool, Option("--version", callback=_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """Fit generalised linear models to table files, on CPU, GPU or TPU."""


@app.command()
@plain_failures()
def run(
    config: Annotated[
        Path,
        Argument(metavar="CONFIG", help="A TOML file with data, formula and any fit keywords."),
    ],
    out: Annotated[
        Path | None,
        Option(metavar="DIR", help="A new or empty folder. By default, a numbered one in ./runs."),
    ] = None,
    changes: Changes = None,
    json: Json = False,
    trust: Trust = False,
) -> None:
    """Run the fit, sweep or batch that a config describes.

    It writes the model, its table, its plots and the resolved config to a folder of their own.

    \b
    jaxglm run configs/quickstart.toml --set family=negative_binomial
    """
    from jaxglm.cli import configs, jobs, report, runs

    job = jobs.Job(configs.resolve(configs.read(config), changes or []), trust)
    with runs.reserved(out, config.stem, job.config.get("checkpoint")) as folder:
        outcome = job.run()
        runs.write(folder, job.config, outcome)
    print(report.render(outcome, folder, json))


@app.command()
@plain_failures()
@_reads_files
def fit(
    context: typer.Context,
    data: Data,
    formula: Annotated[
        str, Argument(metavar="FORMULA", help='The model, such as "y ~ x + log(z) + C(g)".')
    ],
    family: Annotated[
        str,
        Option(
            metavar="NAME",
            help="gaussian, binomial, poisson, gamma, inverse_gaussian, tweedie, "
            "negative_binomial, quasipoisson, quasibinomial or multinomial.",
        ),
    ] = "gaussian",
    theta: Annotated[
        float | None, Option(help="The negative binomial's theta. Estimated if left out.")
    ] = None,
    power: Annotated[float | None, Option(help="The Tweedie power. Estimated if left out.")] = None,
    link: Annotated[
        str | None,
        Option(
            metavar="NAME",
            help="identity, log, logit, probit, cloglog, cauchit, inverse, inverse_squared, "
            "sqrt or softplus.",
        ),
    ] = None,
    weights: Annotated[
        str | None, _column("Prior weights; for a binomial proportion, the trials.")
    ] = None,
    freq_weights: Annotated[str | None, _column("How often each row occurs.")] = None,
    offset: Annotated[
        str | None, _column("Added to the linear predictor, such as a log exposure.")
    ] = None,
    clusters: Annotated[
        str | None, _column("Labels of correlated rows, for cluster errors.")
    ] = None,
    alpha: Annotated[float, Option(help="The strength of the penalty.")] = 0.0,
    l1_ratio: Annotated[float, Option(help="From 0 (ridge) to 1 (lasso).")] = 0.0,
    standardize: Annotated[
        bool, Option("--standardize", help="Penalise as if columns had unit variance.")
    ] = False,
    errors: Errors = None,
    stream: Annotated[
        bool, Option("--stream", help="Reread the files on each pass, to fit beyond memory.")
    ] = False,
    changes: Changes = None,
    out: Annotated[
        Path | None, Option(metavar="FILE", help="Save the model, as in model.npz.")
    ] = None,
    json: Json = False,
    trust: Trust = False,
    **reader: Any,
) -> None:
    """Fit a formula to a file, and print the coefficients.

    \b
    jaxglm fit data.csv "y ~ x + g" --family poisson --out model.npz
    """
    from jaxglm.cli import configs, jobs, report

    given = {key: value for key, value in _given(context.params).items() if key in configs.KEYS}
    job = jobs.Job(configs.resolve(configs.anchored(given, Path.cwd()), changes or []), trust)
    if out is not None:
        _check_target(out, job.files)
    outcome = job.run()
    shown = report.render(outcome, out, json)
    if out is not None:  # after the report, whose kind of errors the file then holds
        outcome.result.save(out)
    print(shown)


@app.command()
@plain_failures()
@_reads_files
def predict(
    model: Annotated[
        Path, Argument(metavar="MODEL", help="A saved fit, batch or sweep (its best fit is used).")
    ],
    data: Data,
    out: Annotated[
        Path | None,
        Option(
            metavar="FILE",
            help="A .csv, .tsv or .parquet file. By default, CSV on standard output.",
        ),
    ] = None,
    kind: Annotated[
        str, Option(metavar="mean|link", help="The mean, or the linear predictor.")
    ] = "mean",
    interval: Annotated[
        float | None,
        Option(
            metavar="LEVEL", help="Add confidence limits for the mean, at a level such as 0.95."
        ),
    ] = None,
    errors: Errors = None,
    offset: Annotated[
        str | None, _column("A column or a number. By default, the column used in fitting.")
    ] = None,
    unseen: Annotated[
        str,
        Option(
            metavar="error|reference",
            help="Refuse a new level, or score it as the reference level.",
        ),
    ] = "error",
    trust: Trust = False,
    **reader: Any,
) -> None:
    """Apply a saved model to a file of any size.

    There is one output row for each input row, in order. A row with a missing value gets NA.

    \b
    jaxglm predict model.npz new.csv --out predictions.csv
    """
    from jaxglm import scan
    from jaxglm.cli import predictions

    rows = scan(data, **_given(reader))
    if out is not None:
        _check_target(out, [model, *rows.files])
    loaded = predictions.load(model, trust)
    with predictions.destination(out) as path:
        request = predictions.Request(kind, interval, errors, offset, unseen)
        predictions.write(loaded, rows, path, request)


def _check_target(out: Path, inputs: Iterable[Path]) -> None:
    """Refuse an output file now, and not after the work."""
    out = out.expanduser()
    if out.exists() and any(out.samefile(path.expanduser()) for path in inputs):
        raise ValueError(
            f"--out '{out}' is one of the inputs, which it would overwrite. Choose another name."
        )
    if out.is_dir() or not out.parent.is_dir():
        raise ValueError(f"--out must name a file in a folder that exists, not '{out}'.")


def _given(options: dict[str, Any]) -> dict[str, Any]:
    """The options that have a value."""
    return {key: value for key, value in options.items() if value not in (None, (), [])}
