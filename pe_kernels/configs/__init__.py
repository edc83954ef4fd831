"""Reads the configs of published models for ``Rotary.from_config``, without their libraries."""
