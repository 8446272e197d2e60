"""The scorecard: running a suite of parallel strategies, checking them, and comparing them on many measures."""
