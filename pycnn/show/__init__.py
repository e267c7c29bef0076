"""Pictures of a training run and of what its net has learnt."""

from pycnn.show.charts import confusion, curves
from pycnn.show.dreaming import dream
from pycnn.show.insides import deconv, features, filters, projection

__all__ = ["confusion", "curves", "deconv", "dream", "features", "filters", "projection"]
