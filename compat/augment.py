import sys

from small_data_ssl.training import augment

sys.modules[__name__] = augment
