"""Crash generated workflows until a promise breaks or enough crashes have been survived. Run by `make soak`."""

import argparse
import gc
import itertools
import logging
import os
import platform
import secrets
import sqlite3
import tempfile
import time
from collections import Counter
from concurrent.futures import FIRST_COMPLETED, ProcessPoolExecutor, wait

from properties.searching import search

_BATCH_RUNS = 250
_MEMORY_FOLDER = "/dev/shm"


def positive(text):
    if int(text) < 1:
        raise argparse.ArgumentTypeError("give a whole number from 1")
    return int(text)


def crashes_in(counts):
    return counts["crash"] + counts["outage"] + counts["deploy"]


def prepare_process():
    # The engine warns of each thread that it is refused.
    logging.disable(logging.WARNING)
    gc.freeze()
    gc.set_threshold(20_000)


def soak(seed, crashes, jobs):
    """Batch n has the seed `seed + n`, so a failing one can be run alone."""
    counts, seeds = Counter(), itertools.count(seed)
    with ProcessPoolExecutor(jobs, initializer=prepare_process) as pool:
        batches = {}
        while batches or crashes_in(counts) < crashes:
            while len(batches) < jobs and crashes_in(counts) < crashes:
                batch_seed = next(seeds)
                batches[pool.submit(search, batch_seed, _BATCH_RUNS)] = batch_seed
            for batch in wait(batches, return_when=FIRST_COMPLETED).done:
                if batch.exception():
                    print(f"Failed. Repeat it with: make soak SEED={batches[batch]} CRASHES=1", flush=True)
                counts += batch.result()
                del batches[batch]
                print(f"{crashes_in(counts):>9,} crashes", flush=True)
    return counts


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--crashes", type=positive, default=100_000)
    parser.add_argument("--jobs", type=positive, default=1)
    parser.add_argument("--seed", type=int, default=secrets.randbelow(10**9))
    options = parser.parse_args()
    if "TMPDIR" not in os.environ and os.access(_MEMORY_FOLDER, os.W_OK):
        os.environ["TMPDIR"] = tempfile.tempdir = _MEMORY_FOLDER
    where = "in memory" if tempfile.gettempdir() == _MEMORY_FOLDER else "in the temporary folder"
    print(f"Seed {options.seed}, {options.jobs} at a time. Journals are {where}, and no commit waits for fsync.")
    print(f"Python {platform.python_version()}, SQLite {sqlite3.sqlite_version}, {os.cpu_count()} cores", flush=True)
    began = time.monotonic()
    counts = soak(options.seed, options.crashes, options.jobs)
    seconds, crashes = time.monotonic() - began, crashes_in(counts)
    print(f"No promise broke in {crashes:,} crashes: {seconds:,.0f} s, {crashes / seconds:,.0f} a second.")
    for name, count in sorted(counts.items()):
        print(f"{count:>9,} {name}")


if __name__ == "__main__":
    main()
