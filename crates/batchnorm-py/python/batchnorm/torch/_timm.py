"""The stand-in for timm's layer. It is imported only for a model that has one."""

from timm.layers import norm_act

from ._layers import WithAct


class BatchNormAct2d(WithAct, norm_act.BatchNormAct2d):
    """timm's `BatchNormAct2d`, which fuses its activation where it can."""
