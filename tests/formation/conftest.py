from tests.cluster.conftest import _room_tools, bundle, machine_room, older_bundle  # noqa: F401
