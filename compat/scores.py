import sys

from small_data_ssl.scoring import scores

sys.modules[__name__] = scores
