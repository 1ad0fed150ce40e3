"""Counts what each request uses, against its tenant's limits and in its tenant's usage."""

from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import asdict
from datetime import UTC, date, datetime

from raysponse.core.errors import ApiError
from raysponse.core.wire import JsonDict
from raysponse.service.output.events import Usage
from raysponse.service.tenants.limiter import Limiter
from raysponse.service.tenants.sync import SyncLoop
from raysponse.store.database import Database
from raysponse.store.tenants import usage
from raysponse.store.tenants.usage import UsageKey


class Meter:
    """Sums usage in memory, and adds it to the store once a second."""

    def __init__(self, database: Database, on_refusal: Callable[[str, str], None]) -> None:
        self.limiter = Limiter(database, on_refusal)
        self._database = database
        self._unsaved: defaultdict[UsageKey, Counter[str]] = defaultdict(Counter)
        self._sync = SyncLoop(self._save)

    def start(self) -> None:
        self._sync.start()
        self.limiter.sync.start()

    async def flush(self) -> None:
        await self._sync.catch_up()

    def record(self, tenant: str, model: str, used: Usage, requests: int = 1) -> None:
        key = UsageKey(tenant, today().isoformat(), model)
        self._unsaved[key].update(asdict(used), requests=requests)

    async def usage(self, tenant: str, start: date, end: date) -> list[JsonDict]:
        await self.flush()
        return await self._database.read(usage.between, tenant, start, end)

    async def _save(self) -> None:
        if not self._unsaved:
            return
        saving, self._unsaved = self._unsaved, defaultdict(Counter)
        try:
            await self._database.write(usage.add, saving)
        except ApiError as error:
            if error.should_retry:  # Otherwise it may have been saved, and nobody is to pay twice.
                for key, counts in saving.items():
                    self._unsaved[key].update(counts)
            raise


def today() -> date:
    return datetime.now(UTC).date()
