"""What made-up GPUs report."""


def reading(busy=None, watts=None, processes=None):
    """Elements for `FakeMachine.nvidia_state`. `processes` gives each pid's MiB."""
    listed = "".join(
        f"<process_info><pid>{pid}</pid><type>C</type><used_memory>{mib} MiB</used_memory></process_info>"
        for pid, mib in (processes or {}).items()
    )
    use, power = (
        "N/A" if value is None else f"{value} {unit}" for value, unit in ((busy, "%"), (watts, "W"))
    )
    return (
        f"<utilization><gpu_util>{use}</gpu_util></utilization>"
        f"<power_readings><power_draw>{power}</power_draw></power_readings>"
        f"<processes>{listed}</processes>"
    )
