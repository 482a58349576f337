"""Screening a log without a trapped sample: our method, and the published ones."""
