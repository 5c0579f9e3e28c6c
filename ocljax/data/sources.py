"""The data sources by config name, as import paths: most need libraries that are slow to load."""

SOURCES = {
    "bike": "ocljax.data.bike:bike",
    "table": "ocljax.data.table:table",
}
