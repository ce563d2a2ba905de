"""The bit-exact, cycle-modelled simulator. It sees bytes and rounds, never the IR.

Each round passes through two compiled kernels that share the records of `state`:

| kernel     | does                                                          | modules                    |
|------------|---------------------------------------------------------------|----------------------------|
| `dispatch` | runs each kick at once, checks order, notes each unit's tasks | `cluster`, `core`, `mover` |
| `timing`   | plays those tasks against the queues, routers and ports       | `timing.*`                 |

`dispatch` judges races with `ordering`, and awaits and polls with `completions`. `sharing` and `transfers`
have what passes between units.

Only `simulator`, and what it imports, loads numba.
"""
