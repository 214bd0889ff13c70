"""The benchmarks count and report rightly."""

import bench
import pytest
from benchmark import cells, page
from benchmark.workloads import Workload

from rnnjax._src.config.root import Config
from rnnjax._src.planner.cost import trace_cost
from rnnjax._src.training.job import build_job, prepare_data


@pytest.mark.parametrize("cell, gates", [("lstm", 4), ("gru", 3)])
def test_the_flop_count_agrees_with_the_traced_model(cell, gates):
    workload = Workload.named("2x5x3x8x8x4")
    settings = Config.load(workload.config(cell, 1))
    job = build_job(settings, prepare_data(settings, workload.data()))
    data_gradient = 2 * 2 * 5 * 3 * gates * 8
    head = 2 * 6 * 4
    assert 2 * trace_cost(job.bundle, job.dataset.splits["train"]).flops == workload.flops(cell) + data_gradient + head


@pytest.mark.parametrize("part", bench.PARTS)
def test_a_part_replaces_its_own_results_on_the_page_and_nothing_else(part, tmp_path):
    before = page.PAGE.read_text()
    copy = tmp_path / "page.md"
    copy.write_text(before)
    with pytest.raises(SystemExit), page.written_to_page(part, "lost", copy):
        raise SystemExit
    assert copy.read_text() == before

    with page.written_to_page(part, "a machine", copy):
        print(r"| a \1 table |")
    start, rest = before.split(f"<!-- bench.py {part} -->\n")
    written = f"<!-- bench.py {part} -->\n\n| a \\1 table |\n\n*a machine*\n\n"
    assert copy.read_text() == start + written + rest[rest.index("<!-- end -->") :]


@pytest.mark.parametrize("ratio, written", [(0.984, "0.98"), (9.97, "10"), (27.4, "27"), (99.7, "100"), (2400, "2400")])
def test_a_ratio_is_written_without_an_exponent(ratio, written):
    assert cells._ratio([ratio], [1.0]).endswith(f"x ({written})")
