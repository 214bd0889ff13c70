"""Runs the fault campaign on Linux: kills, damaged files, full and read-only disks, and two starts on one directory.

python scripts/faults.py            # docs/reliability.md
python scripts/faults.py --small    # a few of each, as CI runs it
"""

import argparse
import collections
import concurrent.futures
import functools
import logging
import os
import random
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

from benchmark.report import markdown
from campaign import damage, disks, processes
from campaign.subjects import GOOD, Subject, subjects

Case = Callable[[Path, random.Random], str]  # given an empty folder, says what became of it
Cases = Iterator[tuple[str, list[Case]]]  # for each row of the table, its title and its cases
DURING = {"training": "training", "cache": "building the caches", "sweep": "a sweep"}


def kills(found: dict[str, Subject], small: bool) -> Cases:
    for name, count in {"training": 50, "cache": 25, "sweep": 25}.items():
        case = functools.partial(processes.killed, found[name], name == "cache")
        yield f"kill -9 during {DURING[name]}", [case] * (count // 25 if small else count)


def aimed_kills(found: dict[str, Subject], small: bool) -> Cases:
    count = 1 if small else 8
    yield (
        "kill -9 while a kernel is built",
        [functools.partial(processes.killed_while_building, found["cache"])] * count,
    )
    yield "kill -9 while a sweep saves", [functools.partial(processes.killed_while_saving, found["saving"])] * count


def starts(found: dict[str, Subject], small: bool) -> Cases:
    cases: list[Case] = [functools.partial(processes.started_twice, found[name]) for name in ("training", "sweep")]
    yield "two starts on one directory", cases[:1] if small else cases * 3


def disk(found: dict[str, Subject], small: bool) -> Cases:
    for name, title in {"training": "a run", "sweep": "a sweep", "cache": "the cache"}.items():
        case = functools.partial(disks.full, found[name], name == "cache")
        yield f"a full disk under {title}", [case] * (1 if small else 6)
    for what in ("home", "cache", "directory"):
        names = ["training"] if small else ["cache", "sweep"]
        yield f"a read-only {what}", [functools.partial(disks.read_only, found[name], what) for name in names]


def caches(found: dict[str, Subject], small: bool) -> Cases:
    cases: list[Case] = [functools.partial(damage.damaged_cache, found["cache"], way) for way in damage.WAYS]
    yield "a flipped bit or a truncation in every file of the cache", cases[:1] if small else cases * 2


def files(found: dict[str, Subject], small: bool) -> Cases:
    for kind, subject in (("run", found["training"]), ("sweep", found["sweep"])):
        every = damage.files_in(subject.unbroken)
        for verb in ("load", "resume"):
            resumes = verb == "resume"
            some = every
            if resumes and small:
                some = [file for file in every if len(file.parts) == 1 and file.suffix != ".html"]
            ways = list(damage.WAYS)
            if not small and not resumes:
                ways = ways * 2 + ["flipped bit"] * 6
            cases: list[Case] = [
                functools.partial(damage.damaged, subject, file, way, resumes) for file in some for way in ways
            ]
            yield f"a flipped bit or a truncation in one of a {kind}'s {len(some)} files, then {verb}", cases


PARTS = {"kills": kills, "aimed": aimed_kills, "starts": starts, "disks": disk, "caches": caches, "files": files}


def _outcome(root: Path, seed: str, case: Case) -> str:
    """Runs a case in a folder of its own. A bad outcome is printed in full, and counted under its first word."""
    with tempfile.TemporaryDirectory(dir=root) as folder:
        outcome = case(Path(folder), random.Random(seed))
    if outcome in GOOD:
        return outcome
    print(f"{seed}: {outcome}", file=sys.stderr, flush=True)
    return outcome.partition(":")[0]


def _parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"any of {', '.join(PARTS)}")
    parser.add_argument("--small", action="store_true")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--jobs", type=int, default=2, help="cases at once")
    options = parser.parse_args()
    for part in options.parts:
        if part not in PARTS:
            parser.error(f"unknown part {part!r}: choose from {', '.join(PARTS)}")
    return options


def main() -> None:
    options = _parse_options()
    parts = options.parts or list(PARTS)
    if "disks" in parts and not disks.enter_own_mounts():
        print("Full and read-only disks are left out: `unshare` cannot mount anything here.", file=sys.stderr)
        parts.remove("disks")
    logging.getLogger("rnnjax").setLevel(logging.ERROR)
    rows = []
    failed = False
    with tempfile.TemporaryDirectory() as folder, concurrent.futures.ThreadPoolExecutor(options.jobs) as pool:
        found = subjects(Path(folder), options.small)
        os.environ |= {"RNNJAX_CACHE_DIR": str(found["training"].cache), "JAX_PLATFORMS": "cpu"}
        list(pool.map(Subject.run_unbroken, found.values()))
        for part in parts:
            map_cases = map if part == "files" else pool.map  # damaged files are resumed in this process
            for title, cases in PARTS[part](found, options.small):
                seeds = [f"{options.seed} {title} {number}" for number in range(len(cases))]
                counts = collections.Counter(map_cases(functools.partial(_outcome, Path(folder)), seeds, cases))
                outcomes = "; ".join(f"{count} {outcome}" for outcome, count in counts.most_common())
                rows.append({"fault": title, "cases": str(len(cases)), "outcome": outcomes})
                failed |= any(outcome not in GOOD for outcome in counts)
                print(f"{title}: {outcomes}", file=sys.stderr, flush=True)
    print(markdown(rows))
    sys.exit(int(failed))


if __name__ == "__main__":
    main()
