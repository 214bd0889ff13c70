"""A plan: every choice about how a run is computed. It is stored as plan.json."""

from typing import Literal

from rnnjax._src.spec.base import Count, Spec


class Plan(Spec):
    device: str
    devices: Count
    hardware: str
    kernel: str  # a summary of `kernels`
    kernels: dict[str, str]  # by recurrent layer
    cuda_graphs: bool
    micro_batch: Count  # examples a device takes through the model at once
    micro_batches: Count
    eval_batch: Count  # a device
    steps_per_dispatch: Count
    residency: Literal["device", "stream"]
    reason: str = ""
    step_ms: dict[str, float] = {}  # noqa: RUF012  (of each candidate that was timed)

    @property
    def label(self) -> str:
        graphs, split = (
            " + CUDA graphs" * self.cuda_graphs,
            f", micro-batch {self.micro_batch}" * (self.micro_batches > 1),
        )
        return f"{self.kernel}{graphs}{split} on {self.device}{f' x {self.devices}' * (self.devices > 1)}"
