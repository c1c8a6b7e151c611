import sys

from small_data_ssl.figures import pictures

sys.modules[__name__] = pictures
