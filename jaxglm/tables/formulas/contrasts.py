"""The coding of a categorical whose formula names a reference level or other contrasts."""

import numpy as np
from formulaic.transforms.contrasts import Contrasts, CustomContrasts, TreatmentContrasts
from formulaic.utils.sentinels import UNSET

from jaxglm.errors import unknown
from jaxglm.tables.frames.coding import Coding
from jaxglm.tables.frames.levels import Level, plain

MAX_LEVELS = 5_000  # under contrasts other than treatment, which are a dense square matrix


def contrast_coding(name: str, levels: list[Level], given: object) -> Coding:
    """The coding of `C(name, given)`: one of formulaic's contrasts, its class, or a matrix."""
    contrasts = given() if isinstance(given, type) else given
    if isinstance(contrasts, TreatmentContrasts):
        return Coding.indicators(name, levels, _reference(name, levels, contrasts))
    if not isinstance(contrasts, Contrasts):
        contrasts = CustomContrasts(contrasts)
    names, matrix = _reduced_columns(name, levels, contrasts)
    if isinstance(contrasts, CustomContrasts):  # taken as given, beside an intercept or not
        return Coding(names, names, -1, levels, matrix, matrix)
    return Coding(Coding.indicators(name, levels).full, names, -1, levels, None, matrix)


def _reference(name: str, levels: list[Level], contrasts: TreatmentContrasts) -> int:
    if contrasts.base is UNSET:
        return levels.index(plain(contrasts.get_drop_field(levels, reduced_rank=False)))
    if plain(contrasts.base) not in levels:
        raise unknown(f"reference level in {name}:", contrasts.base, levels)
    return levels.index(plain(contrasts.base))


def _reduced_columns(
    name: str, levels: list[Level], contrasts: Contrasts
) -> tuple[list[str], list[list[float]]]:
    if len(levels) == 1:
        return [], [[]]
    if len(levels) > MAX_LEVELS:
        raise ValueError(
            f"{name} has {len(levels):,} levels, and the limit for these contrasts is "
            f"{MAX_LEVELS:,}. Use treatment contrasts, which have none."
        )
    try:
        matrix = contrasts.get_coding_matrix(levels, reduced_rank=True)
    except ValueError as error:
        raise ValueError(
            f"The contrasts in {name} do not fit its {len(levels)} levels: {error}"
        ) from error
    pattern = contrasts.get_factor_format(levels, reduced_rank=True)
    fields = contrasts.get_coding_column_names(levels, reduced_rank=True)
    names = [pattern.format(name=name, field=field) for field in fields]
    return names, np.asarray(matrix, float).tolist()
