"""More method scripts of the same form, beyond the five."""
