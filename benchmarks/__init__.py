"""Timing scripts. `bash run_all.sh benchmark` and `bash run_all.sh gpu-check` run them."""
