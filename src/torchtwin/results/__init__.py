"""The typed results that commands return. Their fields are the keys that `--json` prints."""
