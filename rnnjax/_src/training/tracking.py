"""Sends runs to the services under `train.log_to` in the background, so that no outage holds training up."""

import collections
import contextlib
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from rnnjax._src.base.errors import without_passwords
from rnnjax._src.base.log import note
from rnnjax._src.base.wording import first_line
from rnnjax._src.config.flat import flat_keys
from rnnjax._src.config.root import Config
from rnnjax._src.storage.history import Record, tagged_scalars
from rnnjax._src.training.trackers import SERVICES, TrackedRun, client_library

RETRY_EVERY_S = 10.0
SILENT_S = 30.0  # at the end, a service that has not answered for this long is given up


class _Sender:
    """Makes the calls to one service in order, on a thread of its own. A call that fails is tried again later."""

    def __init__(self, service: str) -> None:
        client_library(service)
        self.service = service
        self._calls: collections.deque[Callable[[], None]] = collections.deque()
        self._wake = threading.Event()
        self._closing = threading.Event()
        self._answered_at = time.monotonic()
        self._error: Exception | None = None
        # A daemon, since nothing can wake a thread that waits inside a client.
        self._thread = threading.Thread(target=self._work, name=f"rnnjax-{service}", daemon=True)
        self._thread.start()

    def send(self, call: Callable[[], None]) -> None:
        self._calls.append(call)
        self._wake.set()

    def close(self) -> None:
        """Waits for as long as the service keeps answering, and says if anything was not sent."""
        self._answered_at = time.monotonic()
        self._closing.set()
        self._wake.set()
        while self._thread.is_alive() and time.monotonic() < self._answered_at + SILENT_S:
            self._thread.join(0.1)
        if self._calls:
            reason = "it does not answer" if self._error is None else _reason(self._error)
            note(f"train.log_to: not everything has reached {self.service} ({reason}). The run's own history is whole.")

    def _work(self) -> None:
        while True:
            is_last_try = self._closing.is_set()
            self._wake.clear()
            succeeded = self._make_calls()
            if is_last_try:
                return
            if not succeeded:
                self._closing.wait(RETRY_EVERY_S)
            elif not self._closing.is_set():
                self._wake.wait()

    def _make_calls(self) -> bool:
        while self._calls:
            try:
                self._calls[0]()
            except Exception as error:  # whatever a client raises, the run goes on
                if self._error is None:
                    note(f"train.log_to: {self.service} fails ({_reason(error)}). Training goes on, and tries again.")
                self._error = error
                return False
            self._calls.popleft()
            self._answered_at = time.monotonic()
        return True


def _reason(error: Exception) -> str:
    return without_passwords(f"{type(error).__name__}: {first_line(error, 200)}")


class RunLog:
    """Queues what one service is to be told of one run. `Trackers.start` makes these."""

    _run: TrackedRun  # it exists once the first call in the queue has succeeded

    def __init__(self, sender: _Sender, opening: Callable[[], TrackedRun]) -> None:
        self._sender = sender
        sender.send(lambda: setattr(self, "_run", opening()))

    def add(self, record: Record) -> None:
        """Sends the record of a validation."""
        scalars = tagged_scalars(record)
        self._sender.send(lambda: self._run.log(record["step"], scalars))

    def finish(self, summary: Mapping[str, Any], failed: bool) -> None:
        """Ends the run with the scores of its best weights, as far as the summary has them."""
        scores = {
            f"{prefix}/{name}": value
            for split, prefix in (("val", "best_val"), ("test", "test"))
            for name, value in (summary.get(split) or {}).items()
            if value is not None and name != "count"
        }
        self._sender.send(lambda: self._run.finish(summary["steps"], scores, failed))


class Trackers(contextlib.AbstractContextManager):
    """The services that runs are being sent to. Leaving its context waits, within a limit, until they have it all."""

    def __init__(self) -> None:
        self._senders: dict[str, _Sender] = {}

    def start(
        self,
        name: str,
        config: Config,
        records: Sequence[Record],
        earlier_ids: Mapping[str, str],
        keep_id: Callable[[str, str], None] = lambda service, run_id: None,
    ) -> list[RunLog]:
        """Opens a run in each of the config's services.

        Args:
            name: what the services call it.
            config: is sent as its parameters.
            records: its history so far, for a service to which it is new.
            earlier_ids: its id in each service that it has been logged to before.
            keep_id: is called with a service and the run's id there, on another thread.
        """
        keys = flat_keys(config.model_dump(mode="json", exclude_none=True))

        def log_to(service: str) -> RunLog:
            def opening() -> TrackedRun:
                run = SERVICES[service](name, keys, earlier_ids.get(service))
                keep_id(service, run.id)
                return run

            if service not in self._senders:
                self._senders[service] = _Sender(service)
            log = RunLog(self._senders[service], opening)
            if service not in earlier_ids:
                for record in records:
                    log.add(record)
            return log

        return [log_to(service) for service in dict.fromkeys(config.train.log_to)]

    def __exit__(self, *failure: object) -> None:
        for sender in self._senders.values():
            sender.close()
