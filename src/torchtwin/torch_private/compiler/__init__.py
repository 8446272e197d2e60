"""Dynamo and Inductor."""
