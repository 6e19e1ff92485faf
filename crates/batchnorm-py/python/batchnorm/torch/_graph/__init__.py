"""Fusing and folding, in graphs that TorchDynamo captures."""
