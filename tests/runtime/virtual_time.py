"""Event loops whose clock jumps to the next timer whenever nothing is ready to run."""

import asyncio
import contextvars
import heapq
import itertools

import uvloop


class VirtualTimer:
    def __init__(self, callback, args, context):
        self.call = (context or contextvars.copy_context()).run, callback, *args

    def cancel(self):
        self.call = None


class VirtualTime:
    def __init__(self):
        self.virtual_now = 0.0
        self.virtual_timers = []
        self.timer_order = itertools.count()
        self.callbacks_scheduled = 0
        super().__init__()
        super().call_soon(self.tick, -1)

    def time(self):
        return self.virtual_now

    def call_soon(self, callback, *args, context=None):
        self.callbacks_scheduled += 1
        return super().call_soon(callback, *args, context=context)

    def call_later(self, delay, callback, *args, context=None):
        return self.call_at(self.virtual_now + delay, callback, *args, context=context)

    def call_at(self, when, callback, *args, context=None):
        timer = VirtualTimer(callback, args, context)
        heapq.heappush(self.virtual_timers, (round(when, 9), next(self.timer_order), timer))
        return timer

    def tick(self, scheduled_before):
        idle = scheduled_before == self.callbacks_scheduled
        super().call_soon(self.tick, self.callbacks_scheduled)
        timers = self.virtual_timers
        while timers and timers[0][2].call is None:
            heapq.heappop(timers)
        if idle and timers:
            self.virtual_now = max(self.virtual_now, timers[0][0])
        elif idle:
            self.stop()  # A hang becomes "Event loop stopped before Future completed".
        while timers and timers[0][0] <= self.virtual_now:
            self.call_soon(self.fire, heapq.heappop(timers)[2])

    @staticmethod
    def fire(timer):
        if timer.call:
            run, *arguments = timer.call
            run(*arguments)


class VirtualAsyncioLoop(VirtualTime, asyncio.SelectorEventLoop):
    pass


class VirtualUvloop(VirtualTime, uvloop.Loop):
    pass
