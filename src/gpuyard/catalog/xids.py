"""What NVIDIA's Xid errors call for."""

from typing import Literal, cast

from gpuyard.catalog.files import data_table

Action = Literal["ignore", "restart_application", "reset_gpu", "reboot", "look_up"]


def xid_action(xid: int) -> Action:
    return cast(
        Action, next((name for name, xids in data_table("xids.toml").items() if xid in xids), "look_up")
    )
