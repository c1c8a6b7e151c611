import sys

from small_data_ssl.figures import published

sys.modules[__name__] = published
