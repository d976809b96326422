"""The turns to repair that have been granted, and the circuit breaker."""

from gpuyard.batch.storage.database import Database
from gpuyard.common.errors import StorageError
from gpuyard.repair.turns import Fleet


class FleetRepairs:
    def __init__(self, database: Database) -> None:
        self._execute = database.execute

    def load(self) -> Fleet:
        rows = self._execute("SELECT state FROM repair")
        if not (fleet := Fleet.parse(rows[0][0]) if rows else Fleet()):
            raise StorageError("the stored repairs are damaged, or from a newer gpuyard; upgrade this one")
        return fleet

    def save(self, fleet: Fleet) -> None:
        self._execute(
            "INSERT INTO repair (id, state) VALUES (1, ?)"
            " ON CONFLICT (id) DO UPDATE SET state = excluded.state",
            fleet.model_dump_json(),
        )
