"""Tencent TKE."""

from gpuyard.platforms.interface import Platform
from gpuyard.platforms.tke.changes import plan
from gpuyard.platforms.tke.infrastructure import TkeInfrastructure
from gpuyard.platforms.tke.requests import render
from gpuyard.platforms.tke.rules import rules

PLATFORM = Platform(rules, render, plan, TkeInfrastructure)
