"""The data sources by config name, as import paths: most need libraries that are slow to load."""

SOURCES = {
    "bike": "ocljax.data.bike:bike",
    "table": "ocljax.data.table:table",
    "images": "ocljax.data.images:images",
    "civilcomments": "ocljax.data.benchmarks.civilcomments:civilcomments",
    "fmow": "ocljax.data.benchmarks.fmow:fmow",
    "amazon": "ocljax.data.benchmarks.amazon:amazon",
    "poverty": "ocljax.data.benchmarks.poverty:poverty",
    "cloc": "ocljax.data.benchmarks.cloc:cloc",
    "tfds": "ocljax.data.adapters.tfds:tfds",
    "wilds": "ocljax.data.adapters.wilds:wilds",
}
