"""Holds gradients against a reference, parameter by parameter and rank by rank."""

from samegrad.agreement.compare import compare
from samegrad.agreement.report import Finding, Report

__all__ = ["Finding", "Report", "compare"]
