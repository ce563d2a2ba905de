"""From choreography to instructions, a distinct section at a time.

| step | module |
|---|---|
| run the engines on tokens alone, giving one order of all transfers and computes | `playback` |
| give buffers their places in L1 | `placement` |
| turn that order into flits and awaits | `clusters`, `cores`, `kernels`, `mover`, `stream` |
| cut them into rounds | `rounds` |
| fill in each call's addresses while the rounds are dispatched | `program` |
"""
