import sys

from small_data_ssl.training import checkpoints

sys.modules[__name__] = checkpoints
