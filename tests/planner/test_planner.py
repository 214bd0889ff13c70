"""The planner's decisions, on made-up timings: nothing here depends on a clock."""

import json
from types import SimpleNamespace

import jax
import pytest
from helpers import assert_same_params, config, sequences
from mock_gpus import Card, MockGpu, install

import rnnjax
from rnnjax._src.base.files import verify_checksum, with_checksum
from rnnjax._src.config.root import read_config
from rnnjax._src.ops.autodiff import Autodiff
from rnnjax._src.ops.cuda.cudnn import Cudnn
from rnnjax._src.ops.dispatch import KERNELS
from rnnjax._src.ops.kernel import Priority
from rnnjax._src.planner import cache, checks, planner
from rnnjax._src.planner.memory_report import Footprint, TooLarge, too_large
from rnnjax._src.planner.planner import Planner
from rnnjax._src.runtime import devices
from rnnjax._src.runtime.plan import Plan
from rnnjax._src.runtime.update import Updater
from rnnjax._src.training.job import build_job, prepare_data

DATA = sequences()
LONG = 10**9
GPU = MockGpu(Card())


@pytest.fixture
def fresh_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "cache_dir", lambda name: tmp_path)
    return tmp_path


@pytest.fixture
def all_agree(fresh_cache, monkeypatch):
    monkeypatch.setattr(checks, "quick_disagreement", lambda *_: None)


@pytest.fixture
def all_fit(monkeypatch):
    monkeypatch.setattr(Planner, "fitted", lambda self, plan, **_: plan)


@pytest.fixture
def timed(all_agree, all_fit, monkeypatch):
    """Makes `scan` the fastest kernel, and lists the plans that were timed."""
    labels = []

    def time_plan(job, programs, updates):
        labels.append(programs.plan.label)
        return 1e-3 if programs.plan.kernel == "scan" else 2e-3

    monkeypatch.setattr(planner, "time_plan", time_plan)
    return labels


@pytest.fixture
def cudnn_runs(monkeypatch):
    monkeypatch.setattr(Cudnn, "unsupported", lambda self, problem: None)


def planner_for(steps, devices=None, data=DATA, **sections):
    settings = read_config(config(**sections), [f"train.steps={steps}"], data)
    job = build_job(settings, prepare_data(settings, data))
    return Planner(job, settings.execution, devices or jax.devices())


def test_a_short_run_takes_the_default_without_timing(timed):
    plan = planner_for(100).choose()
    assert plan.reason.startswith("by rule")
    assert not plan.step_ms
    assert not timed


def test_a_long_run_takes_the_fastest(timed):
    plan = planner_for(LONG).choose()
    assert plan.kernel == "scan"
    assert plan.reason.startswith("timed: 1 ms")
    assert "autodiff on cpu" in plan.step_ms


def test_the_winner_is_cached_by_shape(timed):
    planner_for(LONG).choose()
    timed.clear()
    assert planner_for(LONG, optimizer={"lr": 0.5}).choose().reason.endswith("(cached)")
    assert not timed
    planner_for(LONG, train={"batch_size": 4}).choose()
    assert timed


def test_a_short_run_does_not_depend_on_the_cache(timed):
    planner_for(LONG).choose()
    assert planner_for(100).choose().reason.startswith("by rule")


def test_a_damaged_cache_entry_is_timed_again(timed, fresh_cache):
    expected = planner_for(LONG).choose()
    (file,) = fresh_cache.glob("plan-*")
    file.write_text('{"steps": null, "label": "warp drive"}')
    assert planner_for(LONG).choose() == expected


def test_when_the_default_cannot_run_the_others_are_timed(timed, monkeypatch):
    def time_plan(job, programs, updates):
        if programs.plan.kernel != "unrolled":
            raise RuntimeError("out of memory")
        return 1e-3

    monkeypatch.setattr(planner, "time_plan", time_plan)
    assert planner_for(LONG).choose().kernel == "unrolled"


def test_a_kernel_that_disagrees_with_the_reference_is_never_chosen(timed, monkeypatch, capsys):
    monkeypatch.setattr(type(KERNELS["fused"]), "needs_check", True)
    monkeypatch.setattr(
        checks, "quick_disagreement", lambda kernel, *_: "it is off" if kernel in ("fused", "scan") else None
    )
    assert planner_for(LONG).choose().kernel == "unrolled"
    assert "scan fails its check" in capsys.readouterr().err
    with pytest.raises(rnnjax.ConfigError, match="it is off"):
        planner_for(10, execution={"kernel": "scan"}).choose()


def test_the_check_catches_a_wrong_kernel(fresh_cache, all_fit, monkeypatch):
    class Wrong(Autodiff):
        priority = Priority(auto=100)
        needs_check = True

        def run(self, *arguments):
            outputs, carry = super().run(*arguments)
            return 1.01 * outputs, carry

    monkeypatch.setitem(KERNELS, "fused", Wrong())
    assert planner_for(10).choose().kernel == "scan"


def test_a_passed_check_is_remembered(timed, monkeypatch):
    planner_for(10, execution={"kernel": "scan"}).choose()
    monkeypatch.setattr(checks, "quick_disagreement", pytest.fail)
    assert planner_for(10, execution={"kernel": "scan"}).choose().kernel == "scan"


@pytest.mark.slow
def test_a_resume_reuses_the_stored_plan(tmp_path):
    rnnjax.train(config(), data=DATA, out=tmp_path)
    stored = verify_checksum(json.loads((tmp_path / "plan.json").read_text()))
    stored |= {"kernel": "autodiff", "kernels": {"encoder": "autodiff"}}
    (tmp_path / "plan.json").write_text(json.dumps(with_checksum(stored)))
    resumed = rnnjax.train(config(train={"steps": 16}), data=DATA, out=tmp_path, resume=True).summary["plan"]
    assert resumed == stored | {"memory": resumed["memory"]}


def test_a_stored_plan_is_kept_only_on_its_own_hardware(timed, capsys):
    short_run = planner_for(10)
    stored = short_run.candidates()[-1]
    assert short_run.resumed(stored) == stored
    assert short_run.resumed(stored.but(hardware="abacus")) == short_run.choose()
    assert "cannot run here" in capsys.readouterr().err


def test_real_timing_runs_the_real_program(all_agree, monkeypatch):
    """The clock moves by a second in each dispatch, and by a minute more in the first, which must not count."""
    steps_done = []
    dispatch = Updater.__call__

    def recorded_dispatch(updater, state, block):
        state, figures = dispatch(updater, state, block)
        steps_done.append(int(state.step))
        return state, figures

    monkeypatch.setattr(Updater, "__call__", recorded_dispatch)
    clock = SimpleNamespace(perf_counter=lambda: 60 + len(steps_done) if steps_done else 0)
    monkeypatch.setattr(planner, "time", clock)
    long_run = planner_for(LONG, train={"eval_every": 4})
    assert long_run._measure(long_run.candidates()[0]) == 1 / 4
    assert steps_done == [4, 8, 12, 16]


def time_devices(monkeypatch, *, cpu_seconds, gpu_seconds):
    monkeypatch.setattr(Planner, "programs", lambda self, plan: plan)
    monkeypatch.setattr(
        planner, "time_plan", lambda job, plan, _: {"cpu": cpu_seconds, "gpu": gpu_seconds}[plan.device]
    )


@pytest.mark.parametrize("cpu_seconds, device", [(1e-5, "cpu"), (1e-2, "gpu")])
def test_beside_a_gpu_the_cpu_is_taken_only_when_measured_faster(timed, monkeypatch, cpu_seconds, device):
    time_devices(monkeypatch, cpu_seconds=cpu_seconds, gpu_seconds=1e-3)
    assert planner_for(LONG, [GPU], execution={"mesh": {}}).choose().device == device


def test_a_run_that_asks_for_the_gpu_stays_there(timed, monkeypatch):
    time_devices(monkeypatch, cpu_seconds=1e-5, gpu_seconds=1e-3)
    assert planner_for(LONG, [GPU], execution={"mesh": {}, "device": "gpu"}).choose().device == "gpu"


def test_cuda_graphs_are_candidates_on_a_gpu():
    labels = [plan.label for plan in planner_for(LONG, [GPU], execution={"mesh": {}}).candidates()]
    assert "unrolled + CUDA graphs on gpu" in labels


def test_cudnn_is_not_taken_without_timing(timed, cudnn_runs):
    assert planner_for(10, [GPU], execution={"mesh": {}}).choose().label == "scan on gpu"


def test_a_kernel_that_cannot_be_captured_is_no_candidate_under_cuda_graphs(cudnn_runs):
    candidates = planner_for(10, [GPU], execution={"cuda_graphs": True}).candidates()
    assert all(plan.cuda_graphs for plan in candidates)
    assert "cudnn" not in [plan.kernel for plan in candidates]


def test_a_kernel_that_cannot_be_vmapped_trains_no_group_of_trials(timed, cudnn_runs):
    with_cudnn = planner_for(10, execution={"kernel": "cudnn"})
    assert with_cudnn.for_trials(1).kernel == "cudnn"
    with pytest.raises(rnnjax.ConfigError, match="cudnn cannot train a group"):
        with_cudnn.for_trials(2)


def test_cores_split_by_the_command_line_serve_only_kernels_without_threads(monkeypatch):
    monkeypatch.setattr(devices, "_cores_split", True)
    large = {"data": sequences(100, 200), "model": [{"type": "lstm", "size": 256}], "train": {"batch_size": 64}}
    shards = {plan.kernel: plan.devices for plan in planner_for(10, execution={"mesh": {}}, **large).candidates()}
    assert shards["scan"] == 4
    assert shards.get("fused", 1) == 1


FOUR_CARDS = [Card()] * 4
SMALL = {"model": [{"type": "lstm", "size": 32}], "train": {"batch_size": 32}}
LARGE = {"data": sequences(600, 300), "model": [{"type": "lstm", "size": 1024}], "train": {"batch_size": 400}}


def on_gpus(monkeypatch, steps, sections, cards=FOUR_CARDS, **execution):
    execution = {"mesh": {}, "device": "gpu", **execution}
    return planner_for(steps, install(monkeypatch, cards), execution=execution, **sections)


@pytest.mark.parametrize(
    "sections, mesh, taken", [(SMALL, {}, 1), (LARGE, {}, 4), (SMALL, {"data": 4}, 4), (SMALL, {"fsdp": 2}, 4)]
)
def test_a_short_run_takes_the_gpus_that_pay_unless_it_names_a_mesh(timed, monkeypatch, sections, mesh, taken):
    plan = on_gpus(monkeypatch, 10, sections, mesh=mesh).choose()
    assert plan.devices == taken
    assert ("execution.mesh.data=4" in plan.reason) == (taken < 4)
    assert not timed


@pytest.mark.parametrize("sections, fastest", [(SMALL, 1), (SMALL, 4), (LARGE, 2)])
def test_a_long_run_times_each_number_of_gpus_and_then_kernels_on_the_best(timed, monkeypatch, sections, fastest):
    tried = []

    def time_plan(job, plan, updates):
        tried.append(plan.devices)
        return (1 if plan.devices == fastest else 2) * (1 if plan.kernel == "unrolled" else 1.5)

    monkeypatch.setattr(Planner, "programs", lambda self, plan: plan)
    monkeypatch.setattr(planner, "time_plan", time_plan)
    plan = on_gpus(monkeypatch, LONG, sections).choose()
    assert (plan.devices, plan.kernel) == (fastest, "unrolled")
    assert sorted(tried[:3]) == [1, 2, 4]
    assert set(tried[3:]) == {fastest}
    assert on_gpus(monkeypatch, LONG, sections).choose().label == plan.label  # from the cache
    assert on_gpus(monkeypatch, LONG, sections).resumed(plan) == plan


def test_a_run_that_was_stored_on_all_gpus_resumes_on_all(timed, monkeypatch):
    stored = on_gpus(monkeypatch, 10, SMALL, mesh={"data": 4}).choose()
    stored = Plan.model_validate(stored.model_dump(exclude={"out_of"}))
    assert on_gpus(monkeypatch, 10, SMALL).resumed(stored) == stored


def test_a_run_that_is_resumed_with_more_gpus_may_use_them(timed, monkeypatch):
    stored = on_gpus(monkeypatch, 10, LARGE, cards=[Card()]).choose()
    assert on_gpus(monkeypatch, 10, LARGE).resumed(stored).devices == 4


def test_a_plan_must_fit_the_fullest_of_its_own_gpus(timed, monkeypatch):
    cards = [Card(total_gib=16), Card(total_gib=16, others_gib=14)]
    small_run = on_gpus(monkeypatch, 10, SMALL, cards)
    on_one = small_run.choose()
    assert small_run.heuristics_of(on_one).memory == pytest.approx(0.9 * 12 * 2**30)
    assert small_run.heuristics_of(on_one.but(devices=2)).memory == pytest.approx(0.9 * 2 * 2**30)


def test_all_gpus_are_taken_if_nothing_fits_on_fewer(timed, monkeypatch):
    def fitted(self, plan, **_):
        if plan.devices < 4:
            raise TooLarge("no plan fits")
        return plan

    monkeypatch.setattr(Planner, "fitted", fitted)
    assert on_gpus(monkeypatch, 10, SMALL).choose().devices == 4


def test_a_gpu_that_is_too_small_names_the_variable_that_limits_it(monkeypatch):
    small_run = on_gpus(monkeypatch, 10, SMALL, [Card(total_gib=8)])
    error = too_large(Footprint(7 * 2**30, 0, 0), small_run.heuristics, small_run._job.bundle, training=True)
    assert "XLA_PYTHON_CLIENT_MEM_FRACTION=0.95" in str(error)


@pytest.mark.slow
def test_a_run_that_is_timed_onto_fewer_devices_trains_and_resumes_there(tmp_path, all_agree, monkeypatch):
    on_all = rnnjax.train(config(execution={"mesh": {}}), data=DATA)
    monkeypatch.setattr(Planner, "_repays_timing", lambda self, plans: True)
    monkeypatch.setattr("rnnjax._src.planner.autotune.BUDGET_SHARE", 1e9)
    time_plan = planner.time_plan

    def fastest_on_two(job, programs, updates):
        assert time_plan(job, programs, 1, samples=1) > 0
        return 1e-3 if programs.plan.devices == 2 else 2e-3

    monkeypatch.setattr(planner, "time_plan", fastest_on_two)
    execution = {"mesh": {}, "kernel": "fused", "micro_batch": 8}
    rnnjax.train(config(execution=execution, train={"steps": 8}), data=DATA, out=tmp_path / "run")
    resumed = rnnjax.train(config(execution=execution), data=DATA, out=tmp_path / "run", resume=True)
    plan = resumed.summary["plan"]
    assert (on_all.summary["plan"]["devices"], plan["devices"], plan["out_of"], len(plan["step_ms"])) == (4, 2, 4, 3)
    assert_same_params(resumed.params, on_all.params, tolerance=1e-5)
