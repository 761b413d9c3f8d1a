"""A suite that guards a layer's error and its predicted time. Copy this folder to start yours.

pytest                                                  # ranks are threads
mpiexec -n 4 pytest --with-mpi --junitxml report.xml    # ranks are processes; needs pytest-mpi
"""

import numpy as np
import pytest

import mc2emu
from layer import down_projection, sum_in_int8
from mc2emu.testing import assert_matches, gpt2_sample, measure_error

INT8_SQNR_DB, BFLOAT16_SQNR_DB = 34, 46
MOST_US = 60


@pytest.mark.ranks(4)
def test_the_error_on_real_activations(comm: mc2emu.Communicator) -> None:
    partials = gpt2_sample(comm.size)
    total = sum_in_int8(comm, partials[comm.rank])
    exact = np.sum(partials, axis=0, dtype=np.float64)
    assert measure_error(total, exact).median_row_sqnr_db >= INT8_SQNR_DB


@pytest.mark.ranks(4, machine="atlas-a2")
def test_the_error_and_the_predicted_time_of_the_layer(comm: mc2emu.Communicator) -> None:
    rng = np.random.default_rng(0)
    x, weight = (rng.standard_normal((4, *s)).astype("bfloat16") for s in [(64, 256), (256, 512)])
    with mc2emu.record(comm) as recording:
        y = down_projection(comm, x[comm.rank], weight[comm.rank])
    exact = (x.astype(np.float64) @ weight.astype(np.float64)).sum(axis=0)
    assert measure_error(y, exact).worst_row_sqnr_db >= BFLOAT16_SQNR_DB
    prediction = recording.predict()
    assert not prediction.refusals
    assert prediction.time_us <= MOST_US


def test_a_kernels_dump() -> None:
    """Load the dumps from your device here. These come from mc2emu's slow reference."""
    inputs = [mc2emu.quantize(x, "int8") for x in gpt2_sample(4)]
    assert_matches(mc2emu.reference.all_reduce(inputs), "all_reduce", inputs)
