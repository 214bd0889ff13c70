"""The fault campaign: kills, damaged files, full and read-only disks, and two starts on one directory. Linux only.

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
Cases = Iterator[tuple[str, list[Case]]]
DURING = {"training": "training", "cache": "building the caches", "sweep": "a sweep"}


def kills(found: dict[str, Subject], small: bool) -> Cases:
    for name, count in {"training": 50, "cache": 25, "sweep": 25}.items():
        case = functools.partial(processes.killed, found[name], name == "cache")
        yield f"kill -9 during {DURING[name]}", [case] * (count // 25 if small else count)


def starts(found: dict[str, Subject], small: bool) -> Cases:
    cases: list[Case] = [functools.partial(processes.started_twice, found[name]) for name in ("training", "sweep")]
    yield "two starts on one directory", cases[:1] if small else cases * 3


def disk(found: dict[str, Subject], small: bool) -> Cases:
    for name, title in {"training": "a run", "sweep": "a sweep", "cache": "the cache"}.items():
        yield (
            f"a full disk under {title}",
            [functools.partial(disks.full, found[name], name == "cache")] * (1 if small else 6),
        )
    for what in ("home", "cache", "directory"):
        names = ["training"] if small else ["cache", "sweep"]
        yield f"a read-only {what}", [functools.partial(disks.read_only, found[name], what) for name in names]


def caches(found: dict[str, Subject], small: bool) -> Cases:
    cases: list[Case] = [functools.partial(damage.damaged_cache, found["cache"], way) for way in damage.WAYS]
    yield "a flipped bit or a truncation in every file of the cache", cases[:1] if small else cases * 2


def files(found: dict[str, Subject], small: bool) -> Cases:
    for kind, subject in (("run", found["training"]), ("sweep", found["sweep"])):
        every = damage.files_in(subject.unbroken)
        for resumes, verb in enumerate(("load", "resume")):
            some = (
                [each for each in every if len(each.parts) == 1 and each.suffix != ".html"]
                if resumes and small
                else every
            )
            ways = [*damage.WAYS] if small or resumes else [*damage.WAYS] * 2 + ["flipped bit"] * 6
            cases: list[Case] = [
                functools.partial(damage.damaged, subject, file, way, bool(resumes)) for file in some for way in ways
            ]
            yield f"a flipped bit or a truncation in one of a {kind}'s {len(some)} files, then {verb}", cases


PARTS = {"kills": kills, "starts": starts, "disks": disk, "caches": caches, "files": files}


def _outcome(root: Path, seed: str, case: Case) -> str:
    with tempfile.TemporaryDirectory(dir=root) as folder:
        outcome = case(Path(folder), random.Random(seed))
    if outcome not in GOOD:
        print(f"{seed}: {outcome}", file=sys.stderr, flush=True)
    return outcome if outcome in GOOD else outcome.partition(":")[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"any of {', '.join(PARTS)}")
    parser.add_argument("--small", action="store_true")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--jobs", type=int, default=2, help="cases at once")
    options, rows = parser.parse_args(), []
    for part in set(options.parts) - set(PARTS):
        parser.error(f"unknown part {part!r}: choose from {', '.join(PARTS)}")
    parts = options.parts or list(PARTS)
    if "disks" in parts and not disks.enter_own_mounts():
        print("Full and read-only disks are left out: `unshare` cannot mount anything here.", file=sys.stderr)
        parts.remove("disks")
    logging.getLogger("rnnjax").setLevel(logging.ERROR)
    with tempfile.TemporaryDirectory() as folder, concurrent.futures.ThreadPoolExecutor(options.jobs) as pool:
        found = subjects(Path(folder), options.small)
        os.environ |= {"RNNJAX_CACHE_DIR": str(found["training"].cache), "JAX_PLATFORMS": "cpu"}
        list(pool.map(Subject.run_unbroken, found.values()))
        for part in parts:
            for title, cases in PARTS[part](found, options.small):
                seeds = [f"{options.seed} {title} {at}" for at in range(len(cases))]
                each = map if part == "files" else pool.map  # those train in this process
                counts = collections.Counter(each(functools.partial(_outcome, Path(folder)), seeds, cases))
                outcomes = "; ".join(f"{count} {outcome}" for outcome, count in counts.most_common())
                rows.append(
                    ({"fault": title, "cases": str(len(cases)), "outcome": outcomes}, counts.keys() <= set(GOOD))
                )
                print(f"{title}: {outcomes}", file=sys.stderr, flush=True)
    print(markdown([row for row, _ in rows]))
    sys.exit(not all(good for _, good in rows))


if __name__ == "__main__":
    main()
