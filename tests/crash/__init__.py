"""Kills real processes, and checks that nothing is lost or repeated. See `python -m crash --help` in tests/."""
