"""Unpacks one conda-forge package, without those that it depends on. Fetch.cmake runs it."""

import asyncio
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import rattler


async def fetch(spec: str, platform: str, folder: Path, cache: Path) -> None:
    gateway = rattler.Gateway(cache_dir=cache)
    (records,) = await gateway.query(["conda-forge"], [platform], [spec], recursive=False)
    if not records:
        sys.exit(f"conda-forge has no {spec} for {platform}")
    newest = max(records, key=lambda record: record.build_number)
    await rattler.install([newest], folder, cache_dir=cache, show_progress=False)


if __name__ == "__main__":
    spec, platform, folder = sys.argv[1:]
    with TemporaryDirectory() as cache:
        asyncio.run(fetch(spec, platform, Path(folder), Path(cache)))
