import pytest

import treadle as td
from benchmarks.profiled import PROFILED


@pytest.mark.slow
def test_the_gradient_of_t5s_tied_embedding_passes_verification():
    """Its sums by index were read too early, on two threads with the kernels for AMD."""
    t5 = PROFILED["T5"]
    trainer = td.Trainer(t5.model(), t5.loss, compile=True)
    trainer.fit(t5.data()[:3], progress=False)
    assert trainer.explain().startswith("whole step compiled"), trainer.explain()
