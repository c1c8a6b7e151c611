"""Any image source -> uint8 tensors. sources.py is the way in."""
