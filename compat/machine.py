import sys

from small_data_ssl import machine

sys.modules[__name__] = machine
