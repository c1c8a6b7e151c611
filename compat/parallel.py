import sys

from small_data_ssl.training import parallel

sys.modules[__name__] = parallel
