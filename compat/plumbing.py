import sys

from small_data_ssl import plumbing

sys.modules[__name__] = plumbing
