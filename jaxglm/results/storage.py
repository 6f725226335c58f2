"""The file format: a NumPy `.npz` archive of plain arrays and one JSON document.

See docs/saving.md.
"""

import json
import os
import zipfile
import zlib
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from jaxglm.atomic import atomic_path
from jaxglm.families import FAMILIES, LINKS, Family, Likelihood, Multinomial, as_family, as_link
from jaxglm.inputs.schema import Schema
from jaxglm.results.record import Record
from jaxglm.solvers.status import Status
from jaxglm.version import __version__

FORMAT = 1
_REQUIRED = (
    "coef",
    "status",
    "n_iter",
    "history",
    "objective",
    "deviance",
    "n_obs",
    "rank",
    "shrunk",
    "alpha",
    "l1_ratio",
)


class Saved(NamedTuple):
    kind: str
    record: Record
    arrays: dict[str, np.ndarray]
    extra: dict[str, Any]


def write(
    path: Any, kind: str, record: Record, arrays: Mapping[str, Any] | None = None, extra: Any = None
) -> None:
    family, link = record.likelihood.family, record.likelihood.link
    header = {
        "jaxglm_format": FORMAT,
        "jaxglm_version": __version__,
        "kind": kind,
        "family": {
            "name": family.name,
            "built_in": type(family) in FAMILIES.values(),
            "params": list(family.params),
            "shape": record.likelihood.shape,
        },
        "link": link and (link.name if LINKS.get(link.name) is link else "custom"),
        "schema": record.schema.to_json(),
        "estimated": record.estimated,
        "device": record.device,
        "statuses": list(Status),
        "extra": extra or {},
    }
    fixed = {f"family.{name}": value for name, value in family.params.items() if value is not None}
    contents = (
        {f"fits.{key}": values for key, values in record.values.items()}
        | fixed
        | dict(arrays or {})
    )
    with atomic_path(path) as temporary, open(temporary, "wb") as file:
        np.savez(file, header=np.frombuffer(json.dumps(header).encode(), np.uint8), **contents)


def _open(path: Any) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    with open(os.path.expanduser(path), "rb") as file:
        try:
            with np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
                # NumPy trusts an array's header before the checksum is reached, if it ever is.
                if archive.zip and (entry := archive.zip.testzip()):
                    raise ValueError(f"{entry} fails its checksum")
                arrays = dict(archive)
            header = json.loads(arrays.pop("header").tobytes())
            newer = header["jaxglm_format"] > FORMAT
        except (
            zipfile.BadZipFile,
            zlib.error,
            RuntimeError,  # a changed flag makes an entry look encrypted, or oddly compressed
            EOFError,
            OSError,
            ValueError,
            KeyError,
            TypeError,
            AttributeError,
        ) as error:
            raise ValueError(
                f"'{path}' is not a jaxglm model file, or is truncated or damaged ({error})."
            ) from None
    if newer:
        raise ValueError(
            f"'{path}' has format version {header['jaxglm_format']}, from a newer jaxglm. "
            f"This one reads up to version {FORMAT}: upgrade it."
        )
    return header, arrays


def _likelihood(
    header: dict[str, Any], arrays: dict[str, np.ndarray], family: Family | str | None, link: Any
) -> Likelihood:
    saved, shape = header["family"], tuple(header["family"]["shape"])
    if saved["built_in"]:
        if family is not None and as_family(family).name != saved["name"]:
            raise ValueError(
                f"The model was saved with the {saved['name']} family. Leave family out."
            )
        family = (
            Multinomial(shape[0]) if saved["name"] == "multinomial" else as_family(saved["name"])
        )
    elif not isinstance(family, Family) or sorted(family.params) != sorted(saved["params"]):
        raise ValueError(
            "The model has a custom family, which a file cannot hold. Pass the same one: "
            "load(path, family=...)."
        )
    if header["link"] == "custom" and not callable(link := link or family.parts.link):
        raise ValueError(
            "The model has a custom link, which a file cannot hold. Pass the same one: "
            "load(path, link=...)."
        )
    values = {name: arrays.get(f"family.{name}") for name in saved["params"]}
    family = family.with_params(
        **{name: v if v is None or v.ndim else v.item() for name, v in values.items()}
    )
    return Likelihood(
        family,
        header["link"] and as_link(link if header["link"] == "custom" else header["link"]),
        shape,
    )


def read(
    path: Any, family: Any, link: Any, trust: bool, context: Mapping[str, Any] | None
) -> Saved:
    header, arrays = _open(path)
    try:
        likelihood, schema = (
            _likelihood(header, arrays, family, link),
            Schema.from_json(header["schema"], trust, context),
        )
        known = {status.value: status.code for status in Status}
        codes = np.array([known[name] for name in header["statuses"]], np.int32)
        arrays |= {
            key: codes[arrays[key]] for key in ("fits.status", "fold_status") if key in arrays
        }
        values = {
            key.removeprefix("fits."): array
            for key, array in arrays.items()
            if key.startswith("fits.")
        }
        if len({len(values[key]) for key in _REQUIRED}) > 1 or values["coef"].shape[1:] != (
            len(schema.names),
            *likelihood.shape,
        ):
            raise IndexError("its arrays disagree in shape")
        for array in arrays.values():
            array.flags.writeable = False
        record = Record(schema, likelihood, values, tuple(header["estimated"]), header["device"])
        return Saved(header["kind"], record, arrays, header["extra"])
    except (KeyError, IndexError, TypeError, AttributeError) as error:
        raise ValueError(f"'{path}' is damaged: {error!r}.") from None
