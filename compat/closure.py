import sys

from small_data_ssl.scoring import closure

sys.modules[__name__] = closure
