"""Instances on Google Compute Engine."""

from gpuyard.platforms.google.gce.changes import plan
from gpuyard.platforms.google.gce.infrastructure import GceInfrastructure
from gpuyard.platforms.google.gce.instances import render
from gpuyard.platforms.google.rules import gce_rules
from gpuyard.platforms.interface import Platform

PLATFORM = Platform(gce_rules, render, plan, GceInfrastructure)
