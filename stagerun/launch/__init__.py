"""Turning a job or a script into a TorchX AppDef."""
