"""Every figure of speed and scale, each as a ratio to a peer or a floor in the same run.

    pip install -r benchmarks/requirements.txt
    python benchmarks/speed.py --wbcatt FOLDER --cub FOLDER [--only head wrapped]

Run it on an idle machine. Extraction and DeepSHAP need the real images, and are left out without.
"""

import argparse
import subprocess
import sys
from pathlib import Path

import extraction_speed
import growth
import head_speed
import torch
import wrapped_speed
from real_data import add_folders


def against_captum(photos: Path | None) -> None:
    """In a process of its own, since it reads the high-water mark of memory."""
    if photos is not None:
        script = Path(__file__).with_name("saliency_checks.py")
        subprocess.run([sys.executable, script, photos, "memory"], check=True)


def main() -> None:
    parts = {
        "head": head_speed.main,
        "wrapped": wrapped_speed.main,
        "extraction": lambda: extraction_speed.main(args, extraction_speed.speed),
        "accuracy": lambda: extraction_speed.main(args, extraction_speed.accuracy),
        "captum": lambda: against_captum(args.cub or args.wbcatt),
        "growth": growth.main,
    }
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add_folders(parser)
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    args = parser.parse_args()
    print(f"torch {torch.__version__}, {torch.get_num_threads()} threads")
    for name in args.only:
        parts[name]()


if __name__ == "__main__":
    main()
