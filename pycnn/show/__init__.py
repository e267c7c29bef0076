"""Pictures of a training run and of what its net has learnt."""

from pycnn.show.charts import confusion, curves
from pycnn.show.deconvnet import Deconvnet
from pycnn.show.dreaming import dream
from pycnn.show.insides import deconv, features, filters

__all__ = ["Deconvnet", "confusion", "curves", "deconv", "dream", "features", "filters"]
