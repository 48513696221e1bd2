"""`python -m benchmarks [NAME ...]` prints the rows that each module's `run()` yields."""

import importlib
import pkgutil
import subprocess
import sys

import benchmarks


def main(names: list[str]) -> int:
    known = [m.name for m in pkgutil.iter_modules(benchmarks.__path__) if m.name[0] != "_"]
    if unknown := set(names) - set(known):
        print(f"No benchmark {', '.join(unknown)}. Choose from: {', '.join(known)}.")
        return 2
    if len(names) != 1:  # a process each, so that none inherits another's heap
        command = [sys.executable, "-m", "benchmarks"]
        return max([subprocess.run([*command, name]).returncode for name in names or known])
    print(f"\n{names[0]}")
    missed = False
    for row in importlib.import_module(f"benchmarks.{names[0]}").run():
        print(f"  {row}", flush=True)
        missed |= row.missed
    return int(missed)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
