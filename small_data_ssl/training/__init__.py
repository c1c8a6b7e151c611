"""What common.py and the method scripts train with."""
