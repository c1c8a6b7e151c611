import sys

from small_data_ssl.scoring import methods

sys.modules[__name__] = methods
