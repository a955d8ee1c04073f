"""Gathers the wheels that check.py needs on a GPU machine with no network. Run it where pip works.

That machine must have torch, numpy, accelerate, pyarrow, psutil and cloudpickle. To carry more, name them:
`wheels.py wheels psutil cloudpickle`.
"""

import argparse
import subprocess
import sys
from pathlib import Path

CONSTRAINTS = Path(__file__).resolve().parents[2] / "constraints.txt"
WITH_DEPENDENCIES = ["transformers", "pydantic>=2.7", "filelock>=4.7", "pytest", "pytest-xdist", "hypothesis"]
# Their dependencies would bring another torch.
ALONE = ["peft>=0.22", "liger-kernel"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("more", nargs="*", help="other packages, which come without their dependencies")
    parser.add_argument("--python", default="3.12", help="the GPU machine's version")
    parser.add_argument("--machine", default="x86_64", choices=["x86_64", "aarch64"])
    options = parser.parse_intermixed_args()
    if any(options.folder.glob("*.whl")):
        parser.error(
            f"{options.folder} already holds wheels, which could clash with these. Name a new folder."
        )
    download = [sys.executable, "-m", "pip", "download", "--quiet", "--only-binary=:all:"]
    download += [f"--dest={options.folder}", f"--python-version={options.python}"]
    download.append(f"--constraint={CONSTRAINTS}")
    # pip takes a platform's tag as exact, and not as a bound.
    for tag in ("2014", "_2_17", "_2_24", "_2_27", "_2_28"):
        download.append(f"--platform=manylinux{tag}_{options.machine}")
    subprocess.run([*download, *WITH_DEPENDENCIES], check=True)
    # The machine's compiled packages were built for its own numpy.
    for wheel in options.folder.glob("numpy-*.whl"):
        wheel.unlink()
    subprocess.run([*download, "--no-deps", *ALONE, *options.more], check=True)
    size = sum(wheel.stat().st_size for wheel in options.folder.glob("*.whl")) / 2**20
    print(f"Copy the clone and {options.folder} ({size:.0f} MB) to the GPU machine, and run there:")
    print(f"python benchmarks/gpu/check.py --wheels {options.folder}")


if __name__ == "__main__":
    main()
