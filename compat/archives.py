import sys

from small_data_ssl.images import archives

sys.modules[__name__] = archives
