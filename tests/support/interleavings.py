"""Tries every interleaving of a small program on pages of one word, with expressions for data."""

from kohaku_ir.dialects import choreo
from kohaku_ir.ir.affine import value_at

UNDEFINED = "undefined"


class Unsafe(Exception):
    pass


def need(holds):
    if not holds:
        raise Unsafe


def is_safe(module):
    """Whether no interleaving hangs or faults, and all leave the same, defined, outputs."""
    try:
        memory = frozenset(
            ((tensor, at), (tensor.origin, at))
            for tensor in module.walk(choreo.Tensor)
            if tensor.role == "input"
            for at in range(tensor.words)
        )
        for call in module.walk(choreo.Call):
            (memory, *others) = _Search(call).final_memories(dict(memory))
            need(not others)
        for output in module.walk(choreo.Output):
            for at in range(output.tensor.words):
                need(UNDEFINED not in repr(dict(memory).get((output.tensor, at), UNDEFINED)))
    except Unsafe:
        return False
    return True


class _Search:
    """A state maps places to values. A transfer is (engine, pc, kind, source, targets, data)."""

    def __init__(self, call):
        self.tensors = dict(zip(call.section.params, call.tensors, strict=True))
        self.engines = call.section.engines
        self.programs = []
        for engine in self.engines:
            counters = {}
            self.programs.append([(op, dict(counters)) for op in engine.unroll(counters)])

    def final_memories(self, start):
        finals, seen, stack = set(), set(), [start | {"transfers": frozenset()}]
        while stack:
            state = stack.pop()
            following = [*self._engine_moves(state), *self._transfer_moves(state)]
            if all(state.get(number, 0) == len(program) for number, program in enumerate(self.programs)):
                need(not state["transfers"])
                need(not any(v for k, v in state.items() if k in self._counts(state)))
                finals.add(frozenset(item for item in state.items() if self._is_word(item[0])))
            else:
                need(following)
            for each in following:
                key = frozenset(each.items())
                if key not in seen:
                    seen.add(key)
                    stack.append(each)
        return finals

    @staticmethod
    def _is_word(key):
        return isinstance(key, tuple) and isinstance(key[0], choreo.Tensor)

    @staticmethod
    def _counts(state):
        return [key for key in state if isinstance(key, tuple) and key[0] in ("reserved", "queued")]

    def _transfer_moves(self, state):
        for transfer in state["transfers"]:
            *head, source, targets, data = transfer
            after, rest = dict(state), state["transfers"] - {transfer}
            if data is None:
                after["transfers"] = rest | {(*head, source, targets, state.get(source, UNDEFINED))}
            else:
                after |= {"transfers": rest} | dict.fromkeys(targets, data)
            yield after

    def _engine_moves(self, state):
        for number, program in enumerate(self.programs):
            if state.get(number, 0) < len(program):
                after = dict(state)
                if self._step(after, number, *program[state.get(number, 0)]) is not False:
                    after[number] = state.get(number, 0) + 1
                    yield after

    def _step(self, s, me, op, counters):
        """Returns False if the op has to wait."""
        site, pc = self.engines[me].site, s.get(me, 0)
        mine = [transfer for transfer in s["transfers"] if transfer[0] == me]

        def get(what, buffer):
            return s.get((what, buffer), 0)

        def add(buffer, **changes):
            for what, change in changes.items():
                s[what, buffer] = get(what, buffer) + change
                need(s[what, buffer] >= 0)

        def slot(buffer, position, tile=0):
            return buffer.alias or buffer, (
                get("popped", buffer) + position
            ) % buffer.depth * buffer.page_tiles + tile

        def visible(buffer, position, tile=0):
            need(position < get("visible", buffer))
            return slot(buffer, position, tile)

        def newest(buffer, back=1, tile=0):
            need(back <= get("filled", buffer))
            return slot(buffer, get("queued", buffer) + get("filled", buffer) - back, tile)

        def fill(buffer):
            need(get("filled", buffer) < get("reserved", buffer))
            add(buffer, filled=1)
            for other in buffer.parent.body:
                if isinstance(other, choreo.Fifo) and other is not buffer:
                    held = range(get("queued", other) + get("filled", other))
                    need(newest(buffer) not in [slot(other, position) for position in held])
            return newest(buffer)

        def address():
            tensor, at = self.tensors[op.tensor], value_at(op.pattern.base, counters)
            need(0 <= at < tensor.words)
            return tensor, at

        def start(kind, source, *targets):
            s["transfers"] |= {(me, pc, kind, source, targets, None)}

        def cell(at):
            return s.get((op.semaphore, at), op.semaphore.init)

        match op:
            case choreo.Reserve(buffer=b):
                add(b, reserved=op.pages)
                return get("queued", b) + get("reserved", b) <= b.depth
            case choreo.Push(buffer=b):
                add(b, filled=-op.pages, reserved=-op.pages, queued=op.pages)
            case choreo.Wait(buffer=b):
                s["visible", b] = max(get("visible", b), op.pages)
                return get("queued", b) >= op.pages
            case choreo.Pop(buffer=b):
                add(b, visible=-op.pages, queued=-op.pages, popped=op.pages)
            case choreo.ReadTiles(buffer=b):
                start("read", address(), newest(b, 1, op.offset) if op.offset else fill(b))
            case choreo.WriteTiles():
                need(address()[0].role == "activation")
                start("write", visible(op.buffer, 0, op.offset), address())
            case choreo.ReadBarrier():
                return not any(t[2] == "read" for t in mine)
            case choreo.Flush():
                return not any(t[2] != "read" and t[5] is None for t in mine)
            case choreo.WriteBarrier(keep=0):
                return not any(t[2] != "read" for t in mine)
            case choreo.WriteBarrier():
                earlier = [
                    at for at, (o, _) in enumerate(self.programs[me][:pc]) if isinstance(o, choreo.WriteTiles)
                ]
                return not any(t[1] in earlier[: -op.keep] for t in mine)
            case choreo.McastSend(buffer=b):
                for back in range(op.pages, 0, -1):
                    start("send", newest(b, back), *map(fill, op.group.receivers))
                if op.discard:
                    add(b, filled=-op.pages, reserved=-op.pages)
            case choreo.McastSetValid():
                s |= {(op.semaphore, buffer.site): 1 for buffer in op.group.receivers}
                return not any(t[2] == "send" and self._flag_follows(me, t[1], pc) for t in mine)
            case choreo.SemSet():
                s[op.semaphore, site] = op.value
            case choreo.SemInc():
                s[op.semaphore, op.at] = cell(op.at) + op.by
            case choreo.SemWait():
                wanted = value_at(op.value, counters)
                return cell(site) == wanted if op.exact else cell(site) >= wanted
            case choreo.Barrier():
                reached = {e.site: 0 for e in self.engines}
                for number, program in enumerate(self.programs):
                    ops = program[: s.get(number, 0) + 1]
                    reached[self.engines[number].site] += sum(isinstance(o, choreo.Barrier) for o, _ in ops)
                return all(reached.get(member, 0) >= reached[site] for member in op.group.sites)
            case choreo.Compute():
                values = tuple(s.get(visible(view.buffer, view.page), UNDEFINED) for view in op.ins)
                s[fill(op.outs[0])] = values
        return None

    def _flag_follows(self, engine, sent, now):
        (send, _), *between = self.programs[engine][sent:now]
        return send.hold_path or any(isinstance(op, choreo.Flush) for op, _ in between)
