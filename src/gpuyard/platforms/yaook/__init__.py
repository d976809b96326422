"""YAOOK/K8s and OpenStack. A pool with `hosts` lists compute hosts, and one with `nodes` counts VMs."""

from gpuyard.platforms.interface import Platform
from gpuyard.platforms.yaook.changes import plan
from gpuyard.platforms.yaook.infrastructure import OpenStackInfrastructure
from gpuyard.platforms.yaook.render import render
from gpuyard.platforms.yaook.rules import rules

PLATFORM = Platform(rules, render, plan, OpenStackInfrastructure)
