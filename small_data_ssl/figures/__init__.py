"""What plot.py draws. Nothing else uses matplotlib."""
