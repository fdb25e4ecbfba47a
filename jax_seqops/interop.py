"""Converts recurrent weights."""
