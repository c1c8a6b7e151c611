"""What probe.py and fisher.py judge with."""
