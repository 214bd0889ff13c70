"""What the doctor counts as compiling, on a clock that moves only while a program is waited for."""

import concurrent.futures
import dataclasses
import types

import jax
import pytest
from helpers import config, sequences

from rnnjax._src.config.root import read_config
from rnnjax._src.doctor.experiments import Benchmark
from rnnjax._src.runtime import compilation, programs
from rnnjax._src.runtime.jax_scope import jax_scope
from rnnjax._src.training.job import build_job, prepare_data


class LazyCompiler:
    """Stands in for XLA's threads. A compilation ends only when it is waited for, and then takes one second."""

    def __init__(self):
        self.started = {}
        self.now = 0.0

    def start(self, lowered):
        future = concurrent.futures.Future()
        self.started[future] = lowered
        return future

    def wait(self, futures):
        for future in futures:
            future.set_result(self.started[future].compile())
            self.now += 1


@pytest.fixture
def compiler(monkeypatch):
    compiler = LazyCompiler()
    clock = types.SimpleNamespace(perf_counter=lambda: compiler.now)
    futures = types.SimpleNamespace(wait=compiler.wait)
    monkeypatch.setattr(programs, "start_compiling", compiler.start)
    monkeypatch.setattr(compilation, "concurrent", types.SimpleNamespace(futures=futures))
    monkeypatch.setattr(programs, "time", clock)
    monkeypatch.setattr(compilation, "time", clock)
    monkeypatch.setattr(jax, "clear_caches", lambda: None)  # which would slow the later tests down
    return compiler


def test_compile_times_count_the_programs_that_compile_in_the_background(compiler):
    data = sequences()
    settings = read_config(config(execution={"kernel": "scan"}), (), data)
    job = build_job(settings, prepare_data(settings, data))
    job = dataclasses.replace(job, bundle=dataclasses.replace(job.bundle, identity=None))  # so that nothing is shared
    with jax_scope():
        benchmark = Benchmark(job, settings.execution)
        assert not all(future.done() for future in compiler.started)
        assert benchmark.first_compile_seconds() == len(compiler.started)

        compiler.started.clear()
        seconds = benchmark.compile_seconds()
        assert seconds == len(compiler.started) >= 3  # the initialisation, the update and the scoring
