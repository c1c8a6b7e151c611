import sys

from small_data_ssl.training import resnet

sys.modules[__name__] = resnet
