"""pycnn does not recompute activations. Models import this whether or not they use it."""

from pycnn.absent import absent

__getattr__ = absent(__name__)
