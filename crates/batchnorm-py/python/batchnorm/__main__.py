"""`python -m batchnorm`."""

import argparse
import sys


def main() -> int:
    parser = argparse.ArgumentParser("python -m batchnorm")
    about = "check that our kernels give right results here, and time them beside PyTorch's"
    command = parser.add_subparsers(required=True).add_parser("check", help=about)
    command.add_argument("--device", help="by default the current GPU, or else the CPU")
    command.add_argument("--batch", type=int, help="by default 128 on a GPU, and 8 on the CPU")
    options = parser.parse_args()

    from .torch._tools.check import check

    try:
        return 0 if check(options.device, options.batch) else 1
    except (RuntimeError, ValueError) as cause:
        parser.exit(2, f"{parser.prog}: {cause}\n")


if __name__ == "__main__":
    sys.exit(main())
