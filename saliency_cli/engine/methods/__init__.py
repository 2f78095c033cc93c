"""Every method is a function of a probe and its options, and returns one raw map per image."""

from collections.abc import Callable

from torch import Tensor

from saliency_cli.engine.methods import ablation, attention, cam, gradient, perturbation

FUNCTIONS: dict[str, Callable[..., Tensor]] = {
    "gradcam": cam.gradcam,
    "gradcampp": cam.gradcampp,
    "xgradcam": cam.xgradcam,
    "hirescam": cam.hirescam,
    "layercam": cam.layercam,
    "eigencam": cam.eigencam,
    "eigengradcam": cam.eigengradcam,
    "scorecam": cam.scorecam,
    "ablationcam": ablation.ablationcam,
    "finercam": cam.finercam,
    "saliency": gradient.saliency,
    "inputxgrad": gradient.inputxgrad,
    "smoothgrad": gradient.smoothgrad,
    "integratedgradients": gradient.integratedgradients,
    "guidedbackprop": gradient.guidedbackprop,
    "guidedgradcam": gradient.guidedgradcam,
    "occlusion": perturbation.occlusion,
    "rise": perturbation.rise,
    "rollout": attention.rollout,
    "random": perturbation.random,
}
