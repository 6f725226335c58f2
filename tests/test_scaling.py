"""Several devices, files, memory maps and checkpoints give the answers of one device with the rows
in memory.
"""

import json
import shutil
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path
from unittest import mock

import jax
import numpy as np
import pandas as pd
import pytest
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from numpy.testing import assert_allclose
from support import data, newton

import jaxglm as jg
from jaxglm.design import placement
from jaxglm.inputs import streaming
from jaxglm.objective.devices import Devices

X, Y = data(n=1001)
FRAME = pd.DataFrame(
    {"a": X[:, 0], "b": X[:, 1], "y": Y, "g": np.array(list("dcba"))[np.arange(1001) * 4 // 1001]}
)
FRAME = FRAME.assign(o=X[:, 2] / 5, site=np.arange(1001) % 50, fold=np.arange(1001) % 2)
MODEL = {"family": "poisson", "offset": "o"}
FORMULA, ADAM = "y ~ bs(a, df=4) + b + g", {"solver": "adam", "batch_size": 100, "epochs": 4}


ON_CPU = jax.default_backend() == "cpu"
on_three_cpus = pytest.mark.skipif(
    not ON_CPU, reason="it needs the three devices that a CPU is set to pose as"
)


@pytest.fixture(scope="module")
def single():
    return jg.fit(FORMULA, FRAME, clusters="site", **MODEL)


@on_three_cpus
def test_rows_divided_among_devices(single):
    fit = jg.fit(FORMULA, FRAME, clusters="site", devices="all", **MODEL)
    assert fit.device.startswith("3 ×")
    assert_allclose(fit.coef, single.coef, rtol=1e-8)
    assert_allclose(fit.std_errors(), single.std_errors(), rtol=1e-8)
    assert_allclose(fit.residuals(), single.residuals(), atol=1e-9)


@on_three_cpus
def test_minibatches_do_not_depend_on_the_number_of_devices():
    one, three = (
        jg.fit(FORMULA, FRAME, devices=count, validation=FRAME[:99], **ADAM, **MODEL)
        for count in (1, 3)
    )
    assert_allclose(three.coef, one.coef, atol=1e-10)
    assert_allclose(three.history["validation"], one.history["validation"])


def test_an_array_that_is_already_sharded_stays_where_it_is():
    x, y = data(n=30_000)
    sharded = jax.device_put(
        x.astype(np.float32), NamedSharding(Mesh(jax.devices(), "rows"), PartitionSpec("rows"))
    )
    fit = jg.fit(sharded, y, family="poisson")
    pieces = fit._record.training.problem.source.pieces
    addresses = [piece.rows.design.parts[0].values.unsafe_buffer_pointer() for piece in pieces]
    assert addresses == [shard.data.unsafe_buffer_pointer() for shard in sharded.addressable_shards]
    assert_allclose(fit.coef, newton("poisson", x, y)[0], atol=1e-6)


@on_three_cpus
def test_a_batch_is_divided_among_devices():
    responses = np.column_stack([Y, Y[::-1], Y + 1, 2 * Y, Y % 3])
    fits = jg.fit_many(X, responses, family="poisson", devices=2)
    sweep = jg.sweep(X, Y, family="poisson", grid={"alpha": [0, 0.1, 1]}, cv=2, devices=2)
    assert_allclose(fits.coef, [newton("poisson", X, y)[0] for y in responses.T], rtol=1e-8)
    assert_allclose(fits.std_errors()[4], newton("poisson", X, Y % 3)[1], rtol=1e-8)
    assert_allclose(
        sweep.scores, jg.sweep(X, Y, family="poisson", grid={"alpha": [0, 0.1, 1]}, cv=2).scores
    )


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """Each file has levels that the others lack, and each is read in several batches."""
    folder = tmp_path_factory.mktemp("files")
    FRAME[:300].to_csv(folder / "1.csv", index=False)
    FRAME[300:].to_parquet(folder / "2.parquet", row_group_size=100)
    with mock.patch.object(streaming, "BATCH_BYTES", 10_000):
        yield folder


def test_files_give_the_fit_errors_and_predictions_of_memory(files, single, tmp_path):
    fit = jg.fit(FORMULA, jg.scan(files), clusters="site", **MODEL)
    assert_allclose(fit.coef, single.coef, rtol=1e-7)
    assert_allclose(fit.std_errors(), single.std_errors(), rtol=1e-7)
    assert_allclose([fit.null_deviance, fit.aic], [single.null_deviance, single.aic])
    fit.predict(jg.scan(files), out=tmp_path / "out.parquet")
    assert_allclose(
        pd.read_parquet(tmp_path / "out.parquet")["mean"], single.predict(FRAME), rtol=1e-7
    )


def test_sweeps_and_minibatches_over_files(files, single):
    settings = {"grid": {"alpha": [0.01, 1]}, "cv": "fold"} | MODEL
    assert_allclose(
        jg.sweep(FORMULA, jg.scan(files), **settings).scores,
        jg.sweep(FORMULA, FRAME, **settings).scores,
        rtol=1e-6,
    )
    trained = jg.fit(FORMULA, jg.scan(files), **ADAM | {"epochs": 12}, **MODEL)
    assert single.deviance < trained.deviance < 1.01 * single.deviance


def test_a_file_that_changes_is_named(files, tmp_path):
    shutil.copytree(files, tmp_path / "copy")
    fit = jg.fit(FORMULA, jg.scan(tmp_path / "copy"), clusters="site", **MODEL)
    FRAME[:299].to_csv(tmp_path / "copy" / "1.csv", index=False)
    with pytest.raises(ValueError, match=r"1\.csv"):
        fit.std_errors()


def test_a_large_memory_map_is_streamed(tmp_path):
    np.save(tmp_path / "x.npy", X)
    with mock.patch.multiple(streaming, RESIDENT_BYTES=0, BATCH_BYTES=10_000):
        fit = jg.fit(mapped := np.load(tmp_path / "x.npy", mmap_mode="r+"), Y, family="poisson")
        assert fit._record.training.problem.source.largest < 400
        assert_allclose([fit.coef, fit.std_errors()], newton("poisson", X, Y), rtol=1e-7)
        mapped[500, 2] = 0
        with pytest.raises(ValueError, match="X has changed"):
            fit.std_errors("HC0")


def test_an_accelerator_without_float64_or_room_gets_float32_and_a_stream():
    x = X + np.array([1.7e9, 0, 0, 0])
    with mock.patch.multiple(
        Devices, on_cpu=False, has_float64=False, free_bytes=lambda self: 30_000
    ):
        fit = jg.fit(x, Y, family="poisson")
    source = fit._record.training.problem.source
    assert (type(source).__name__, source.layout.dtype) == ("Stream", np.float32)
    assert_allclose(fit.coef[1:], newton("poisson", X, Y)[0][1:], atol=1e-5)


@pytest.mark.parametrize("rows", [40, 1001])
def test_a_large_array_reaches_an_accelerator_whole_in_chunks(rows):
    with mock.patch.object(placement, "CHUNK_BYTES", 1000), jax.enable_x64(True):
        assert (np.asarray(placement._send_in_chunks(X[:rows], jax.devices()[0])) == X[:rows]).all()


def launch(code, *args):
    prelude = f"import sys; sys.path.insert(0, {str(Path(__file__).parent)!r})\n"
    return subprocess.Popen(
        [sys.executable, "-c", prelude + code, *map(str, args)], stdout=subprocess.PIPE, text=True
    )


HOST = """
import json, jax
jax.config.update("jax_cpu_collectives_implementation", "gloo")
number, address = int(sys.argv[1]), sys.argv[2]
jax.distributed.initialize(
    address, 2, number, coordinator_bind_address=address, cluster_detection_method="deactivate"
)
from test_scaling import *
rows = FRAME[:333] if number == 0 else FRAME[333:]
fit = jg.fit(FORMULA, rows, clusters="site", **MODEL)
found = [fit.coef, fit.std_errors(), jg.fit(FORMULA, rows, **ADAM, **MODEL).coef]
found.append(jg.fit(FORMULA, jg.scan(sorted(Path(sys.argv[3]).iterdir())[number]), **MODEL).coef)
try:
    jg.fit(X, Y - number, family="poisson")
except ValueError as error:
    print(json.dumps([[a.tolist() for a in found], str(error)]))
"""


@on_three_cpus
def test_two_processes_with_their_own_rows_get_one_fit(files, single):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{free.getsockname()[1]}"
    hosts = [launch(HOST, number, address, files) for number in range(2)]
    try:
        answers = [json.loads(host.communicate(timeout=240)[0].splitlines()[-1]) for host in hosts]
    finally:
        for host in hosts:
            host.kill()
    assert answers[0][0] == answers[1][0] and all(
        "outside the support" in error for _, error in answers
    )
    trained = jg.fit(FORMULA, FRAME, **ADAM, **MODEL).coef
    assert_allclose(
        answers[0][0], [single.coef, single.std_errors(), trained, single.coef], rtol=1e-6
    )


def long_run(kind, checkpoint=None, **changes):
    if kind == "training":
        settings = {"solver": "adam", "learning_rate": 0.01, "batch_size": 8, "epochs": 2000}
        return jg.fit(X, Y, family="poisson", checkpoint=checkpoint, **settings | changes)
    settings = {"grid": {"alpha": np.geomspace(1, 1e-3, 64)}, "cv": 5}
    return jg.sweep(
        *data(n=5000, p=60), family="poisson", checkpoint=checkpoint, **settings | changes
    )


@pytest.mark.parametrize(("kind", "stop"), [("training", signal.SIGINT), ("sweep", signal.SIGKILL)])
def test_a_killed_run_resumes_to_the_same_result(kind, stop, tmp_path):
    child = launch(
        "from test_scaling import *; long_run(*sys.argv[1:]); print('finished')", kind, tmp_path
    )
    try:
        while (
            len(list(tmp_path.glob("[a-z]*.npz"))) < (4 if kind == "sweep" and ON_CPU else 2)
            and child.poll() is None
        ):
            time.sleep(0.002)
        child.send_signal(stop)
        assert "finished" not in child.communicate(timeout=60)[0]
    finally:
        child.kill()
    (tmp_path / ".half-written.tmp.npz").write_bytes(b"PK")
    resumed = long_run(kind, tmp_path)
    assert (resumed.coef == long_run(kind).coef).all()
    with mock.patch("jaxglm.fitting.batch.descend"), mock.patch("jaxglm.fitting.epochs._run"):
        assert (long_run(kind, tmp_path).coef == resumed.coef).all()
    for name, value in [("data", {"weights": 2.0}), ("standardize", {"standardize": True})]:
        with pytest.raises(ValueError, match=f"different {name}"):
            long_run(kind, tmp_path, **value)


def test_a_batch_whose_last_part_is_a_single_fit(files):
    settings = {"grid": {"alpha": [0, 0.01, 0.1, 1, 2]}} | MODEL
    streamed, whole = (jg.sweep("y ~ a + b", rows, **settings) for rows in (jg.scan(files), FRAME))
    assert_allclose(streamed.coef, whole.coef, atol=1e-8)
