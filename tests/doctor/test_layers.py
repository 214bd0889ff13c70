"""The parts of an update that the doctor times alone. Here they are traced, and nothing is timed."""

import jax
import pandas as pd
from helpers import config, sentences

from rnnjax._src.config.root import read_config
from rnnjax._src.doctor import layers
from rnnjax._src.doctor.experiments import Benchmark
from rnnjax._src.runtime.jax_scope import jax_scope
from rnnjax._src.training.job import build_job, prepare_data


def test_the_optimizer_is_timed_on_a_weight_whose_name_ends_like_the_sparse_table(monkeypatch):
    words = sentences(20, most=4)
    data = pd.DataFrame({"source": words, "target": words})
    model = [{"type": "embedding", "name": "embedding", "size": 4, "sparse": True}, {"type": "gru", "size": 4}]
    settings = read_config(config(data={"type": "pairs"}, model=model, execution={"kernel": "scan"}), (), data)
    job = build_job(settings, prepare_data(settings, data))
    network = job.bundle.network
    assert sum(name.endswith(network.sparse) for name in network.shapes) == 2  # the decoder has a table too

    monkeypatch.setattr(layers, "_looped_seconds", jax.eval_shape)
    with jax_scope():
        params, *_ = layers.UpdateParts(Benchmark(job, settings.execution)).optimizer_seconds()
    assert params.keys() == network.shapes.keys() - {network.sparse}
