import sys

from small_data_ssl.scoring import finetune

sys.modules[__name__] = finetune
