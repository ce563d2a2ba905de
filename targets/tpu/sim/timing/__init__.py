"""The cycle model: units, the queues and routers between them and the ports, the mover and the host.

Each of these is an actor with a time at which to wake. `host.time_steps` wakes the earliest, again and
again, so idle cycles cost nothing. `docs/machine.md` states the rules and where the figures come from.
"""
