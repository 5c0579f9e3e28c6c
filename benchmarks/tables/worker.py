"""One contender in a process of its own: `worker DATA MODULE:FUNCTION REPEATS [ARGUMENT]`."""

import json
import pkgutil
import resource
import sys

import numpy as np

if __name__ == "__main__":
    data, name, repeats, *arguments = sys.argv[1:]
    contender, arrays = pkgutil.resolve_name(f"benchmarks.tables.{name}"), dict(np.load(data))
    measures = [contender(arrays, *arguments) for _ in range(int(repeats))]
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (
        1 if sys.platform == "darwin" else 1024
    )
    print(json.dumps({"measures": measures, "peak_bytes": peak}))
