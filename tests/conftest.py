import jax
import pytest

jax.config.update(
    "jax_num_cpu_devices", 3
)  # the default stays one device; tests of sharding ask for the others


@pytest.fixture
def x64():
    with jax.enable_x64(True):
        yield


@pytest.fixture(autouse=True, scope="module")
def _release_programs():
    """A process can map only so many compiled programs."""
    yield
    jax.clear_caches()
