"""Pictures of a training run and of what its net has learnt."""

from pycnn.show.charts import confusion, curves
from pycnn.show.class_maps import GradCam, gradcam
from pycnn.show.deconvnet import Deconvnet
from pycnn.show.dreaming import dream
from pycnn.show.insides import deconv, features, filters
from pycnn.show.misclassified import mistakes

__all__ = [
    "Deconvnet",
    "GradCam",
    "confusion",
    "curves",
    "deconv",
    "dream",
    "features",
    "filters",
    "gradcam",
    "mistakes",
]
