import sys

from small_data_ssl.figures import points

sys.modules[__name__] = points
