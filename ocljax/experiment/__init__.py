"""From a config to results: validation, devices, checkpoints, runs and sweeps."""
