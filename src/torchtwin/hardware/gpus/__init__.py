"""Targets: the devices that a step can be estimated on."""
