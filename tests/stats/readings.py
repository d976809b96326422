"""What made-up GPUs report."""


def reading(busy=None, watts=None, processes=None):
    """Elements for `FakeMachine.nvidia_state`. `processes` gives each pid's MiB."""
    listed = "".join(
        f"<process_info><pid>{pid}</pid><type>C</type><used_memory>{mib} MiB</used_memory></process_info>"
        for pid, mib in (processes or {}).items()
    )
    return (
        f"<utilization><gpu_util>{'N/A' if busy is None else f'{busy} %'}</gpu_util></utilization>"
        f"<power_readings><power_draw>{'N/A' if watts is None else f'{watts} W'}</power_draw></power_readings>"
        f"<processes>{listed}</processes>"
    )
