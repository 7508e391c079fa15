"""Stand-ins for the services that a real shop would call over the network."""

import asyncio
import random
import time

LATENCY = 0.3


class CardDeclined(Exception):
    pass


def authorise(card: str, cents: int, idempotency_key: str) -> str:
    time.sleep(LATENCY)
    if card == "declined":
        raise CardDeclined(f"The bank declined a payment of {cents} cents.")
    return f"auth_{idempotency_key}"


def capture(authorisation: str) -> str:
    time.sleep(LATENCY)
    return authorisation.replace("auth_", "payment_")


def book_parcel(grams: int) -> str:
    time.sleep(LATENCY)
    return f"parcel_{grams}g_{random.randrange(10**6):06}"


async def quote(cents: int) -> int:
    await asyncio.sleep(random.uniform(0, 2 * LATENCY))
    return max(100, cents + random.randint(-10, 10))
