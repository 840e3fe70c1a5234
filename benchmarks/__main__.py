"""Run the speed, memory and sampler-quality benchmarks, or the named sections of them."""

import argparse
import os

from tabulate import tabulate
from tqdm import tqdm

from benchmarks import growth, quality, speed

SECTIONS = {
    section.__name__: section
    for section in (
        speed.fills,
        speed.models,
        speed.plugin,
        speed.loading,
        speed.recording,
        speed.watching,
        speed.watched_minute,
        speed.fitting,
        speed.memory,
        speed.footprint,
        speed.scaling,
        growth.growth,
        growth.commands,
        speed.experiment,
        quality.quality,
    )
}

parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
parser.add_argument("sections", nargs="*", help=", ".join(SECTIONS))
names = parser.parse_args().sections or list(SECTIONS)
if set(names) - set(SECTIONS):
    parser.error(f"the sections are {', '.join(SECTIONS)}")
os.environ["MXNET_SUBGRAPH_VERBOSE"] = "0"
rows = [row for name in tqdm(names, leave=False) for row in SECTIONS[name]()]
print(tabulate(rows, ["Work", "Result"], "github"))
