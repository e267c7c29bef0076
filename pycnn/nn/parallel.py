"""pycnn's modules run on one device. Scripts import this whether or not they use it."""

from pycnn.absent import absent

__getattr__ = absent(__name__)
