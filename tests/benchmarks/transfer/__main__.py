"""How the pretrained optimizer does on tasks that it was not trained on.

    python -m tests.benchmarks.transfer test          the table, against tuned Adam, Muon and SOAP
    python -m tests.benchmarks.transfer time          its time and a short run's loss, over Adam's
    python -m tests.benchmarks.transfer published F   its columns for Celo and Celo2, from folder F
    python -m tests.benchmarks.transfer open-ended    runs that are told late of their end
    python -m tests.benchmarks.transfer validation    candidates, against the starting rule
    python -m tests.benchmarks.transfer limits        runs far longer and wider than it has seen

Each task runs on a core of its own. Finished runs are kept in `--results`, and not repeated.
"""

import argparse
from pathlib import Path

from tests.benchmarks.timing import machine
from tests.benchmarks.transfer import figure, tables
from tests.benchmarks.transfer.cores import pinned_pool


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("table", choices=tables.TABLES)
    parser.add_argument("optimizers", nargs="*", type=Path, help="by default, v2")
    parser.add_argument("--results", type=Path, default=Path("runs/transfer.jsonl"))
    parser.add_argument("--figure", type=Path, help="where to draw the test table")
    arguments = parser.parse_args()
    arguments.results.parent.mkdir(parents=True, exist_ok=True)

    names, measure, show = tables.TABLES[arguments.table]
    with pinned_pool() as pool:
        jobs = {x: pool.submit(measure, x, arguments.optimizers, arguments.results) for x in names}
        found = {name: job.result() for name, job in jobs.items()}
    show(found)
    if arguments.figure and arguments.table == "test":
        figure.draw(found, arguments.figure)
    print(f"\n{machine()}")


if __name__ == "__main__":
    main()
