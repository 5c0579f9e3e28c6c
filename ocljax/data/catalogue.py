"""The data sources by config name, as import paths: most need libraries that are slow to load."""

SOURCES = {
    "bike": "ocljax.data.sources.bike:bike",
    "table": "ocljax.data.sources.table:table",
    "images": "ocljax.data.sources.images:images",
    "civilcomments": "ocljax.data.benchmarks.civilcomments:civilcomments",
    "fmow": "ocljax.data.benchmarks.fmow:fmow",
    "amazon": "ocljax.data.benchmarks.amazon:amazon",
    "poverty": "ocljax.data.benchmarks.poverty:poverty",
    "cloc": "ocljax.data.benchmarks.cloc:cloc",
    "tfds": "ocljax.data.sources.tfds:tfds",
    "wilds": "ocljax.data.sources.wilds:wilds",
}

OBJECT_SOURCES = {
    "frame": "ocljax.data.sources.frame:frame",
    "stream": "ocljax.data.sources.objects:stream",
}
"""Sources for data passed as a Python object. A result's config has the name, not the object."""
