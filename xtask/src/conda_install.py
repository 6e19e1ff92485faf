"""Installs a conda-forge package, with what it depends on: conda_install.py PREFIX SPEC."""

import asyncio
import sys

from rattler import VirtualPackage, install, solve


async def main(prefix: str, spec: str) -> None:
    records = await solve(["conda-forge"], [spec], virtual_packages=VirtualPackage.detect())
    await install(records, prefix)


asyncio.run(main(*sys.argv[1:]))
