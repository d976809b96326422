"""Node pools on Google Kubernetes Engine."""

from gpuyard.platforms.google.gke.changes import plan
from gpuyard.platforms.google.gke.infrastructure import GkeInfrastructure
from gpuyard.platforms.google.gke.node_pools import render
from gpuyard.platforms.google.rules import gke_rules
from gpuyard.platforms.interface import Platform

PLATFORM = Platform(gke_rules, render, plan, GkeInfrastructure)
