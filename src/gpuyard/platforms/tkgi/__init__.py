"""VMware TKGI on vSphere."""

from gpuyard.platforms.interface import Platform
from gpuyard.platforms.tkgi.changes import plan
from gpuyard.platforms.tkgi.infrastructure import TkgiInfrastructure
from gpuyard.platforms.tkgi.render import render
from gpuyard.platforms.tkgi.rules import rules

PLATFORM = Platform(rules, render, plan, TkgiInfrastructure)
