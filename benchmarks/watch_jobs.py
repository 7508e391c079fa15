import asyncio
import time

from django_moul import current_job, worker


@worker
async def tell_the_time(times: int) -> None:
    for _ in range(times):
        current_job().stream(time.time())
        await asyncio.sleep(0.033)
