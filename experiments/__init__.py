"""Each experiment is a loop that yields commands, any of which you can also run by hand."""
