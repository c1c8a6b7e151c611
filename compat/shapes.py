import sys

from small_data_ssl.images import shapes

sys.modules[__name__] = shapes
