"""The support that a student can skip. It never imports common.py, a script or a command."""
