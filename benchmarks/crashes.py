"""Kill a run at random moments of extraction, training and saving, and resume it each time.

python benchmarks/crashes.py [--kills 20]
"""

import argparse
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))  # the tests run a sample of this
from killing import trials


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--kills", type=int, default=20)
    with tempfile.TemporaryDirectory() as root:
        for trial in trials(Path(root), parser.parse_args().kills):
            print("  ".join(f"{name} {value}" for name, value in trial.items()), flush=True)


if __name__ == "__main__":
    main()
