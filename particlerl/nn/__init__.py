"""Layers, encoders and decoders: what beliefs and learners both build on."""
